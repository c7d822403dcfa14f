#include "passes/batch/forms.h"

#include <algorithm>
#include <array>

namespace warmfuse::passes::batch {
namespace {

using namespace ir;

std::uint64_t header_of(const Node& node) {
  const auto byte = [](auto field, int place) { return static_cast<std::uint64_t>(field) << (8 * place); };
  return byte(node.op, 0) | byte(node.dtype, 1) | byte(node.tracked, 2) | byte(node.origin.role, 3) |
         byte(node.origin.saving, 4) | byte(node.shape.size(), 5) |
         byte(static_cast<std::uint16_t>(node.origin.chunk), 6);
}

}  // namespace

int Forms::kind_of(const Node& node, Way way, std::optional<Along> along) {
  cache::Hasher hasher;
  hasher.add(header_of(node)).add(way);
  const std::int64_t rows = axis_of_rows(node, way);
  const auto add_shape = [&](Shape shape) {
    if (along) {
      std::fill_n(shape.begin(), along->segments ? along->last : along->first, 0);
    } else if (way != Way::Stack && way != Way::Total) {
      shape[rows] = 0;
    }
    hasher.add_all(shape);
  };
  // Vectors of reals are features, so a join of another length is another place in the code.
  if (way == Way::Join && node.shape.size() == 1 && is_floating(node.dtype) && node.shape[0] > std::ssize(node.inputs))
    hasher.add(node.shape[0]);
  if (along) hasher.add(along->first).add(along->last).add(along->segments);
  add_shape(node.shape);
  node.attrs.hash_into(hasher);
  for (const Id input : std::span(node.inputs).first(way == Way::Join ? 0 : node.inputs.size())) {
    hasher.add(program_[input].dtype);
    add_shape(program_[input].shape);
  }
  const cache::Key key = hasher.finish();
  return kinds_.of(key.low, key.high).first;
}

Form Forms::make(const Node& node) {
  std::array<std::uint64_t, 1 + max_rank> type{static_cast<std::uint64_t>(node.dtype)};
  std::ranges::copy(node.shape, type.begin() + 1);
  Form made{.op = node.op,
            .is_tracked = node.tracked,
            .type = types_(std::span(type).first(1 + node.shape.size())).first,
            .elements = node.shape.numel(),
            .verdict = kind(node.op) == OpKind::Source ? Verdict{Way::Source} : way_of(program_, node)};
  const Way way = made.verdict.way;
  const attr::Slice part = node.op == Op::Slice ? node.attrs.as<attr::Slice>() : attr::Slice{};
  made.act = static_cast<std::uint16_t>(acts_.of(node.op, part.axis, part.start).first);
  if (way == Way::Source || way == Way::Alone) return made;
  if (way == Way::Window) made.offset = part.start * step_of(node.shape, part.axis);
  const Shape& from = program_[node.inputs[0]].shape;
  const Way as_work = way == Way::Window ? way_for_shapes(node, from) : way;
  made.kind = made.close_kind = kind_of(node, as_work);
  if (const std::optional<Along> along = along_of(node, from, as_work)) made.kind = kind_of(node, as_work, along);
  if (node.op == Op::Matmul && way == Way::Stack) made.product_kind = kind_of(node, Way::Product);
  if (node.op == Op::Add && is_floating(node.dtype) && !is_half(node.dtype))
    made.total_kind = kind_of(node, Way::Total);
  return made;
}

const Form& Forms::add(Id id) {
  const Node& node = program_[id];
  const std::size_t room = 1 + 2 * max_rank + node.inputs.size();
  if (key_.size() < room) key_.resize(room);
  std::uint64_t* end = key_.data();
  *end++ = header_of(node);
  for (const std::int64_t size : node.shape) *end++ = size;
  if (!has(node.op, ReadsSlot)) end = node.attrs.append_to(end);
  for (const Id input : node.inputs) *end++ = (*this)[input].type;
  const auto [number, is_new] = form_numbers_({key_.data(), end});
  if (is_new) forms_.push_back(make(node));
  numbers_[id] = number;
  return forms_[number];
}

int Forms::thin_kind(const Node& product, Way way, const Node& rows) {
  return kinds_.of(header_of(product), way, rows.dtype, rows.shape[1]).first;
}

}  // namespace warmfuse::passes::batch
