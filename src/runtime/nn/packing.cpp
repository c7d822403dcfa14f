#include "runtime/nn/packing.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "runtime/ops/common.h"
#include "warmfuse/ops.h"

namespace warmfuse::nn {

using namespace ops;

namespace {

using Counts = std::vector<std::int64_t>;

Counts counts_in(std::string_view op, std::string_view what, const Tensor& x) {
  if (shape_of(op, x).size() != 1 || x.numel() == 0 || category(x.dtype()) != 1)
    fail("{}: the {} are {}{}, and must be a vector of integers", op, what, x.dtype(), x.shape());
  Counts counts = x.to_vector<std::int64_t>();
  if (std::ranges::min(counts) < 1) fail("{}: the {} must be positive, got {}", op, what, std::ranges::min(counts));
  return counts;
}

Tensor counts_on(Device device, const Counts& counts) {
  const DeviceScope scope(device);
  return tensor(counts);
}

/// How many of the falling `counts` exceed 0, 1, 2, ... It makes batch sizes of lengths, and lengths of batch sizes.
Counts counts_above(const Counts& counts) {
  Counts above;
  for (auto left = std::ssize(counts); left > 0; --left) above.resize(counts[left - 1], left);
  return above;
}

/// Widths for `pad` that pad the first dimension of `x`.
Counts first_widths(const Tensor& x, std::int64_t before, std::int64_t after) {
  Counts widths(2 * (x.dim() - 1), 0);
  widths.insert(widths.end(), {before, after});
  return widths;
}

Tensor batch_first_if(bool batch_first, const Tensor& x) { return batch_first ? x.transpose(0, 1) : x; }

}  // namespace

Packing::Packing(std::string_view op, const utils::rnn::PackedSequence& sequence)
    : batch_sizes_(counts_in(op, "batch sizes", sequence.batch_sizes)) {
  const Shape shape = shape_of(op, sequence.data);
  if (shape.empty() || !std::ranges::is_sorted(batch_sizes_, std::greater()) || batch() > shape[0] ||
      std::reduce(batch_sizes_.begin(), batch_sizes_.end()) != shape[0])
    fail("{}: the batch sizes must not rise, and must add up to the first size of the data {}", op, shape);
  for (const Tensor& order : {sequence.sorted_indices, sequence.unsorted_indices}) {
    if (order.defined() != sequence.sorted_indices.defined() || (order.defined() && order.shape() != Shape{batch()}))
      fail("{}: the sorted and the unsorted indices must both be [{}], or both be absent", op, batch());
  }
}

std::vector<std::int64_t> Packing::lengths() const { return counts_above(batch_sizes_); }

Tensor Packing::mask(Device device) const {
  const DeviceScope scope(device);
  return arange(batch()) < tensor(batch_sizes_).unsqueeze(1);
}

Tensor Packing::pack(const Tensor& padded) const {
  Counts places;
  for (std::int64_t step = 0; step < steps(); ++step) {
    for (std::int64_t row = 0; row < batch_sizes_[step]; ++row) places.push_back(step * batch() + row);
  }
  return index_select(padded.flatten(0, 1), 0, counts_on(padded.device(), places));
}

Tensor Packing::unpack(const Tensor& data, Scalar fill) const {
  Counts places(steps() * batch(), data.size(0));
  std::int64_t start = 0;
  for (std::int64_t step = 0; step < steps(); start += batch_sizes_[step++])
    std::iota(&places[step * batch()], &places[step * batch()] + batch_sizes_[step], start);
  const Tensor with_fill = pad(data, first_widths(data, 0, 1), fill);
  return unflatten(index_select(with_fill, 0, counts_on(data.device(), places)), 0, {steps(), batch()});
}

Tensor reordered(const Tensor& x, std::int64_t dim, const Tensor& order) {
  return order.defined() ? index_select(x, dim, order.to(x.device())) : x;
}

namespace utils::rnn {

PackedSequence pack_padded_sequence(const Tensor& input, const Tensor& lengths, bool batch_first, bool enforce_sorted) {
  constexpr std::string_view op = "pack_padded_sequence";
  Counts sizes = counts_in(op, "lengths", lengths);
  const int time = batch_first ? 1 : 0;
  if (shape_of(op, input).size() < 2 || input.size(1 - time) != std::ssize(sizes) ||
      input.size(time) < std::ranges::max(sizes))
    fail("{}: {} lengths of up to {} do not fit the batch {}", op, sizes.size(), std::ranges::max(sizes),
         input.shape());
  if (enforce_sorted && !std::ranges::is_sorted(sizes, std::greater()))
    fail("{}: the lengths must not rise, unless enforce_sorted is false", op);

  Counts order(sizes.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](std::int64_t row) { return sizes[row]; });
  Counts inverse(order.size());
  for (std::int64_t place = 0; place < std::ssize(order); ++place) inverse[order[place]] = place;
  std::ranges::sort(sizes, std::greater());
  const Counts batch_sizes = counts_above(sizes);
  const Tensor sorted = enforce_sorted ? Tensor() : counts_on(input.device(), order);
  return {.data = record(
              [&] { return Packing(batch_sizes).pack(reordered(batch_first_if(batch_first, input), 1, sorted)); }),
          .batch_sizes = counts_on(Device::cpu(), batch_sizes),
          .sorted_indices = sorted,
          .unsorted_indices = enforce_sorted ? Tensor() : counts_on(input.device(), inverse)};
}

std::pair<Tensor, Tensor> pad_packed_sequence(const PackedSequence& sequence, bool batch_first, double padding_value,
                                              std::optional<std::int64_t> total_length) {
  const Packing packing("pad_packed_sequence", sequence);
  const std::int64_t more = total_length.value_or(packing.steps()) - packing.steps();
  if (more < 0) fail("pad_packed_sequence: total_length {} is less than the {} steps", *total_length, packing.steps());
  return record([&] {
    const Tensor padded = reordered(packing.unpack(sequence.data, padding_value), 1, sequence.unsorted_indices);
    return std::pair(batch_first_if(batch_first, pad(padded, first_widths(padded, 0, more), padding_value)),
                     reordered(counts_on(Device::cpu(), packing.lengths()), 0, sequence.unsorted_indices));
  });
}

PackedSequence pack_sequence(const Tensors& sequences, bool enforce_sorted) {
  const Tensor padded = pad_sequence(sequences);
  Counts lengths;
  for (const Tensor& sequence : sequences) lengths.push_back(sequence.size(0));
  return pack_padded_sequence(padded, counts_on(Device::cpu(), lengths), false, enforce_sorted);
}

Tensor pad_sequence(const Tensors& sequences, bool batch_first, double padding_value, PaddingSide padding_side) {
  if (sequences.empty()) fail("pad_sequence: there are no sequences");
  std::int64_t longest = 0;
  for (const Tensor& sequence : sequences) {
    const Shape shape = shape_of("pad_sequence", sequence);
    if (shape.empty() || shape.erased(0) != sequences[0].shape().erased(0))
      fail("pad_sequence: {} and {} must differ only in a first size", sequences[0].shape(), shape);
    longest = std::max(longest, shape[0]);
  }
  return record([&] {
    Tensors padded;
    for (const Tensor& sequence : sequences) {
      const std::int64_t more = longest - sequence.size(0);
      const std::int64_t before = padding_side == PaddingSide::Left ? more : 0;
      padded.push_back(pad(sequence, first_widths(sequence, before, more - before), padding_value));
    }
    return stack(padded, batch_first ? 0 : 1);
  });
}

}  // namespace utils::rnn
}  // namespace warmfuse::nn
