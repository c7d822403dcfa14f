#pragma once

#include "gil.h"
#include "warmfuse/shared_memory.h"

namespace warmfuse::python {

/// A DLPack capsule through which its consumer may write to `memory`.
nb::object capsule_of(const SharedMemory& memory);

}  // namespace warmfuse::python
