#include "runtime/capture/replay.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "runtime/gradient/leaf_node.h"
#include "runtime/run/events.h"

namespace warmfuse::runtime {
namespace {

template <class T>
bool same_object(const std::weak_ptr<T>& a, const std::weak_ptr<T>& b) {
  return !a.owner_before(b) && !b.owner_before(a);
}

bool same_steps(const View& a, const View& b) {
  return std::ranges::equal(steps_of(a), steps_of(b), [](const ViewStep* one, const ViewStep* other) {
    return one->op == other->op && one->shape == other->shape && one->attrs == other->attrs;
  });
}

}  // namespace

Replay::History Replay::history_of(const TensorImpl& tensor) {
  return !tensor.edge ? History::None : tensor.edge.is_leaf() ? History::Leaf : History::Computed;
}

bool Replay::holds(const Ref& ref, const TensorImpl& tensor) {
  if (ref.node && ref.node->lock() != tensor.edge.node) return false;
  if (ref.kind == Ref::Kind::Argument) return true;
  if (ref.kind == Ref::Kind::Gradient) {
    const TensorPtr found_then = ref.captured.lock();
    if (ref.numel != tensor.shape().numel() || (found_then && found_then.get() != &tensor)) return false;
  }
  const Storage& storage = *tensor.storage;
  return (ref.kind != Ref::Kind::Captured || ref.epoch == tensor.epoch.load(std::memory_order_relaxed)) &&
         !storage.is_pending() && storage.array.buffer && ref.view == tensor.view &&
         ref.strides == storage.array.strides && ref.pinned == storage.pinned &&
         ref.writable == (storage.unwritable == nullptr) && !tensor.is_outdated() && ref.history == history_of(tensor);
}

bool Replay::hides_write(const Storage& written, std::size_t position, std::size_t last_read, const Storage& read) {
  if (position >= last_read) return false;
  return &written == &read ||
         (written.shares_memory() && read.shares_memory() && written.array.buffer->overlaps(*read.array.buffer));
}

bool Replay::share_alike(const std::vector<TensorPtr>& tensors) const {
  for (std::size_t i = 0; reads_gradients_ && i < refs_.size(); ++i) {
    const Ref& ref = refs_[i];
    if (ref.kind == Ref::Kind::Argument || ref.kind == Ref::Kind::Fresh) continue;
    const StoragePtr& storage = tensors[i]->storage;
    if (storage != tensors[ref.first_in_storage]->storage) return false;
    constexpr long own_references = 2;  // In its slot, and in this list.
    if (ref.kind != Ref::Kind::Gradient || (tensors[i].use_count() <= own_references && storage.use_count() == 1))
      continue;
    for (std::size_t other = 0; other < refs_.size(); ++other) {
      if (tensors[other] && refs_[other].kind != Ref::Kind::Argument && tensors[other]->storage == storage &&
          refs_[other].first_in_storage != ref.first_in_storage) {
        return false;
      }
    }
  }
  return true;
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
    for (std::size_t i = 0; ref.written && i < arguments.size(); ++i) {
      if (hides_write(*tensor->storage, *ref.written, refs_[i].last_read, *tensors[i]->storage))
        return differs(what);  // Recording again reports it.
    }
    tensors.push_back(std::move(tensor));
  }
  if (!share_alike(tensors)) return differs("which tensors share a gradient's elements");
  for (const SlotUse& slot : slots_) {
    if (slot.filled_before && *slot.filled_before != tensors[slot.owner]->grad.defined()) {
      return differs("which gradients exist");
    }
  }
  return tensors;
}

TensorPtr Replay::make_fresh(const Ref& ref, const std::vector<TensorPtr>& tensors) const {
  TensorPtr tensor =
      make_impl(ref.blank ? std::make_shared<Storage>(*ref.blank) : tensors[ref.index]->storage, ref.view);
  if (!ref.blank && refs_[ref.index].kind == Ref::Kind::Argument) move_to_argument(*tensor, tensors[ref.index]);
  if (ref.base >= 0) tensor->base = base_or_itself(tensors[ref.base]);
  tensor->retains_grad = ref.retains_grad;
  if (ref.history == History::Leaf) set_collects_gradient(tensor, true);
  return tensor;
}

void Replay::fill_segment(Segment& segment, const std::vector<TensorPtr>& tensors) const {
  if (trace::enabled()) segment.renames = renames_;
  segment.scalars = scalars_;
  for (std::size_t i = 0; i < random_slots_.size(); ++i) segment.scalars[random_slots_[i]] = key_sources_[i].next();
  segment.splits = splits_;
  segment.inputs.reserve(inputs_.size());
  for (const auto& [ref, of_view, data] : inputs_) {
    if (ref >= 0 && tensors[ref]->view && (of_view || refs_[ref].kind == Ref::Kind::Argument)) {
      segment.inputs.push_back(array_of("replay", Tensor(tensors[ref])));
    } else {
      segment.inputs.push_back(ref < 0 ? data : std::as_const(tensors[ref]->storage->array));
    }
  }
  for (const auto& [ref, form] : sources_) {
    Edge edge = ref < 0 ? Edge() : tensors[ref]->edge ? tensors[ref]->edge : tensors[ref]->own_leaf;
    segment.sources.push_back(form == GradientForm::Dense ? std::move(edge) : edge.in_form(form));
  }
  for (const auto& [storage, view, tensor] : outputs_) {
    segment.outputs.push_back({.storage = storage < 0 ? nullptr : tensors[storage]->storage,
                               .view = view,
                               .tensor = tensor < 0 ? nullptr : tensors[tensor]});
  }
  for (const int ref : updated_) segment.updated.push_back(tensors[ref]->storage.get());
  for (const int ref : spent_) segment.spent.push_back(tensors[ref]);
}

std::optional<std::any> Replay::run(std::vector<TensorPtr> tensors, const std::shared_ptr<Account>& account) const {
  const SpareSegment spare;
  Segment& segment = *spare;
  if (program_) {
    segment.compiled = find_compiled(*program_, account.get());
    if (!segment.compiled) return std::nullopt;
    note_hit(account.get(), &Stats::hits, *program_);
  }
  for (std::size_t i = 0; i < refs_.size(); ++i) {
    const Ref& ref = refs_[i];
    if (ref.kind == Ref::Kind::Fresh) tensors[i] = make_fresh(ref, tensors);
    if (ref.replaces_history) ++tensors[i]->histories;
    if (!ref.collects_after) continue;
    set_collects_gradient(tensors[i], true);  // It may be a source in between, and need its node.
    set_collects_gradient(tensors[i], *ref.collects_after);
  }
  // First, as when recording: the old gradients' memory is then free for the new ones.
  std::vector<ReplacedGrad> replaced;
  for (const SlotUse& slot : slots_) {
    if (!slot.after) continue;
    if (slot.after_check) note_replaced(tensors[slot.owner], replaced);
    const Tensor next(*slot.after < 0 ? nullptr : tensors[*slot.after]);
    tensors[slot.owner]->grad = next;
  }

  if (program_) {
    segment.account = account;
    try {
      fill_segment(segment, tensors);
      runtime::run(segment);
    } catch (...) {
      restore(replaced);
      throw;
    }
  }
  for (std::size_t i = 0; i < refs_.size(); ++i) {
    const Ref& ref = refs_[i];
    if (ref.base < 0 && !ref.replaces_history) continue;
    TensorImpl& tensor = *tensors[i];
    if (ref.loses_history && !tensor.edge.is_leaf()) tensor.edge = {};
    if (ref.base < 0 && !tensor.has_base()) continue;
    (ref.ends_outdated ? follow : set_base)(tensor, tensor.base);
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
  if (!std::ranges::equal(key_sources_, fresh.key_sources_, {}, &KeySource::state, &KeySource::state))
    return "the body now draws from another generator";
  const auto same_ref = [](const Ref& a, const Ref& b) {
    return a.kind == b.kind && a.index == b.index &&
           (a.kind == Ref::Kind::Gradient || same_object(a.captured, b.captured)) && same_steps(a.view, b.view);
  };
  const auto same_input = [](const Input& a, const Input& b) {
    return a.ref == b.ref &&
           (a.ref >= 0 || std::memcmp(a.data.on(Device::cpu()).data(), b.data.on(Device::cpu()).data(),
                                      static_cast<std::size_t>(a.data.bytes())) == 0);
  };
  if (!std::ranges::equal(refs_, fresh.refs_, same_ref) || results_ != fresh.results_)
    return "the body now uses other tensors";
  if (!std::ranges::equal(outputs_, fresh.outputs_, same_steps, &Output::view, &Output::view))
    return "the body now writes other elements";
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
           return (ref.node && ref.node->expired()) ||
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
