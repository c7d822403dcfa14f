#pragma once

#include <span>

#include "runtime/distributed/micro_batch.h"
#include "support/function_ref.h"

namespace warmfuse::runtime {

/// The stage that runs one of a cut program's jobs.
int stage_of(const CutProgram& program, int job, int stages);

/// Is given the values that a job has made and that are outputs of the whole program.
using Collect = FunctionRef<void(const MicroBatch& batch, const std::unordered_map<ir::Id, Tensor>& outputs)>;

/// Runs this rank's jobs, and exchanges the values that cross to other stages. `schedules` has every stage's jobs.
void run_stage(std::span<const MicroBatch> batches, std::span<const std::vector<distributed::Job>> schedules,
               const ProcessGroup& group, const std::shared_ptr<Account>& account, Collect collect);

/// A tensor from another stage.
Tensor receive_from(int stage, const ProcessGroup& group, DType dtype, const Shape& shape, Device device);

}  // namespace warmfuse::runtime
