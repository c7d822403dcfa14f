#pragma once

#include <span>
#include <string_view>

#include "runtime/run/compiled.h"
#include "runtime/tensor/array.h"

namespace warmfuse::runtime {

/// Runs a program both ways without changing its inputs. It warns of the first op that makes a NaN and, if the
/// results differ, of the first op that does.
void check_against_oracle(const Compiled& compiled, std::string_view name, std::span<const Array> inputs,
                          std::span<const Bits> scalars);

}  // namespace warmfuse::runtime
