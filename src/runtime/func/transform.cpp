#include "runtime/func/transform.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "runtime/record/binding.h"
#include "support/error.h"
#include "warmfuse/autograd.h"

namespace warmfuse::runtime {

Transform::Transform(std::string_view name, Kind kind)
    : r_(recording()),
      name_(name),
      kind_(kind),
      outer_(std::exchange(r_.transform, this)),
      was_tracking_(r_.builder.tracking),
      number_(new_segment_number()),
      first_node_(r_.builder.program.size()),
      first_written_(r_.written.size()),
      first_history_(r_.histories.size()) {
  if (!maps()) r_.builder.tracking = true;
}

Transform::~Transform() {
  depends(r_.builder.program.size() - 1);
  maps() ? drop_examples() : drop_tracking();
  for (const Recording::History& history : r_.histories | std::views::drop(first_history_)) {
    const TensorPtr tensor = history.tensor.lock();
    if (!tensor || !tensor->has_pending_history() || r_.builder.program[tensor->carrier].tracked) continue;
    tensor->carrier = ir::no_id;
    binding_of(r_, tensor) = {};
  }
  for (const std::weak_ptr<Storage>& argument : arguments_) {
    if (const StoragePtr storage = argument.lock()) storage->unwritable = nullptr;
  }
  if (!maps()) r_.builder.tracking = was_tracking_;
  r_.transform = outer_;
}

void Transform::drop_examples() {
  for (const std::weak_ptr<Storage>& written : r_.written | std::views::drop(first_written_)) {
    const StoragePtr storage = written.lock();
    if (!storage || !depends(storage->value)) continue;
    storage->recording = nullptr;
    storage->value = ir::no_id;
    storage->was_mapped = true;
  }
  for (ir::Id id = first_node_; id < r_.builder.program.size(); ++id) {
    ir::Node& node = r_.builder.program.nodes[id];
    if (depends(id))
      node = {.dtype = node.dtype, .shape = node.shape, .attrs = ir::attr::Constant{0}, .origin = node.origin};
  }
}

void Transform::drop_tracking() {
  ir::Program& program = r_.builder.program;
  for (ir::Id id = first_node_; id < program.size(); ++id) {
    if (!depends(id)) continue;
    program.nodes[id].tracked =
        std::ranges::any_of(program[id].inputs, [&](ir::Id input) { return program[input].tracked; });
  }
}

ir::Value Transform::add_root(ir::Value x, const Shape& shape, bool tracked) {
  depends(r_.builder.program.size() - 1);
  depends_.push_back(true);
  const ir::Value root = r_.builder.add(ir::Op::Alias, x.dtype(), shape, {x.id});
  r_.builder.program.nodes.back().tracked = tracked;
  return root;
}

Tensor Transform::argument(ir::Value root, const Tensor& given) {
  const GradMode on(true);
  Tensor tensor = tensor_of(root, given.device());
  // The caller's tensor would not see the write.
  tensor.impl()->storage->unwritable = "an argument of a transformed function";
  arguments_.push_back(tensor.impl()->storage);
  given_.push_back(given.impl()->storage);
  return tensor;
}

detail::Results Transform::call(const detail::FlatFunction& function, const Tensors& arguments) {
  detail::Results results;
  run_users_code([&] { results = function(arguments); });
  if (!maps()) r_.builder.tracking = true;
  depends(r_.builder.program.size() - 1);
  if (maps()) kind_ = Kind::Map;  // Later draws are those for the whole batch.
  return results;
}

bool Transform::depends(ir::Id id) {
  if (id < first_node_) return false;
  const auto is_known_to = [&](ir::Id input) { return input >= first_node_ && depends_[input - first_node_]; };
  while (std::ssize(depends_) <= id - first_node_) {
    const ir::Node& node = r_.builder.program.nodes[first_node_ + depends_.size()];
    depends_.push_back((maps() && kind_ != Kind::Map && node.op == ir::Op::Random) ||
                       ((maps() || node.tracked) && std::ranges::any_of(node.inputs, is_known_to)));
  }
  return is_known_to(id);
}

void Transform::check_write(std::string_view op, const TensorImpl& target, ir::Value value) {
  const Storage& storage = *target.storage;
  if (std::ranges::find(given_, target.storage) != given_.end())
    fail("{}: cannot write to a tensor while it is an argument of {}; clone() it", op, name_);
  if (storage.pinned && storage.array.buffer->may_change())
    fail("{}: inside {}, cannot write to memory that is shared with another library; clone() it", op, name_);
  const bool is_outside = !owns(storage) || !storage.original.expired();  // A snapshot passes its writes on.
  if (is_outside && kind_ == Kind::Body)
    fail("{}: the body of {} cannot write to a tensor from outside; return the new value", op, name_);
  if (is_outside && depends(value.id) && (maps() || r_.builder.tracking)) {
    fail("{}: cannot write a value that {} {} to a tensor from outside the function; return it", op, name_,
         maps() ? "maps over" : "differentiates");
  }
  if (const TensorImpl& base = target.has_base() ? *target.base : target;
      !r_.builder.tracking && base.has_pending_history()) {
    check_untracked_use(op, r_.builder[base.carrier]);
  }
  if (outer_ != nullptr) outer_->check_write(op, target, value);
}

void Transform::check_untracked_use(std::string_view op, ir::Value value) {
  if (kind_ == Kind::Forward && depends(value.id)) {
    fail(
        "{}: no_grad() cannot be used on a value that {} differentiates, as forward mode would ignore it; detach() "
        "the value first",
        op, name_);
  }
  if (outer_ != nullptr) outer_->check_untracked_use(op, value);
}

ir::Value separate_value(std::string_view op, const Tensor& tensor) {
  readable(op, tensor);
  return bound_value(recording(), tensor.impl());
}

}  // namespace warmfuse::runtime
