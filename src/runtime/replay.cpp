#include "runtime/replay.h"

#include <algorithm>
#include <cstring>
#include <unordered_map>

#include "runtime/events.h"
#include "support/error.h"

namespace warmfuse::runtime {
namespace {

constexpr std::string_view changes_argument = "it changes a tensor in place that is also an argument";

template <class T>
bool same_object(const std::weak_ptr<T>& a, const std::weak_ptr<T>& b) {
  return !a.owner_before(b) && !b.owner_before(a);
}

}  // namespace

/// Gives each tensor of a recorded call its ref.
class Replay::Planner {
 public:
  explicit Planner(Replay& replay) : replay_(replay) {}

  int add(const TensorImpl* tensor, Ref ref) {
    ref.strides = tensor->array.strides;
    ref.numel = tensor->array.shape.numel();
    ref.device = tensor->array.device;
    ref.history = history_of(*tensor);
    ref.is_view = tensor->is_view;
    ref.pinned = tensor->pinned;
    ref.written = tensor->is_pending();
    replay_.refs_.push_back(std::move(ref));
    return known_[tensor] = static_cast<int>(replay_.refs_.size()) - 1;
  }

  int ref_of(const TensorPtr& tensor) {
    if (!tensor) return -1;
    if (const auto found = known_.find(tensor.get()); found != known_.end()) return found->second;
    if (!tensor->array.buffer) return add(tensor.get(), {});

    return add(tensor.get(), {.kind = Ref::Kind::Captured, .captured = tensor, .epoch = tensor->epoch});
  }

  int known(const TensorImpl* tensor) const { return known_.at(tensor); }

 private:
  Replay& replay_;
  std::unordered_map<const TensorImpl*, int> known_;
};

Replay::History Replay::history_of(const TensorImpl& tensor) {
  return !tensor.edge ? History::None : tensor.edge.is_leaf() ? History::Leaf : History::Computed;
}

Replay::Replay(const Segment& segment, const Watcher& watcher, const Tensors& arguments, const Tensors& stand_ins,
               const std::vector<Tensor*>& results, Skeleton skeleton)
    : cells_(watcher.cells.begin(), watcher.cells.end()), skeleton_(std::move(skeleton)) {
  const Recording& r = recording();

  Planner planner(*this);
  for (int i = 0; i < std::ssize(arguments); ++i) {
    if (arguments[i].impl()->is_pending()) forbid_replay(changes_argument);
    Ref ref{.kind = Ref::Kind::Argument, .index = i};
    if (watcher.differentiates && stand_ins[i].impl()->edge) ref.leaf = stand_ins[i].impl()->edge.node;
    planner.add(stand_ins[i].impl().get(), std::move(ref));
  }

  // The references to each new tensor that a replay would make too.
  std::unordered_map<const TensorImpl*, long> expected;
  for (const Watcher::Slot& slot : watcher.slots) {
    const TensorPtr owner = slot.owner.lock();
    if (!owner) continue;
    SlotUse& use = slots_.emplace_back(
        SlotUse{.owner = planner.ref_of(owner), .filled_before = {}, .after = {}, .after_check = slot.after_check});
    if (slot.read && owner->array.buffer) use.filled_before = slot.found != nullptr;
    if (slot.found) planner.add(slot.found.get(), {.kind = Ref::Kind::Gradient, .index = use.owner});
  }
  auto use = slots_.begin();
  for (const Watcher::Slot& slot : watcher.slots) {
    const TensorPtr owner = slot.owner.lock();
    if (!owner) continue;
    if (slot.written) use->after = planner.ref_of(owner->grad.impl());
    ++expected[owner->grad.impl().get()];
    ++use;
  }
  for (const Tensor* result : results) {
    results_.push_back(planner.ref_of(result->impl()));
    ++expected[result->impl().get()];
  }
  for (const auto& [leaf, required_before] : watcher.toggles) {
    const int index = planner.ref_of(leaf);
    refs_[index].history = required_before ? History::Leaf : History::None;
    refs_[index].collects_after = static_cast<bool>(leaf->edge);
  }
  for (const std::weak_ptr<TensorImpl>& made_view : watcher.made_views) {
    const TensorPtr tensor = made_view.lock();
    if (!tensor) continue;
    Ref& ref = refs_[planner.ref_of(tensor)];
    ref.is_view = false;
    ref.becomes_view = true;
  }
  for (const TensorPtr& input : r.input_tensors) ++expected[input.get()];
  for (const Tensor& stand_in : stand_ins) {
    constexpr long own_references = 2;  // In this list, and in the arguments that the body was given.
    if (stand_in.impl().use_count() > own_references + expected[stand_in.impl().get()])
      forbid_replay("it keeps an argument in an outside variable");
  }
  if (!segment.compiled) return;

  program_ = segment.compiled->id;
  renames_ = segment.renames;
  scalars_ = segment.scalars;
  random_slots_ = r.random_slots;
  random_salts_ = r.random_salts;
  splits_ = segment.splits;
  for (std::size_t i = 0; i < segment.inputs.size(); ++i) {
    inputs_.push_back(
        {.ref = planner.ref_of(r.input_tensors[i]), .data = r.input_tensors[i] ? Array() : segment.inputs[i]});
  }
  for (const TensorPtr& output : segment.outputs) {
    if (!output->array.buffer && output.use_count() > 1 + expected[output.get()]) {
      forbid_replay(fmt::format("it keeps a new {}{} in an outside variable; return it, or write it there with copy_",
                                output->array.dtype, output->array.shape));
    }
    outputs_.push_back(planner.ref_of(output));
  }
  for (const TensorPtr& tensor : segment.updated) updated_.push_back(planner.ref_of(tensor));
  for (const TensorImpl* tensor : segment.spent) spent_.push_back(planner.known(tensor));
  if (!segment.sources.empty()) {
    for (const Recording::Source& source : r.sources) sources_.push_back(planner.ref_of(source.tensor.lock()));
  }
  for (const Recording::Pending& pending : r.pending) {  // A guard is about the history that a call starts with.
    const TensorPtr tensor = pending.tensor.lock();
    if (tensor && pending.previous_edge && !pending.previous_edge.is_leaf())
      refs_[planner.known(tensor.get())].history = History::Computed;
  }
}

bool Replay::holds(const Ref& ref, const TensorImpl& tensor) {
  if (ref.kind == Ref::Kind::Argument) return !ref.leaf || ref.leaf->lock() == tensor.edge.node;
  if (ref.kind == Ref::Kind::Gradient && ref.numel != tensor.array.shape.numel()) return false;
  return (ref.kind != Ref::Kind::Captured || ref.epoch == tensor.epoch.load(std::memory_order_relaxed)) &&
         !tensor.is_pending() && tensor.array.buffer && ref.strides == tensor.array.strides &&
         ref.history == history_of(tensor) && ref.pinned == tensor.pinned && ref.is_view == tensor.is_view;
}

std::optional<std::vector<TensorPtr>> Replay::resolve(const std::vector<Tensor*>& arguments,
                                                      std::string& changed) const {
  const auto differs = [&](std::string_view what) {
    changed = what;
    return std::nullopt;
  };
  for (const auto& [weak_cell, value] : cells_) {
    const std::shared_ptr<Tracked::Cell> cell = weak_cell.lock();
    if (!cell) return differs("which modules or optimizers there are");
    if (cell->current() != value) return differs(cell->what);
  }
  std::vector<TensorPtr> tensors;
  tensors.reserve(refs_.size());
  for (const Ref& ref : refs_) {
    TensorPtr tensor;
    switch (ref.kind) {
      case Ref::Kind::Argument: tensor = arguments[ref.index]->impl(); break;
      case Ref::Kind::Captured: tensor = ref.captured.lock(); break;
      case Ref::Kind::Gradient: tensor = tensors[ref.index]->grad.impl(); break;
      case Ref::Kind::Fresh: tensors.emplace_back(); continue;
    }
    const char* const what = ref.kind == Ref::Kind::Argument   ? "which leaf an argument is"
                             : ref.kind == Ref::Kind::Captured ? "a captured tensor, or a handle to it"
                                                               : "a gradient";
    if (!tensor || !holds(ref, *tensor)) return differs(what);
    if (ref.written &&
        std::ranges::any_of(arguments, [&](const Tensor* argument) { return argument->impl() == tensor; })) {
      return differs(what);  // Recording again reports it.
    }
    tensors.push_back(std::move(tensor));
  }
  for (const SlotUse& slot : slots_) {
    if (slot.filled_before && *slot.filled_before != tensors[slot.owner]->grad.defined()) {
      return differs("which gradients exist");
    }
  }
  return tensors;
}

std::optional<std::any> Replay::run(std::vector<TensorPtr> tensors, const std::shared_ptr<Account>& account) const {
  ReusedSegment segment;
  if (program_) {
    segment.compiled = find_compiled(*program_);
    if (!segment.compiled) return std::nullopt;
    note_hit(account.get(), &Stats::hits, *program_);
  }
  for (std::size_t i = 0; i < refs_.size(); ++i) {
    if (refs_[i].kind != Ref::Kind::Fresh) continue;
    tensors[i] = std::make_shared<TensorImpl>();
    tensors[i]->array.device = refs_[i].device;
    tensors[i]->is_view = refs_[i].is_view;
    if (refs_[i].history == History::Leaf) set_collects_gradient(tensors[i], true);
  }
  // First, as when recording: the old gradients' memory is then free for the new ones.
  std::vector<ReplacedGrad> replaced;
  for (const SlotUse& slot : slots_) {
    if (!slot.after) continue;
    Tensor& grad = tensors[slot.owner]->grad;
    if (slot.after_check && grad.defined() && grad.impl()->array.buffer)
      replaced.push_back({.owner = tensors[slot.owner], .grad = grad.impl()->array});
    const Tensor next(*slot.after < 0 ? nullptr : tensors[*slot.after]);
    grad = next;
  }
  for (std::size_t i = 0; i < refs_.size(); ++i) {
    if (refs_[i].becomes_view) tensors[i]->is_view = true;
    if (!refs_[i].collects_after) continue;
    set_collects_gradient(tensors[i], true);  // It may be a source in between, and need its node.
    set_collects_gradient(tensors[i], *refs_[i].collects_after);
  }

  if (program_) {
    segment.account = account;
    if (trace::enabled()) segment.renames = renames_;
    segment.scalars = scalars_;
    for (std::size_t i = 0; i < random_slots_.size(); ++i)
      segment.scalars[random_slots_[i]] = next_random_key() ^ random_salts_[i];
    segment.splits = splits_;
    segment.inputs.reserve(inputs_.size());
    for (const Input& input : inputs_) segment.inputs.push_back(input.ref < 0 ? input.data : tensors[input.ref]->array);
    for (const int ref : sources_)
      segment.sources.push_back(ref < 0 ? Edge() : tensors[ref]->edge ? tensors[ref]->edge : tensors[ref]->own_leaf);
    for (const int ref : outputs_) segment.outputs.push_back(tensors[ref]);
    for (const int ref : updated_) segment.updated.push_back(tensors[ref]);
    for (const int ref : spent_) segment.spent.push_back(tensors[ref].get());
    try {
      runtime::run(segment);
    } catch (...) {
      restore(replaced);
      throw;
    }
  }

  std::any result = skeleton_.value;
  detail::Leaves leaves;
  skeleton_.flatten(result, leaves);
  for (std::size_t i = 0; i < results_.size(); ++i) {
    const Tensor tensor(tensors[results_[i]]);
    *leaves.tensors[i] = tensor;
  }
  return result;
}

std::string Replay::difference_from(const Replay& fresh) const {
  if (program_ != fresh.program_) return "the body now records other ops";
  for (int slot = 0; slot < std::ssize(scalars_); ++slot) {
    if (scalars_[slot] != fresh.scalars_[slot] && !std::ranges::binary_search(random_slots_, slot)) {
      return "a number in the body has changed; pass it as a tensor";
    }
  }
  const auto same_ref = [](const Ref& a, const Ref& b) {
    return a.kind == b.kind && a.index == b.index && same_object(a.captured, b.captured);
  };
  const auto same_input = [](const Input& a, const Input& b) {
    return a.ref == b.ref &&
           (a.ref >= 0 || std::memcmp(a.data.on(Device::cpu()).data(), b.data.on(Device::cpu()).data(),
                                      static_cast<std::size_t>(a.data.bytes())) == 0);
  };
  if (!std::ranges::equal(refs_, fresh.refs_, same_ref) || results_ != fresh.results_)
    return "the body now uses other tensors";
  if (!std::ranges::equal(inputs_, fresh.inputs_, same_input)) return "the body now makes a tensor of other data";
  const auto structure = [](Skeleton skeleton) {
    detail::Leaves leaves;
    skeleton.flatten(skeleton.value, leaves);
    return leaves.structure;
  };
  return structure(skeleton_) == structure(fresh.skeleton_) ? "" : "the body now returns other plain values";
}

bool Replay::is_dead() const {
  return std::ranges::any_of(cells_, [](const auto& cell) { return cell.first.expired(); }) ||
         std::ranges::any_of(refs_, [](const Ref& ref) {
           const TensorPtr captured = ref.captured.lock();
           return (ref.leaf && ref.leaf->expired()) ||
                  (ref.kind == Ref::Kind::Captured && (!captured || captured->epoch != ref.epoch));
         });
}

std::int64_t Replay::bytes() const {
  std::size_t total =
      sizeof(Replay) + refs_.size() * sizeof(Ref) + inputs_.size() * sizeof(Input) + scalars_.size() * sizeof(Bits);
  for (const Input& input : inputs_) total += input.ref < 0 ? static_cast<std::size_t>(input.data.bytes()) : 0;
  return static_cast<std::int64_t>(total);
}

}  // namespace warmfuse::runtime
