#pragma once

#include <gtest/gtest.h>

#include <cstdint>

#include "simulator/control.h"
#include "testing.h"
#include "warmfuse/warmfuse.h"

// These tests run on whatever libcuda.so.1 is: the simulator, or a real driver. The simulator also counts calls and
// plants faults, so the assertions about those are made only there.
namespace warmfuse::test {

inline const Device gpu = Device::cuda();

/// A fixture whose default device is the GPU.
class OnGpu : public ::testing::Test {
  DeviceScope scope_{gpu};
};

/// The simulator's counts since construction.
class Calls {
 public:
  /// False on a real driver.
  explicit operator bool() const { return control_ != nullptr; }
  std::int64_t of(std::int64_t simulator::Counters::* counter) const {
    return control_->counters().*counter - before_.*counter;
  }
  std::int64_t of_epilogue(int epilogue) const {
    return control_->counters().matmuls_by_epilogue[epilogue] -
           simulator::Counters(before_).matmuls_by_epilogue[epilogue];
  }

 private:
  simulator::Control* control_ = simulator::control();
  simulator::Counters before_ = control_ != nullptr ? control_->counters() : simulator::Counters();
};

/// Normal values, drawn on the CPU so that no test compiles a kernel for them.
inline Tensor sample(const Shape& shape, DType dtype = DType::Float32) {
  const Device device = default_device();
  const DeviceScope on_cpu(Device::cpu());
  return randn(shape).to(dtype).to(device);
}

/// Runs `body` as one program on the GPU and on the CPU, from the same random state, and compares the results.
template <class Body>
void expect_as_on_cpu(const Body& body, const Tensors& inputs, double tolerance = default_tolerance,
                      const std::source_location& where = std::source_location::current()) {
  const RandomState state = get_rng_state();
  const auto on = [&](Device device) {
    set_rng_state(state);
    const DeviceScope scope(device);
    Tensors moved;
    for (const Tensor& input : inputs) moved.push_back(input.detach().to(device).requires_grad_(input.requires_grad()));
    Tensors results = jit(body)(moved);
    for (const Tensor& result : results) EXPECT_EQ(result.device(), device);
    return results;
  };
  const Tensors expected = on(Device::cpu());
  expect_close(on(gpu), expected, tolerance, where);
}

/// `output`, and the gradients of the inputs that need one for the given gradient of it.
inline Tensors with_gradients(const Tensor& output, const Tensor& seed, const Tensors& inputs) {
  Tensors wanted;
  for (const Tensor& input : inputs) {
    if (input.requires_grad()) wanted.push_back(input);
  }
  Tensors results = grad(Tensors{output}, wanted, {.grad_outputs = {seed}});
  results.push_back(output.detach());
  return results;
}

}  // namespace warmfuse::test
