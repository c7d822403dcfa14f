#pragma once

#include <any>
#include <optional>
#include <string>

#include <vector>

#include "runtime/capture/trace.h"
#include "runtime/record/recorder.h"
#include "warmfuse/detail/tree.h"

namespace warmfuse::runtime {

/// A result without its type, and with its tensors taken out.
struct Skeleton {
  std::any value;
  void (*flatten)(std::any& value, detail::Leaves& leaves) = nullptr;
};

/// A recorded call that can be made again without its body, for as long as its guards hold.
class Replay {
 public:
  /// Describes the segment that is about to run, of a call that has returned `results`. Throws if it cannot be
  /// replayed.
  Replay(const Segment& segment, const Tracer& tracer, const std::vector<Tensor*>& results, Skeleton skeleton);

  /// The tensors of a call with these arguments, which match the signature. Empty if a guard fails, and then
  /// `changed` says what it is about.
  std::optional<std::vector<TensorPtr>> resolve(const std::vector<Tensor*>& arguments, std::string& changed) const;
  /// Makes the call. Empty if its core has been evicted.
  std::optional<std::any> run(std::vector<TensorPtr> tensors, const std::shared_ptr<Account>& account) const;

  /// How a replay of this would differ from the call that `fresh` describes; empty if it would not.
  std::string difference_from(const Replay& fresh) const;
  /// Whether a tensor or a module that it refers to is gone.
  bool is_dead() const;
  std::int64_t bytes() const;

 private:
  class Planner;

  enum class History : std::uint8_t { None, Leaf, Computed };
  /// Where each call finds one of its tensors.
  struct Ref {
    enum class Kind : std::uint8_t { Argument, Captured, Gradient, Fresh };
    Kind kind = Kind::Fresh;
    /// The argument's number, the ref whose gradient it is, or the first ref in a fresh tensor's storage.
    int index = 0;
    int first_in_storage = 0;
    /// For a gradient too: the body may have a handle to the one that it found.
    std::weak_ptr<TensorImpl> captured = {};
    std::uint32_t epoch = 0;
    /// The history that it must have, if the body differentiates.
    std::optional<std::weak_ptr<GradNode>> node = {};
    View view = {};
    Shape strides = {};
    std::int64_t numel = 0;  ///< Of all that a ref can name, only a sparse gradient varies in it.
    History history = History::None;
    bool pinned = false;
    bool writable = true;

    /// For a fresh tensor: its storage without elements, unless an earlier ref has that; and the ref of its base.
    std::shared_ptr<const Storage> blank = {};
    int base = -1;
    bool retains_grad = false;

    /// In the order of the pending storages: where its own comes, and for an argument, how many its last read saw.
    std::optional<std::size_t> written = {};
    std::size_t last_read = 0;
    /// What the call does to its history.
    bool replaces_history = false;
    bool loses_history = false;
    bool ends_outdated = false;
    /// What the body's last `requires_grad_` left it with.
    std::optional<bool> collects_after = {};
  };
  /// A `grad()` slot: what it must hold before, and what it holds after. Refs are -1 for no tensor.
  struct SlotUse {
    int owner;
    std::optional<bool> filled_before;
    std::optional<int> after;
    bool after_check;
  };
  struct Input {
    int ref;  ///< -1 for data that the body supplied.
    bool of_view;
    Array data;
  };
  struct Output {
    int storage;
    View view;
    int tensor;
  };

  static History history_of(const TensorImpl& tensor);
  static bool holds(const Ref& ref, const TensorImpl& tensor);
  /// Whether the body reads a storage after writing its memory through another, which the program would not show.
  static bool hides_write(const Storage& written, std::size_t position, std::size_t last_read, const Storage& read);
  /// Whether the same refs share a storage as did then. Only a gradient can have become another tensor.
  bool share_alike(const std::vector<TensorPtr>& tensors) const;
  TensorPtr make_fresh(const Ref& ref, const std::vector<TensorPtr>& tensors) const;
  void fill_segment(Segment& segment, const std::vector<TensorPtr>& tensors) const;

  std::optional<cache::Key> program_;
  exec::ModuleRenames renames_;
  std::vector<std::pair<std::weak_ptr<Tracked::Cell>, double>> cells_;
  std::vector<Ref> refs_;
  bool reads_gradients_ = false;
  std::vector<SlotUse> slots_;
  std::vector<Input> inputs_;
  std::vector<Output> outputs_;
  std::vector<Bits> scalars_;
  std::vector<int> random_slots_;
  std::vector<KeySource> key_sources_;
  std::vector<int> splits_;
  // Indices into refs_.
  std::vector<std::pair<int, GradientForm>> sources_;
  std::vector<int> updated_;
  std::vector<int> spent_;
  std::vector<int> results_;
  Skeleton skeleton_;
};

}  // namespace warmfuse::runtime
