#pragma once

#include <unordered_map>
#include <vector>
#include "runtime/record/listeners.h"
#include "runtime/record/recorder.h"

namespace warmfuse::runtime {

/// Why a function is traced.
enum class Purpose : std::uint8_t {
  Replay,    ///< For `Capture::Once`, which runs the program now and on later calls.
  Cut,       ///< For a pipeline, which runs it in parts on several ranks.
  Describe,  ///< For the program itself.
};
/// What to tell the user of a function that does not serve the purpose.
std::string refusal_for(Purpose purpose, std::string_view cause);

/// Notes what a traced function depends on and does, beyond the ops that it records.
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

  explicit Watcher(Purpose purpose) : purpose_(purpose) {}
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
  bool is_cut() const override { return purpose_ == Purpose::Cut; }
  std::string refusal(std::string_view cause) const override { return refusal_for(purpose_, cause); }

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
  /// What the slots held before their first writes, if those are to be taken back.
  std::vector<ReplacedGrad> replaced_grads;

 private:
  Slot& slot(const TensorPtr& owner);

  Purpose purpose_;
  std::unordered_map<const TensorImpl*, std::size_t> slot_of_;
  /// With what each named at first.
  std::unordered_map<Tensor*, std::weak_ptr<TensorImpl>> assigned_;
};

}  // namespace warmfuse::runtime
