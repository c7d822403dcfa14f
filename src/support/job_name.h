#pragma once

#include <string>

namespace warmfuse {

/// Text that the launcher gives all ranks of an MPI job, and no other job. Empty for a process by itself.
std::string job_name();

}  // namespace warmfuse
