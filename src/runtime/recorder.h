#pragma once

#include <optional>
#include <span>
#include <vector>

#include "runtime/distributed/splits.h"
#include "runtime/generator.h"
#include "runtime/record.h"
#include "runtime/segment.h"
#include "support/pointer_map.h"

namespace warmfuse::runtime {

class Watcher;

/// A gradient that was replaced after an op that can fail. Eagerly, a failure would have left it in its slot.
struct ReplacedGrad {
  std::weak_ptr<TensorImpl> owner;
  Array grad;
};
void restore(std::span<const ReplacedGrad> grads);

/// So many take most of a gigabyte, and minutes to compile. Their derivatives still fit an ir::Id with ease.
inline constexpr ir::Id max_recorded_nodes = 1 << 22;

/// What a thread has recorded and not yet run.
struct Recording {
  struct Source {
    ir::Id value;
    Edge edge;
    std::weak_ptr<TensorImpl> tensor;
  };
  struct Pending {
    std::weak_ptr<TensorImpl> tensor;
    Edge previous_edge;  ///< To put back if the run fails.
  };
  struct Input {
    ir::Id node;
    Binding binding;
  };
  struct Marks {
    bool named = false;  ///< A tensor already stands for this node.
    bool spent = false;  ///< A backward pass that did not retain the graph has been through it.
  };
  /// The device of an op's operands so far. A 0-d tensor on the CPU goes with any other, as in PyTorch.
  struct Operands {
    std::optional<Device> device;
    bool firm = false;
  };

  ir::Builder builder;
  /// Where the program is to run: on a GPU if any of its tensors is there.
  Device device;
  Operands operands;
  std::vector<Bits> scalars;
  std::vector<int> random_slots;
  std::vector<std::uint64_t> random_salts;
  Splits splits;
  std::vector<Array> inputs;
  /// The tensor behind each input; null for data that the body itself supplied.
  std::vector<TensorPtr> input_tensors;
  PointerMap<Input> input_of;
  std::vector<Source> sources;
  std::vector<Pending> pending;
  std::vector<ReplacedGrad> replaced_grads;

  int depth = 0;
  /// Set by the outermost compiled function.
  std::shared_ptr<Account> account;
  std::span<const TensorImpl* const> arguments;
  Watcher* watcher = nullptr;

  /// Throws if there are more than `max_recorded_nodes`.
  void check_length() const;

  /// Whether an op that can fail, such as the check of an index, has been recorded.
  bool may_fail();
  ir::Id first_possible_check = 0;

  Marks& marks(ir::Id id);
  bool has_spent_nodes = false;
  std::vector<Marks> all_marks;

  /// Empty, but with the memory of an earlier segment's lists.
  Segment spare;
};

/// This thread's.
Recording& recording();

/// A segment whose lists reuse the memory of this thread's last one.
struct ReusedSegment : Segment {
  ReusedSegment();
  ReusedSegment(const ReusedSegment&) = delete;
  ReusedSegment& operator=(const ReusedSegment&) = delete;
  ~ReusedSegment();
};

/// Runs what is pending, and starts a new segment. `before_run` sees the segment first; if it throws, the
/// segment still runs.
void flush(FunctionRef<void(const Segment&)> before_run);
/// As `flush`, in the middle of a body. Under `Capture::Once` that is an error, for the given cause.
void end_segment(std::string_view cause);
/// Under `Capture::Once`, throws that the body cannot be replayed, for the given cause.
void forbid_replay(std::string_view cause);

/// A tensor's elements, after ending the segment if it is pending.
const Array& array_of(std::string_view op, const Tensor& tensor);
/// A tensor made of data from the host.
Tensor tensor_of(Array array);
/// Another tensor with the same value, and with the same history if gradients are on.
Tensor new_handle(const Tensor& tensor);
/// Whether a tensor's value in a recording was computed there from values that need a gradient.
bool has_pending_history(const TensorImpl& tensor);

}  // namespace warmfuse::runtime
