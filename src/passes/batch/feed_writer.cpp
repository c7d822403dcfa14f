#include "passes/batch/feed_writer.h"

#include <algorithm>

#include "ir/layout.h"
#include "support/arithmetic.h"

namespace warmfuse::passes {

using namespace ir;

Value FeedWriter::copy_source(Id source) {
  const Node& node = recorded_[source];
  if (node.op == Op::Input)
    feed_.inputs.push_back({InputFeed::Input::From::Recording, input_number(source), node.dtype, node.shape});
  return builder_.append(Node(node));
}

Value FeedWriter::add_indices(std::span<const std::int64_t> numbers, const Shape& shape) {
  constexpr std::int64_t index_bytes = sizeof(std::int64_t);
  std::vector<std::int64_t>& indices = feed_.indices;
  const std::int64_t first = round_up(std::ssize(indices), InputFeed::alignment / index_bytes);
  indices.resize(first);
  indices.insert(indices.end(), numbers.begin(), numbers.end());
  return add_input(InputFeed::Input::From::Indices, first * index_bytes, DType::Int64, shape);
}

Value FeedWriter::add_pack(DType dtype, const Shape& shape) {
  feed_.packed_bytes = round_up(feed_.packed_bytes, InputFeed::alignment);
  return add_input(InputFeed::Input::From::Packs, feed_.packed_bytes, dtype, shape);
}

void FeedWriter::add_part(Id source, std::int64_t offset, std::int64_t period, std::int64_t count) {
  const Node& node = recorded_[source];
  Bits bits = 0;
  if (node.op == Op::Input) bits = input_number(source);
  if (node.op == Op::Constant) bits = node.attrs.as<attr::Constant>().bits;
  if (has(node.op, ReadsSlot)) bits = node.attrs.as<attr::Slot>().index;
  feed_.parts.push_back({.op = node.op,
                         .dtype = node.dtype,
                         .source = bits,
                         .offset = offset,
                         .period = period,
                         .count = count,
                         .first_byte = feed_.packed_bytes});
  feed_.packed_bytes += count * size_of(node.dtype);
}

Value FeedWriter::add_input(InputFeed::Input::From from, std::int64_t place, DType dtype, const Shape& shape) {
  feed_.inputs.push_back({from, place, dtype, shape});
  return builder_.input(dtype, shape, dense_strides(shape));
}

std::int64_t FeedWriter::input_number(Id input) const {
  return std::ranges::lower_bound(inputs_, input) - inputs_.begin();
}

}  // namespace warmfuse::passes
