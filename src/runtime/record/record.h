#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string_view>

#include "ir/builder.h"
#include "support/function_ref.h"
#include "warmfuse/placement.h"
#include "warmfuse/tensor.h"

// What ops, modules and optimizers need of the recorder. An op turns tensors into IR values, adds nodes, and turns
// the result back:
//
//   Tensor silu(const Tensor& x) {
//     return record([&] {
//       const ir::Value v = value_of("silu", x);
//       return tensor_of(v * ir::apply(ir::Op::Sigmoid, {v}));
//     });
//   }
namespace warmfuse::runtime {

/// Runs `body` with recording open on this thread. The outermost call then runs what was recorded, as one program
/// whose outputs are the values that still have handles. So it does if `body` throws.
void with_recording(FunctionRef<void()> body);

/// `with_recording` for a body with a result. Reading a tensor's value inside invalidates every ir::Value.
template <class Body>
auto record(const Body& body) {
  std::optional<decltype(body())> result;
  with_recording([&] { result.emplace(body()); });
  return std::move(result).value();
}

// These need an open recording.

ir::Builder& builder();
/// Throws, naming `op`, if the tensor is undefined, if its computation failed, or if it is on another device than an
/// earlier operand. The operands are the tensors that the innermost `with_recording` has taken the value of.
ir::Value value_of(std::string_view op, const Tensor& tensor);
/// A new tensor: on the operands' device, or on the default one if there are none.
Tensor tensor_of(ir::Value value);
Tensor tensor_of(ir::Value value, Device device);
/// A number that the program id leaves out: a user's scalar, or a size such as the count of a mean.
ir::Value runtime_scalar(Scalar value, DType dtype, const Shape& shape);
/// Float32 values in [0, 1) with 24 random bits each; takes the generator's next count. Each salt gives others.
ir::Value random_values(const Shape& shape, std::uint64_t salt = 0);
/// Before an in-place op reads `target`. Refuses memory that takes no writes, and leaves that require a gradient
/// while gradients are on. In a snapshot, its elements catch up with the original's.
void prepare_write(std::string_view op, const Tensor& target);
/// Makes `value`, which has the same dtype and shape, the contents of `target`. It refuses the same.
void assign(std::string_view op, const Tensor& target, ir::Value value);

// These work with or without an open recording.

/// A dense tensor of `value`s, made at once and outside any recording, as state that compiled functions update.
Tensor make_state(const Shape& shape, DType dtype, Scalar value, Device device = default_device());
/// Gives `tensor` a dense storage, whose address in-place updates keep. For parameters, buffers and optimizer state.
void pin(const Tensor& tensor);
/// Overwrites the single element of a tensor from `make_state`. Outside a recording this runs no program.
void set_state(const Tensor& state, Scalar value);

/// A host value, such as a module's training flag, that `Capture::Once` watches: a capture that read it is replayed
/// only while it is alive and has that value, and a body that changes it cannot be captured.
class Tracked {
 public:
  /// `what` names it in messages.
  Tracked(std::string_view what, double value);
  /// A value that is computed each time.
  Tracked(std::string_view what, std::function<double()> probe);
  Tracked(const Tracked&) = delete;
  Tracked& operator=(const Tracked&) = delete;
  Tracked(Tracked&&) noexcept = default;
  Tracked& operator=(Tracked&&) noexcept = default;
  ~Tracked() = default;

  double get() const;
  void set(double value);

  /// Has a capture watch the value without reading it.
  void watch() const;

  struct Cell {
    std::string what;
    double value;
    std::function<double()> probe;

    double current() const { return probe ? probe() : value; }
  };

 private:
  std::shared_ptr<Cell> cell_;
};

/// Stamps the nodes that this thread records until the end of the scope.
class OriginScope {
 public:
  explicit OriginScope(ir::Role role);
  explicit OriginScope(ir::Saving saving);
  /// `module` is a module's whole path.
  explicit OriginScope(ir::Label module);
  OriginScope(const OriginScope&) = delete;
  OriginScope& operator=(const OriginScope&) = delete;
  ~OriginScope();

 private:
  ir::Origin previous_;
};

}  // namespace warmfuse::runtime
