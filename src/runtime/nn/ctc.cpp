// Connectionist temporal classification: a scan over the frames sums the probabilities of all alignments.

#include <algorithm>
#include <numeric>
#include <tuple>
#include <utility>
#include <vector>

#include "runtime/ops/common.h"
#include "runtime/ops/loss.h"
#include "warmfuse/autocast.h"
#include "warmfuse/nn/losses.h"
#include "warmfuse/ops.h"
#include "warmfuse/scan.h"

namespace warmfuse {

using namespace ops;

namespace {

constexpr std::string_view ctc_op = "ctc_loss";
/// Stands for log(0), whose gradients would be NaN.
constexpr double impossible = -1e30;

/// A column, beside the log-probabilities.
Tensor ctc_lengths(const Tensor& lengths, std::int64_t batch, std::int64_t most, Device device) {
  if (shape_of(ctc_op, lengths).numel() != batch) fail("{}: needs {} lengths, got {}", ctc_op, batch, lengths.shape());
  return compute([&] {
    const Value given = cast(index_value(ctc_op, lengths.to(device)), DType::Int64);
    const Value is_within = ir::apply(
        Op::And, {call(Op::LessEqual, zero_like(given), given), call(Op::LessEqual, given, scalar_like(given, most))});
    require("ctc_loss: a length is negative, or longer than its tensor", is_within);
    return reshape(given, {batch, 1});
  });
}

/// Targets that lie end to end, as the rows of a matrix.
Tensor ctc_rows(const Tensor& targets, const Tensor& lengths) {
  const std::vector<std::int64_t> sizes = lengths.to_vector<std::int64_t>();
  if (std::reduce(sizes.begin(), sizes.end()) != targets.numel())
    fail("{}: the target lengths do not add up to the {} targets", ctc_op, targets.numel());
  const Tensor steps = arange(sizes.empty() ? 0 : std::ranges::max(sizes));
  const Tensor places = where(steps < lengths, cumsum(lengths, 0) - lengths + steps, 0);
  return index_select(targets, 0, places.flatten()).reshape(places.shape());
}

/// The log-likelihood of each row of `labels`. A path's states are the labels, with a blank around each.
Tensor ctc_likelihoods(const Tensor& log_probs, const Tensor& is_frame, const Tensor& labels, const Tensor& lengths,
                       std::int64_t blank) {
  const std::int64_t batch = labels.size(0);
  const std::int64_t count = 2 * labels.size(1) + 1;
  const Tensor listed = where(arange(labels.size(1)) < lengths, labels, blank);
  const Tensor states = pad(pad(listed.unsqueeze(2), {1, 0}, blank).reshape({batch, count - 1}), {0, 1}, blank);
  const auto shifted = [&](const Tensor& x, std::int64_t by, Scalar fill) {
    return pad(x, {by, 0}, fill).slice(1, 0, count);
  };
  const Tensor may_skip = states != shifted(states, 2, blank);
  const Tensor emitted = gather(log_probs, 2, states.expand({log_probs.size(0), batch, count}));

  const auto step = [&](const Tensor& paths, const std::pair<Tensor, Tensor>& frame) {
    const Tensor skipping = where(may_skip, shifted(paths, 2, impossible), impossible);
    const Tensor next = logsumexp(stack({paths, shifted(paths, 1, impossible), skipping}), 0) + frame.first;
    return std::pair(where(frame.second, next, paths), std::tuple());
  };
  const Tensor start = pad(zeros({batch, 1}, log_probs.dtype()), {0, count - 1}, impossible);
  const Tensor paths = scan(step, start, std::pair(clamp_min(emitted, impossible), is_frame)).first;
  const Tensor from_end = 2 * lengths - arange(count);
  return logsumexp(where((from_end == 0) | (from_end == 1), paths, impossible), 1);
}

}  // namespace

Tensor ctc_loss(const Tensor& log_probs, const Tensor& targets, const Tensor& input_lengths,
                const Tensor& target_lengths, const CtcOptions& options) {
  const Shape shape = shape_of(ctc_op, log_probs);
  const std::int64_t batch = shape.size() == 3 ? shape[1] : 1;
  const Shape given = shape_of(ctc_op, targets);
  if (shape.size() < 2 || shape.size() > 3 || (given.size() != 1 && (given.size() != 2 || given[0] != batch)))
    fail("{}: {} and {} are not [T, N, C] or [T, C], and [N, S] or a vector", ctc_op, shape, given);
  if (options.blank < 0 || options.blank >= shape.back())
    fail("{}: the blank {} is not one of {} classes", ctc_op, options.blank, shape.back());
  const Device device = log_probs.device();
  const DeviceScope beside(device);
  return record([&] {
    const Tensor lengths = ctc_lengths(target_lengths, batch, given.back(), device);
    const Tensor classes = targets.to(device).to(DType::Int64);
    const Tensor labels = given.size() == 2 ? classes : ctc_rows(classes, lengths);
    const Tensor is_frame =
        arange(shape[0]).reshape({shape[0], 1, 1}) < ctc_lengths(input_lengths, batch, shape[0], device);
    const Tensor wide = compute([&] { return widen(floating_value(ctc_op, log_probs)); });
    const Tensor frames = where(is_frame, wide.reshape({shape[0], batch, shape.back()}), 0);

    // PyTorch's gradient has each class's probability added, which a log_softmax before this takes out again.
    const Tensor mass = sum(exp(frames), {0, 2});
    const Tensor found = mass - mass.detach() - ctc_likelihoods(frames, is_frame, labels, lengths, options.blank);
    const Tensor losses = where(found > -impossible / 2, options.zero_infinity ? 0 : infinity, found);
    const Tensor shares = options.reduction == Reduction::Mean ? losses / clamp_min(lengths.squeeze(1), 1) : losses;
    return compute([&] {
      const Value each = value_of(ctc_op, shape.size() == 3 ? shares : shares.squeeze(0));
      return cast(reduce_losses(each, options.reduction), is_autocast_enabled() ? each.dtype() : log_probs.dtype());
    });
  });
}

}  // namespace warmfuse
