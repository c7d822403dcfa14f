#pragma once

#include <cstdint>
#include <functional>

#include "warmfuse/tensor.h"

namespace warmfuse::fuzz {

/// Records `call` and the backward pass of its results, and verifies the program. A file may rightly ask for any amount
/// of work, so that is run only if no value has more than `most_elements`; and so is what comes before `call` reads a
/// value, which otherwise ends it. With -1 nothing is compiled, which is some hundred times as fast.
void rehearse(const std::function<Tensors()>& call, std::int64_t most_elements = -1);

}  // namespace warmfuse::fuzz
