#include "runtime/capture/trace.h"

#include <algorithm>
#include <unordered_map>

#include "ir/layout.h"
#include "runtime/record/binding.h"
#include "support/error.h"

namespace warmfuse::runtime {
namespace {

Tensor stand_in_for(const Tensor& argument) {
  Tensor stand_in = make_tensor(array_of("jit", argument), argument.impl()->edge);
  Storage& storage = *stand_in.impl()->storage;
  if (const Shape strides = nominal_strides_of(*argument.impl()); !strides.empty())
    storage.set_nominal_strides(strides);
  stand_in.impl()->stand_in = storage.stand_in = true;
  return stand_in;
}

std::vector<Tensor*> handles_in(Tensors& tensors) {
  std::vector<Tensor*> handles;
  for (Tensor& tensor : tensors) handles.push_back(&tensor);
  return handles;
}

/// Keeps the recording open, and throws it away at the end of the scope.
class DryRecording {
 public:
  explicit DryRecording(const Tracer& tracer) : r_(recording()), tracer_(tracer) { ++r_.depth; }
  DryRecording(const DryRecording&) = delete;
  DryRecording& operator=(const DryRecording&) = delete;
  ~DryRecording() {
    --r_.depth;
    reset(r_, false);
    restore(tracer_.watcher().replaced_grads);
    for (const Tensor& kept : tracer_.stand_ins()) kept.impl()->stand_in = kept.impl()->storage->stand_in = false;
  }

 private:
  Recording& r_;
  const Tracer& tracer_;
};

}  // namespace

Shape nominal_strides_of(const TensorImpl& tensor) {
  const std::optional<Placement> placement = tensor.storage->placement_of(tensor.view);
  return placement && !ir::is_dense(tensor.shape(), placement->strides) ? placement->strides : Shape();
}

void move_to_argument(TensorImpl& view, const TensorPtr& argument) {
  view.storage = argument->storage;
  if (argument->view) view.view = view.storage->joined(argument->view, view.view);
}

Tracer::Tracer(const std::shared_ptr<Account>& account, Purpose purpose, const std::vector<Tensor*>& arguments)
    : watcher_(purpose) {
  for (Tensor* argument : arguments) {
    arguments_.push_back(std::move(*argument));  // Emptied first, as overwriting a handle would outdate other captures.
    *argument = stand_ins_.emplace_back(stand_in_for(arguments_.back()));
    stand_in_impls_.push_back(argument->impl().get());
  }
  call_.emplace(account, stand_in_impls_, &watcher_);
}

int Tracer::argument_in(const Storage& storage) const {
  if (!storage.stand_in) return -1;
  const auto found = std::ranges::find(stand_in_impls_, &storage, [](const auto* impl) { return impl->storage.get(); });
  return found == stand_in_impls_.end() ? -1 : static_cast<int>(found - stand_in_impls_.begin());
}

// The watcher hears of every other effect as it happens. But a copy of a handle, as into a list, tells nobody: that
// would slow every op. So a tensor that was kept shows only in having more references than can be accounted for.
void Tracer::refuse_escapes(const std::vector<Tensor*>& results) const {
  std::unordered_map<const TensorImpl*, long> expected;
  for (const Watcher::Slot& slot : watcher_.slots) {
    if (const TensorPtr owner = slot.owner.lock()) ++expected[owner->grad.impl().get()];
  }
  for (const std::weak_ptr<TensorImpl>& made : watcher_.made) {
    if (const TensorPtr tensor = made.lock()) ++expected[tensor->base.get()];
  }
  for (const Tensor* result : results) ++expected[result->impl().get()];
  const auto is_kept = [&](const TensorPtr& tensor, long own) {
    return tensor.use_count() > own + expected[tensor.get()];
  };

  // A pipeline calls its function each time, so that may keep what has a value.
  const bool is_cut = watcher_.is_cut();
  const std::string_view advice = is_cut ? "" : "; return it, or write it there with copy_";
  if (!is_cut) {
    if (watcher_.changed_outside_handle(results))
      forbid_replay(fmt::format("it assigns a tensor to an outside variable{}", advice));
    for (const TensorPtr& tensor : recording().used) ++expected[tensor.get()];
    constexpr long own_references = 2;  // In this list, and in the arguments that the function was given.
    for (const Tensor& stand_in : stand_ins_) {
      if (is_kept(stand_in.impl(), own_references)) forbid_replay("it keeps an argument in an outside variable");
    }
  }
  for (const std::weak_ptr<TensorImpl>& made : watcher_.made) {
    if (const TensorPtr tensor = made.lock(); tensor && is_kept(tensor, 1))
      forbid_replay(
          fmt::format("it keeps a new {}{} in an outside variable{}", tensor->dtype(), tensor->shape(), advice));
  }
}

std::vector<Signature::Write> Tracer::writes() const {
  const Recording& r = recording();
  std::vector<Signature::Write> found;
  for (std::size_t i = 0; i < r.written.size(); ++i) {
    if (const StoragePtr storage = r.written[i].lock(); storage && storage->array.buffer)
      found.push_back({.tensor = r.used[r.input_of.at(storage.get()).user], .order = i});
  }
  for (const Watcher::Slot& slot : watcher_.slots) {
    if (TensorPtr owner = slot.owner.lock(); slot.written && owner && owner->segment != r.segment)
      found.push_back({.tensor = std::move(owner), .of_gradient = true});
  }
  return found;
}

Signature Tracer::signature(std::size_t results) const {
  const Recording& r = recording();
  Signature signature;
  for (const auto [user, of_view] : r.readings) {
    Signature::Input& input = signature.inputs.emplace_back();
    if (user < 0) continue;
    input.tensor = r.used[user];
    input.of_view = of_view;
    input.argument = argument_in(*input.tensor->storage);
    input.kind = input.argument < 0 ? Signature::Kind::State : Signature::Kind::Argument;
  }
  for (const TensorPtr& tensor : r.used) {
    if (argument_in(*tensor->storage) < 0) signature.state.push_back(tensor);
  }
  signature.writes = writes();
  for (const auto& [value, edge, tensor] : r.sources) signature.sources.push_back({value, edge, tensor.lock()});
  signature.outputs.resize(results);
  return signature;
}

void Tracer::replace_stand_ins(const std::vector<Tensor*>& results) const {
  for (const std::weak_ptr<TensorImpl>& made : watcher_.made) {
    const TensorPtr view = made.lock();
    const int position = view ? argument_in(*view->storage) : -1;
    if (position < 0) continue;
    const TensorPtr& argument = arguments_[position].impl();
    move_to_argument(*view, argument);
    if (view->base && view->base->stand_in) set_base(*view, base_or_itself(argument));
  }
  for (Tensor* result : results) {
    const auto returned = std::ranges::find(stand_in_impls_, result->impl().get());
    if (returned != stand_in_impls_.end()) *result = arguments_[returned - stand_in_impls_.begin()];
  }
}

Traced trace_function(const std::shared_ptr<Account>& account, Purpose purpose,
                      FunctionRef<Tensors(const Tensors&)> function, Tensors examples) {
  Recording& r = recording();
  if (r.depth > 0) fail("{}: cannot trace a function inside a compiled or transformed one", account->name);
  for (const Tensor& example : examples) readable(account->name, example);
  const Tracer tracer(account, purpose, handles_in(examples));
  const DryRecording dry(tracer);
  Tensors results = function(examples);
  for (const Tensor& result : results) usable(account->name, result);
  tracer.refuse_escapes(handles_in(results));

  std::vector<ir::Id> outputs;
  const auto add_output = [&](const Tensor& tensor) {
    outputs.push_back(record([&] { return value_of(account->name, tensor); }).id);
  };
  std::ranges::for_each(results, add_output);
  // Before the rest of the signature, as reading what is written may add inputs.
  std::vector<Signature::Write> writes = tracer.writes();
  for (Signature::Write& write : writes) {
    if (write.of_gradient && !write.tensor->grad.defined()) continue;
    write.output = static_cast<int>(outputs.size());
    write.of_gradient ? add_output(write.tensor->grad)
                      : outputs.push_back(detach(whole_value(r, *write.tensor->storage)).id);
  }
  Signature signature = tracer.signature(results.size());
  signature.writes = std::move(writes);
  r.builder.program.outputs = std::move(outputs);
  return {.program = std::move(r.builder.program),
          .signature = std::move(signature),
          .device = r.device,
          .inputs = std::move(r.inputs),
          .scalars = std::move(r.scalars)};
}

}  // namespace warmfuse::runtime
