#pragma once

// Training in several processes.

#include "warmfuse/distributed/data_parallel.h"
#include "warmfuse/distributed/pipeline.h"
#include "warmfuse/distributed/sharding.h"
#include "warmfuse/distributed/tensor_parallel.h"
#include "warmfuse/ops/collective.h"

#pragma GCC visibility push(default)

namespace warmfuse::distributed {

/// This process's number among the job's ranks on its host, by which it can choose a GPU.
int local_rank();

}  // namespace warmfuse::distributed

#pragma GCC visibility pop
