#pragma once

#include <unordered_map>
#include <vector>
#include "runtime/record/listeners.h"

namespace warmfuse::runtime {

/// Notes what a `Capture::Once` body depends on and does, beyond the ops that it records.
class Watcher final : public CaptureListener {
 public:
  /// A tensor's `grad()` slot.
  struct Slot {
    std::weak_ptr<TensorImpl> owner;
    /// Whether the body looked at it before writing it, and what it found.
    bool read = false;
    TensorPtr found;
    bool written = false;
    /// Whether an op that can fail was recorded before its first write.
    bool after_check = false;
  };
  /// A leaf on which the body called `requires_grad_`.
  struct Toggle {
    TensorPtr leaf;
    bool required_before;
  };

  Watcher() = default;
  Watcher(const Watcher&) = delete;
  Watcher& operator=(const Watcher&) = delete;
  ~Watcher() override;

  void note_made(const TensorPtr& tensor) override { made.push_back(tensor); }
  void note_read(const std::shared_ptr<Tracked::Cell>& cell) override { cells.emplace(cell, cell->current()); }
  void note_storage_read(const Storage& storage, std::size_t pending) override { last_reads[&storage] = pending; }
  void note_grad_read(const TensorPtr& owner) override;
  void note_grad_write(const TensorPtr& owner, bool after_check) override;
  void note_toggle(const TensorPtr& leaf) override;
  void note_differentiation() override { differentiates = true; }
  void note_assignment(Tensor& handle) override;
  void forget(Tensor& handle) override { assigned_.erase(&handle); }
  bool is_cut() const override { return for_pipeline; }

  /// Whether a handle that outlives the body, and is neither a result nor a slot, now names another tensor.
  bool changed_outside_handle(const std::vector<Tensor*>& results) const;

  std::unordered_map<std::shared_ptr<Tracked::Cell>, double> cells;
  std::vector<Slot> slots;
  std::vector<Toggle> toggles;
  /// The tensors that the body made, views among them.
  std::vector<std::weak_ptr<TensorImpl>> made;
  /// For each stand-in's storage, and each in shared memory: how many storages were pending at its last read.
  std::unordered_map<const Storage*, std::size_t> last_reads;
  bool differentiates = false;
  /// The body is a pipeline's, and is watched because it never runs as a whole.
  bool for_pipeline = false;

 private:
  Slot& slot(const TensorPtr& owner);

  std::unordered_map<const TensorImpl*, std::size_t> slot_of_;
  /// With what each named at first.
  std::unordered_map<Tensor*, std::weak_ptr<TensorImpl>> assigned_;
};

}  // namespace warmfuse::runtime
