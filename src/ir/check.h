#pragma once

#include <cstdint>

#include "ir/attributes.h"

namespace warmfuse::ir {

/// Throws the Error of a Check node if `value`, one element of its operand, fails it.
void check_element(const attr::Check& check, std::int64_t value);

}  // namespace warmfuse::ir
