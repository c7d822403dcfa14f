#pragma once

#include <memory>
#include <unordered_map>
#include <vector>

#include "cache/table.h"
#include "passes/cut_jobs.h"
#include "runtime/run/counters.h"
#include "runtime/tensor/tensor_impl.h"
#include "support/element.h"
#include "warmfuse/distributed/pipeline.h"

namespace warmfuse::runtime {

/// A loss and its gradients, fused and then cut into jobs. Values are named by their ids in the whole program.
struct CutProgram {
  struct Value {
    DType dtype = DType::Float32;
    Shape shape = {};
    int input = -1;                 ///< Its position, if it is one of the recording's inputs.
    int maker = -1;                 ///< The job that outputs it.
    std::vector<int> readers = {};  ///< Jobs, in order.
  };

  cache::Key id;
  std::vector<passes::Job> jobs;
  std::unordered_map<ir::Id, Value> values;
  std::vector<ir::Id> inputs;
  ir::Id loss = ir::no_id;
  /// One for each of a micro-batch's `trained`.
  std::vector<ir::Id> gradients;
};

/// One call of a pipeline's loss, recorded and not run.
struct MicroBatch {
  std::shared_ptr<const CutProgram> program;
  Device device;
  std::vector<Array> inputs;
  std::vector<TensorPtr> input_tensors;
  std::vector<Bits> scalars;
  /// The leaves that get a gradient. A table comes once for each lookup.
  std::vector<TensorPtr> trained;
  /// Of each of those gradients.
  std::vector<GradientForm> forms;
};

/// Records micro-batches, and cuts each program once.
class MicroBatchRecorder {
 public:
  /// Each loss has the weight 1 / `micro_batches`.
  MicroBatchRecorder(std::shared_ptr<Account> account, int chunks, int micro_batches);

  MicroBatch record(const distributed::Pipeline::Loss& loss, const Tensors& arguments);

 private:
  std::shared_ptr<const CutProgram> cut(ir::Program forward, const std::vector<ir::Id>& wanted);

  std::shared_ptr<Account> account_;
  int chunks_;
  int micro_batches_;
  cache::Table<CutProgram> programs_;
};

}  // namespace warmfuse::runtime
