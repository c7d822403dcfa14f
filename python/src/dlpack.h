#pragma once

#include "gil.h"
#include "warmfuse/shared_memory.h"

namespace warmfuse::python {

/// A DLPack capsule through which its consumer may write to `memory`.
nb::object capsule_of(const SharedMemory& memory);

/// A tensor in the memory of a capsule, whose owner leaves that alone for as long as a call or its backward reads it.
Tensor borrow_steady(const nb::capsule& capsule);

}  // namespace warmfuse::python
