#pragma once

#include <optional>
#include <span>
#include <vector>

#include "runtime/record/generator.h"
#include "runtime/record/listeners.h"
#include "runtime/record/operands.h"
#include "runtime/record/record.h"
#include "runtime/record/splits.h"
#include "runtime/run/miss_reason.h"
#include "runtime/run/segment.h"
#include "support/pointer_map.h"

namespace warmfuse::runtime {

/// A gradient that was replaced after an op that can fail. Eagerly, a failure would have left it in its slot.
struct ReplacedGrad {
  std::weak_ptr<TensorImpl> owner;
  TensorPtr grad;
};
/// Adds what the slot of `owner` holds, if that is from before the segment.
void note_replaced(const TensorPtr& owner, std::vector<ReplacedGrad>& grads);
void restore(std::span<const ReplacedGrad> grads);

/// So many take most of a gigabyte, and minutes to compile. Their derivatives still fit an ir::Id with ease.
inline constexpr ir::Id max_recorded_nodes = 1 << 22;

/// Larger than all before it. The numbers up to the next multiple of `segment_numbers_at_once` are the caller's too.
std::uint64_t new_segment_number();
inline constexpr std::uint64_t segment_numbers_at_once = 1 << 12;

/// What a thread has recorded and not yet run.
struct Recording {
  struct Source {
    ir::Id value;
    Edge edge;
    std::weak_ptr<TensorImpl> tensor;
  };
  struct History {
    std::weak_ptr<TensorImpl> tensor;
    Edge previous_edge;  ///< To put back if the run fails.
  };
  /// Likewise, where a tensor was before `set_data`.
  struct Move {
    std::weak_ptr<TensorImpl> tensor;
    StoragePtr storage;
    View view;
  };
  /// Of a storage or a view from before the segment. `user` is the position in `used` of the first tensor that has it.
  struct Input {
    ir::Id node = ir::no_id;
    int user = -1;
  };
  /// Where an input is from: a user's storage, or its view of that. Data that the body itself supplied has no user.
  struct Reading {
    int user = -1;
    bool of_view = false;
  };
  struct Copy {
    std::size_t input = 0;
    ir::Id node = ir::no_id;
  };
  /// A write to a part of a storage, which is copied into place after the run.
  struct Patch {
    View view;
    ir::Id value;
  };
  struct Patches {
    std::vector<Patch> all;
    std::int64_t elements = 0;
    /// How many of them the storage's `value` has, because something has read that.
    std::size_t applied = 0;
  };
  /// Plain bits, as a list of them is zeroed for each segment.
  struct Marks {
    std::uint32_t named : 1;    ///< A tensor already stands for this node.
    std::uint32_t spent : 1;    ///< A backward pass that did not retain the graph has been through it.
    std::uint32_t source : 30;  ///< Its position in `sources`, counted from 1.
  };

  ir::Builder builder;
  /// Where the program is to run: on a GPU if any of its tensors is there.
  Device device;
  Operands operands;
  std::vector<Bits> scalars;
  std::vector<int> random_slots;
  std::vector<KeySource> key_sources;
  Splits splits;
  std::vector<Array> inputs;
  std::vector<Reading> readings;
  std::vector<Source> sources;
  void add_source(Source source);

  /// Tells this segment from all others, on any thread.
  std::uint64_t segment = new_segment_number();
  /// The tensors from before it that it has read, written or viewed.
  std::vector<TensorPtr> used;
  PointerMap<Binding> bindings;
  PointerMap<Input> input_of;

  /// The pending storages, and the tensors whose history is pending.
  std::vector<std::weak_ptr<Storage>> written;
  std::vector<History> histories;
  /// Whether one of those may retain its gradient.
  bool has_retainers = false;
  PointerMap<Patches> patches_of;
  std::vector<Move> moved;
  std::vector<ReplacedGrad> replaced_grads;

  /// The latest copies of memory that another library may change, and the bytes of it that were read.
  PointerMap<Copy> copy_of;
  std::int64_t copied_bytes = 0;
  /// The segment uses such memory where it lies, and so must run before users' code goes on.
  bool must_run = false;

  /// Not 0 while a compiled function runs **op by op**, which it does until it first changes a tensor from before the
  /// call. The rest is recorded as ever, so that a failure can still leave those as they were.
  std::uint64_t stepwise_call = 0;
  /// A hash of the programs that such a call has run.
  std::uint64_t trail = 0;
  /// Before a storage or the gradient of its tensor changes.
  void note_change(const Storage& storage) {
    if (storage.stepwise_call != stepwise_call) stepwise_call = 0;
  }

  int depth = 0;
  /// The depth at which users' code runs between ops, if any does.
  int users_depth = 0;
  /// Set by the outermost compiled function.
  std::shared_ptr<Account> account;
  std::span<const TensorImpl* const> arguments;
  Parting parting;
  CaptureListener* watcher = nullptr;
  /// The innermost one whose function is being recorded.
  TransformListener* transform = nullptr;

  /// A `Capture::Once` body has promised to do nothing between its ops.
  bool runs_users_code() const { return users_depth > 0 && watcher == nullptr; }

  /// Between two ops: whether each is run as soon as it is recorded.
  bool runs_each_op() const {
    return depth == 0 || (depth == 1 && stepwise_call != 0 && moved.empty() && transform == nullptr);
  }

  /// Throws if there are more than `max_recorded_nodes`.
  void check_length() const;

  /// Whether an op that can fail, such as the check of an index, has been recorded.
  bool may_fail();
  ir::Id first_possible_check = 0;

  Marks& marks(ir::Id id) {
    if (id >= std::ssize(all_marks)) all_marks.resize(2 * builder.program.nodes.size() + 64);
    return all_marks[id];
  }
  bool has_spent_nodes = false;
  std::vector<Marks> all_marks;

  std::unique_ptr<Segment> spare_segment;
};

/// Null until the thread first asks for its recording.
inline constinit thread_local Recording* thread_recording = nullptr;
Recording& first_recording();
/// This thread's.
inline Recording& recording() { return thread_recording != nullptr ? *thread_recording : first_recording(); }

/// Runs users' code in the open recording.
void run_users_code(FunctionRef<void()> body);
/// Leaves nothing pending, and the recording empty but with its memory. Unless it `succeeded`, tensors are as before.
void reset(Recording& r, bool succeeded);

/// Gives the thread an empty recording, whose builder has gradients off, until the end of the scope.
class RecordingAside {
 public:
  RecordingAside();
  RecordingAside(const RecordingAside&) = delete;
  RecordingAside& operator=(const RecordingAside&) = delete;
  ~RecordingAside();

  const Recording& paused() const { return paused_; }

 private:
  Recording paused_;
};

/// The same, but only under a capture: what is done in the scope runs at once, and no replay repeats it.
[[nodiscard]] inline std::optional<RecordingAside> outside_capture() {
  if (recording().watcher == nullptr) return std::nullopt;
  return std::optional<RecordingAside>(std::in_place);
}

/// An empty segment with the memory of an earlier one: allocating its lists would take as long as a small kernel.
class SpareSegment {
 public:
  explicit SpareSegment(Recording& r = recording());
  SpareSegment(const SpareSegment&) = delete;
  SpareSegment& operator=(const SpareSegment&) = delete;
  ~SpareSegment();

  Segment& operator*() const { return *segment_; }

 private:
  Recording& r_;
  std::unique_ptr<Segment> segment_;
};

/// Runs the core, and gives the tracked outputs one backward node. If it throws, no tensor's value has changed.
void run(Segment& segment);

/// Runs what is pending, and starts a new segment. `before_run` sees the segment first; if it throws, the
/// segment still runs.
void flush(FunctionRef<void(const Segment&)> before_run);
/// As `flush`, in the middle of a body. Under `Capture::Once` or a transform that is an error, for the given cause.
void end_segment(std::string_view cause);
/// In a traced function, such as a `Capture::Once` body, throws that it cannot be traced, for the given cause.
void forbid_replay(std::string_view cause);
/// Within a transform, throws that its function cannot be transformed, for the given cause.
void forbid_transform(std::string_view cause);

/// A tensor's elements, after ending the segment if it is pending.
Array array_of(std::string_view op, const Tensor& tensor);
/// A tensor made of data from the host.
Tensor tensor_of(Array array);
/// A tensor with the same value in a storage of its own, and with the same history if gradients are on.
Tensor new_handle(const Tensor& tensor);
/// Has a view follow its base, before its `edge` or its `carrier` is looked at.
void update_history(const Tensor& tensor);
/// Whether its memory takes writes.
bool is_writable(const TensorImpl& tensor);

}  // namespace warmfuse::runtime
