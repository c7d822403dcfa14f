#pragma once

#include <optional>
#include <span>
#include <vector>

#include "runtime/capture/signature.h"
#include "runtime/capture/watcher.h"
#include "runtime/record/recorder.h"

// From a function to one program with a signature. It is `trace_function`, as `trace` is the stream of events.
namespace warmfuse::runtime {

/// A function that has been recorded and not run.
struct Traced {
  /// As recorded, so a backward pass is still a marker. Its outputs are the function's, and then what is written.
  ir::Program program;
  Signature signature;
  Device device;
  /// The elements of each input, and the scalar table, as they were in this call.
  std::vector<Array> inputs;
  std::vector<Bits> scalars;
};

/// Calls `function` on stand-ins for `examples`, and takes back what it did to tensors and gradients. It may not read
/// a value, change an argument, or keep a tensor that it made. Random ops use up counts of the generator as usual.
Traced trace_function(const std::shared_ptr<Account>& account, Purpose purpose,
                      FunctionRef<Tensors(const Tensors&)> function, Tensors examples);

/// Makes a function the owner of this thread's recording.
class Call {
 public:
  Call(const std::shared_ptr<Account>& account, std::span<const TensorImpl* const> arguments, Watcher* watcher)
      : r_(recording()) {
    r_.account = account;
    r_.arguments = arguments;
    r_.watcher = watcher;
  }
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call() {
    r_.account = nullptr;
    r_.arguments = {};
    r_.watcher = nullptr;
    r_.stepwise_call = 0;
  }

 private:
  Recording& r_;
};

/// Watches one call of a function: all of `trace_function` but throwing the recording away, as `Capture::Once` runs it.
class Tracer {
 public:
  /// Points each of `arguments` at a new tensor, its stand-in. So an argument can be told from state, and two arguments
  /// apart, even if on this call they are the same.
  Tracer(const std::shared_ptr<Account>& account, Purpose purpose, const std::vector<Tensor*>& arguments);

  // After the function has returned `results`, and before its recording ends.

  /// Throws if it has left a tensor in an outside variable, which no signature can express.
  void refuse_escapes(const std::vector<Tensor*>& results) const;
  Signature signature(std::size_t results) const;
  std::vector<Signature::Write> writes() const;

  /// After the recording has run: what was returned of the stand-ins becomes the same of the arguments.
  void replace_stand_ins(const std::vector<Tensor*>& results) const;

  const Watcher& watcher() const { return watcher_; }
  const Tensors& arguments() const { return arguments_; }
  const Tensors& stand_ins() const { return stand_ins_; }

 private:
  /// -1 if it is no stand-in's.
  int argument_in(const Storage& storage) const;

  Tensors arguments_;
  Tensors stand_ins_;
  std::vector<const TensorImpl*> stand_in_impls_;
  Watcher watcher_;
  std::optional<Call> call_;
};

/// Empty if they are dense, or if none can express it.
Shape nominal_strides_of(const TensorImpl& tensor);
/// Makes a view of a stand-in the same view of the argument that it stood for.
void move_to_argument(TensorImpl& view, const TensorPtr& argument);

}  // namespace warmfuse::runtime
