#pragma once

#include <cuda.h>
#include <fmt/core.h>

#include <stdexcept>
#include <string>

namespace warmfuse::simulator {

/// A broken rule, and the code under which the driver reports it. Where a real device would report nothing, as for
/// a race, the code is CUDA_ERROR_LAUNCH_FAILED.
struct Fault : std::runtime_error {
  Fault(CUresult result, const std::string& message) : std::runtime_error(message), code(result) {}
  CUresult code;
};

template <class... Args>
[[noreturn, gnu::cold, gnu::noinline]] void fail(CUresult code, fmt::format_string<Args...> format, Args... args) {
  throw Fault(code, fmt::vformat(format, fmt::make_format_args(args...)));
}

}  // namespace warmfuse::simulator
