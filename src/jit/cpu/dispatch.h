#pragma once

#include <cstdint>

#include "support/error.h"

namespace warmfuse::exec::cpu {

/// Calls `function` with a zero of the C++ type of a dtype of four bytes or more.
template <class Function>
void with_wide_type(DType dtype, const Function& function) {
  if (dtype == DType::Float32) return function(float{});
  if (dtype == DType::Float64) return function(double{});
  if (dtype == DType::Int32) return function(std::int32_t{});
  if (dtype == DType::Int64) return function(std::int64_t{});
  internal_error("{} is not a wide dtype", dtype);
}

/// The type in which many `T` are added: reals without growing error, integers wrapping.
template <class T>
using Accumulator = std::conditional_t<std::is_floating_point_v<T>, double, std::uint64_t>;

}  // namespace warmfuse::exec::cpu
