#pragma once

#include "binding.h"

namespace warmfuse::python {

/// The given group, or else the whole job, which this process thereby joins.
ProcessGroup group_or_job(const std::optional<ProcessGroup>& group);

/// The private names from which distributed.py makes its classes.
void bind_parallelism(nb::module_& collective);

}  // namespace warmfuse::python
