#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <ostream>
#include <utility>

#include "runtime/record/record.h"
#include "testing.h"
#include "warmfuse/warmfuse.h"

namespace warmfuse::test {

/// The ways to run a function.
enum class Mode : std::uint8_t { Eager, CaptureAlways, CaptureOnce };

inline void PrintTo(Mode mode, std::ostream* stream) {
  *stream << (mode == Mode::Eager ? "Eager" : mode == Mode::CaptureAlways ? "CaptureAlways" : "CaptureOnce");
}

inline auto all_modes() { return ::testing::Values(Mode::Eager, Mode::CaptureAlways, Mode::CaptureOnce); }

/// `body` as it is, or as one compiled function that all calls share.
template <class Body>
auto in_mode(Mode mode, const Body& body) {
  const auto compiled = jit(body, {.capture = mode == Mode::CaptureOnce ? Capture::Once : Capture::Always});
  return [=](const auto&... args) { return mode == Mode::Eager ? body(args...) : compiled(args...); };
}

/// A fixture whose tests run in each mode.
class EachMode : public ::testing::TestWithParam<Mode> {
 protected:
  template <class Body>
  static auto function(const Body& body) {
    return in_mode(GetParam(), body);
  }
};

inline Tensor leaf(float value) { return tensor({value}).requires_grad_(); }
inline Tensor random_leaf(const Shape& shape) { return randn(shape).requires_grad_(); }

/// The kernels that this process has brought into memory, whatever the disk cache held.
inline std::int64_t kernels_made() { return stats().kernels_compiled + stats().kernels_loaded; }

/// x times a constant that is part of the machine code, so that each factor needs a kernel of its own.
inline Tensor times_constant(const Tensor& x, double factor) {
  return runtime::record([&] { return runtime::tensor_of(runtime::value_of("times_constant", x) * factor); });
}

}  // namespace warmfuse::test
