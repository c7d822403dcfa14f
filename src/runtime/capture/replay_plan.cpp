// Describes a recorded call, so that it can be made again.

#include <unordered_map>

#include "runtime/capture/replay.h"

namespace warmfuse::runtime {

/// Gives each tensor of a recorded call its ref.
class Replay::Planner {
 public:
  Planner(Replay& replay, const Watcher& watcher, Signature signature)
      : replay_(replay), watcher_(watcher), signature_(std::move(signature)) {}

  void add_arguments(const Tensors& stand_ins) {
    for (int i = 0; i < std::ssize(stand_ins); ++i) {
      const TensorImpl& stand_in = *stand_ins[i].impl();
      Ref ref{.kind = Ref::Kind::Argument, .index = i};
      if (watcher_.differentiates && stand_in.edge) ref.node = stand_in.edge.node;
      if (const auto read = watcher_.last_reads.find(stand_in.storage.get()); read != watcher_.last_reads.end())
        ref.last_read = read->second;
      add(stand_in, std::move(ref));
    }
  }

  void add_slots() {
    for (const Watcher::Slot& slot : watcher_.slots) {
      const TensorPtr owner = slot.owner.lock();
      if (!owner) continue;
      SlotUse& use = replay_.slots_.emplace_back(
          SlotUse{.owner = ref_of(owner), .filled_before = {}, .after = {}, .after_check = slot.after_check});
      if (slot.read && owner->segment != r_.segment) use.filled_before = slot.found != nullptr;
      replay_.reads_gradients_ = replay_.reads_gradients_ || slot.found;
      if (slot.found) add(*slot.found, {.kind = Ref::Kind::Gradient, .index = use.owner, .captured = slot.found});
    }
    auto use = replay_.slots_.begin();
    for (const Watcher::Slot& slot : watcher_.slots) {
      const TensorPtr owner = slot.owner.lock();
      if (!owner) continue;
      if (slot.written) use->after = ref_of(owner->grad.impl());
      ++use;
    }
  }

  /// What the body has used, and what it has done to that. A guard is about the history that a call starts with.
  void add_effects(const Tensors& arguments) {
    for (const TensorPtr& tensor : signature_.state) ref_of(tensor);
    for (const auto& [leaf, required_before] : watcher_.toggles) {
      Ref& ref = replay_.refs_[ref_of(leaf)];
      ref.history = required_before ? History::Leaf : History::None;
      ref.collects_after = static_cast<bool>(leaf->edge);
    }
    for (const Signature::Write& write : signature_.writes) {
      if (write.of_gradient) continue;
      const Storage& storage = *write.tensor->storage;
      replay_.refs_[ref_in(&storage)].written = write.order;
      for (std::size_t argument = 0; argument < arguments.size(); ++argument) {
        if (hides_write(storage, write.order, replay_.refs_[argument].last_read, *arguments[argument].impl()->storage))
          forbid_replay("it changes a tensor in place that is also an argument");
      }
      for (const auto& [other, last_read] : watcher_.last_reads) {
        if (other != &storage && hides_write(storage, write.order, last_read, *other))
          forbid_replay("it writes another library's memory, and then reads that through a second import");
      }
    }
    for (const Recording::History& history : r_.histories) {
      const TensorPtr tensor = history.tensor.lock();
      if (!tensor || tensor->segment == r_.segment) continue;
      Ref& ref = replay_.refs_[ref_of(tensor)];
      if (history.previous_edge) ref.history = History::Computed;
      ref.replaces_history = true;
      ref.loses_history = ref.ends_outdated || !tensor->has_pending_history();
    }
  }

  void add_segment(const Segment& segment) {
    replay_.program_ = segment.compiled->id;
    replay_.renames_ = segment.renames;
    replay_.scalars_ = segment.scalars;
    replay_.random_slots_ = r_.random_slots;
    replay_.key_sources_ = r_.key_sources;
    replay_.splits_ = segment.splits;
    for (std::size_t i = 0; i < segment.inputs.size(); ++i) {
      const Signature::Input& input = signature_.inputs[i];
      replay_.inputs_.push_back(
          {.ref = ref_of(input.tensor), .of_view = input.of_view, .data = input.tensor ? Array() : segment.inputs[i]});
    }
    for (const Segment::Output& output : segment.outputs)
      replay_.outputs_.push_back(
          {.storage = ref_in(output.storage.get()), .view = output.view, .tensor = ref_of(output.tensor)});
    for (const Storage* const storage : segment.updated) replay_.updated_.push_back(ref_in(storage));
    for (const TensorPtr& tensor : segment.spent) replay_.spent_.push_back(ref_of(tensor));
    if (segment.sources.empty()) return;
    for (const Signature::Source& source : signature_.sources)
      replay_.sources_.emplace_back(ref_of(source.tensor), source.edge.form());
  }

  int ref_of(const TensorPtr& tensor) {
    if (!tensor) return -1;
    if (const auto found = known_.find(tensor.get()); found != known_.end()) return found->second;
    if (tensor->segment == r_.segment) return add_fresh(tensor);
    Ref ref{.kind = Ref::Kind::Captured, .captured = tensor, .epoch = tensor->epoch};
    if (watcher_.differentiates && history_of(*tensor) == History::Computed) ref.node = tensor->edge.node;
    return add(*tensor, std::move(ref));
  }

 private:
  int add(const TensorImpl& tensor, Ref ref) {
    ref.view = tensor.view;
    ref.strides = tensor.storage->array.strides;
    ref.numel = tensor.shape().numel();
    ref.history = history_of(tensor);
    ref.pinned = tensor.storage->pinned;
    ref.writable = tensor.storage->unwritable == nullptr;
    ref.ends_outdated = tensor.is_outdated();
    const int index = static_cast<int>(replay_.refs_.size());
    replay_.refs_.push_back(std::move(ref));
    replay_.refs_.back().first_in_storage = first_in_.try_emplace(tensor.storage.get(), index).first->second;
    return known_[&tensor] = index;
  }

  int add_fresh(const TensorPtr& tensor) {
    Ref ref{.base = tensor->has_base() ? ref_of(tensor->base) : -1, .retains_grad = tensor->retains_grad};
    const Storage& storage = *tensor->storage;
    if (storage.portioned && !first_in_.contains(&storage) && !r_.input_of.contains(&storage))
      forbid_replay("it gives out a sharded gradient or snapshot, and not its clone()");
    if (storage.array.buffer || first_in_.contains(&storage)) {
      ref.index = ref_in(&storage);
    } else {
      ref.blank = std::make_shared<const Storage>(Storage{.array = storage.array,
                                                          .nominal_strides = storage.nominal_strides,
                                                          .original = storage.original,
                                                          .unwritable = storage.unwritable});
    }
    return add(*tensor, std::move(ref));
  }

  /// The first ref in a storage, which is from before the call or has one already.
  int ref_in(const Storage* storage) {
    if (storage == nullptr) return -1;
    if (!first_in_.contains(storage)) ref_of(r_.used[r_.input_of.at(storage).user]);
    return first_in_.at(storage);
  }

  Replay& replay_;
  const Watcher& watcher_;
  Signature signature_;
  const Recording& r_ = recording();
  std::unordered_map<const TensorImpl*, int> known_;
  std::unordered_map<const Storage*, int> first_in_;
};

Replay::Replay(const Segment& segment, const Tracer& tracer, const std::vector<Tensor*>& results, Skeleton skeleton)
    : cells_(tracer.watcher().cells.begin(), tracer.watcher().cells.end()), skeleton_(std::move(skeleton)) {
  // A module that died with the body, such as an activation made on the spot, can never change.
  std::erase_if(cells_, [](const auto& cell) { return cell.first.use_count() == 1; });
  Planner planner(*this, tracer.watcher(), tracer.signature(results.size()));
  planner.add_arguments(tracer.stand_ins());
  planner.add_slots();
  for (const Tensor* result : results) results_.push_back(planner.ref_of(result->impl()));
  planner.add_effects(tracer.arguments());
  if (segment.compiled) planner.add_segment(segment);
}

}  // namespace warmfuse::runtime
