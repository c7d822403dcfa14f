#include "runtime/distributed/stage.h"

#include <algorithm>
#include <deque>
#include <map>

#include "runtime/ranks/ranks.h"
#include "runtime/record/modes.h"
#include "runtime/record/recorder.h"
#include "runtime/run/events.h"
#include "support/error.h"

namespace warmfuse::runtime {
namespace {

using distributed::Job;

/// Counts what one micro-batch's forward through one chunk has left for its backward.
class ChunkLease {
 public:
  ChunkLease(Account* account, std::int64_t bytes) : account_(account), bytes_(bytes) { note_lease(account, 1, bytes); }
  ChunkLease(const ChunkLease&) = delete;
  ChunkLease& operator=(const ChunkLease&) = delete;
  ~ChunkLease() { note_lease(account_, -1, bytes_); }

 private:
  Account* account_;
  std::int64_t bytes_;
};

class Stage {
 public:
  Stage(std::span<const MicroBatch> batches, std::span<const std::vector<Job>> schedules, const ProcessGroup& group,
        const std::shared_ptr<Account>& account)
      : batches_(batches),
        group_(group),
        account_(account),
        own_(group.rank()),
        stages_(group.size()),
        held_(batches.size()),
        coming_(schedules.size()) {
    for (int stage = 0; stage < stages_; ++stage) {
      if (stage == own_) continue;
      for (const Job& job : schedules[stage]) {
        const CutProgram& program = *batches[job.micro_batch].program;
        for (const ir::Id value : program.jobs[index_of(program, job, stage)].outputs) {
          if (last_reader(program, value, own_) >= 0) coming_[stage].emplace_back(job.micro_batch, value);
        }
      }
    }
  }

  void run(const Job& job, Collect collect) {
    const MicroBatch& batch = batches_[job.micro_batch];
    const CutProgram& program = *batch.program;
    const int index = index_of(program, job, own_);
    const passes::Job& cut = program.jobs[index];
    trace::Span span(trace::Category::Call, job.backward ? "backward job" : "forward job");
    if (span) span.args().add("micro_batch", job.micro_batch).add("chunk", job.chunk * stages_ + own_);

    const Tensors outputs = compute(job.micro_batch, index);
    std::unordered_map<ir::Id, Array>& held = held_[job.micro_batch];
    for (const ir::Id value : cut.inputs) {
      if (last_reader(program, value, own_) == index) held.erase(value);
    }
    std::unordered_map<ir::Id, Tensor> made;
    std::int64_t kept_bytes = 0;
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      const ir::Id value = cut.outputs[i];
      const Tensor& tensor = made.emplace(value, outputs[i]).first->second;
      for (int stage = 0; stage < stages_; ++stage) {
        if (stage != own_ && last_reader(program, value, stage) >= 0) send(tensor, stage, group_);
      }
      if (last_reader(program, value, own_) < 0) continue;
      held[value] = runtime::array_of("Pipeline", tensor);
      kept_bytes += held[value].bytes();
    }
    if (job.backward) {
      leases_.erase({job.micro_batch, job.chunk});
    } else if (!program.gradients.empty()) {
      leases_.try_emplace({job.micro_batch, job.chunk}, account_.get(), kept_bytes);
    }
    if (!made.empty()) collect(batch, made);
  }

 private:
  int index_of(const CutProgram& program, const Job& job, int stage) const {
    const int chunk = job.chunk * stages_ + stage;
    return job.backward ? static_cast<int>(program.jobs.size()) - 1 - chunk : chunk;
  }

  /// The last job of `stage` that reads a value, or -1. Every stage has the recording's inputs itself.
  int last_reader(const CutProgram& program, ir::Id value, int stage) const {
    const CutProgram::Value& info = program.values.at(value);
    int last = -1;
    for (const int job : info.readers) last = info.input < 0 && stage_of(program, job, stages_) == stage ? job : last;
    return last;
  }

  /// A stage's values arrive in the order in which it makes them, which may not be the order of their use here.
  const Array& array_of(int micro_batch, ir::Id value) {
    const CutProgram& program = *batches_[micro_batch].program;
    const CutProgram::Value& info = program.values.at(value);
    if (info.input >= 0) return batches_[micro_batch].inputs[info.input];
    const int stage = stage_of(program, info.maker, stages_);
    while (!held_[micro_batch].contains(value)) {
      if (coming_[stage].empty()) internal_error("stage {} makes no value %{}", stage, value);
      const auto [batch, next] = coming_[stage].front();
      coming_[stage].pop_front();
      const CutProgram::Value& type = batches_[batch].program->values.at(next);
      held_[batch][next] =
          runtime::array_of("Pipeline", receive_from(stage, group_, type.dtype, type.shape, batches_[batch].device));
    }
    return held_[micro_batch].at(value);
  }

  Tensors compute(int micro_batch, int index) {
    const MicroBatch& batch = batches_[micro_batch];
    const passes::Job& cut = batch.program->jobs[index];
    if (cut.program.nodes.empty()) return {};
    Segment segment;
    cache::Hasher content;
    content.add(batch.program->id).add(index);
    // Like a backward program, it has been differentiated already.
    segment.compiled = obtain_backward(
        content, batch.device, thread_modes.core_maker, account_.get(),
        [&] {
          return ir::BackwardProgram{
              .program = cut.program, .inputs = {}, .sources = {}, .gradients = {}, .spends = {}};
        },
        [&] { return stated(fmt::format("job {} of a new program", index)); });
    segment.account = account_;
    segment.scalars = batch.scalars;
    for (const ir::Id value : cut.inputs) segment.inputs.push_back(array_of(micro_batch, value));
    Tensors outputs;
    while (outputs.size() < cut.outputs.size()) outputs.push_back(segment.add_output(batch.device));
    runtime::run(segment);
    return outputs;
  }

  std::span<const MicroBatch> batches_;
  ProcessGroup group_;
  std::shared_ptr<Account> account_;
  int own_;
  int stages_;
  /// Per micro-batch: the values that a later job here reads.
  std::vector<std::unordered_map<ir::Id, Array>> held_;
  /// Per stage: the micro-batch and the value of each tensor that it is yet to send here.
  std::vector<std::deque<std::pair<int, ir::Id>>> coming_;
  std::map<std::pair<int, int>, ChunkLease> leases_;
};

}  // namespace

int stage_of(const CutProgram& program, int job, int stages) {
  return std::min(job, static_cast<int>(program.jobs.size()) - 1 - job) % stages;
}

void run_stage(std::span<const MicroBatch> batches, std::span<const std::vector<Job>> schedules,
               const ProcessGroup& group, const std::shared_ptr<Account>& account, Collect collect) {
  Stage stage(batches, schedules, group, account);
  for (const Job& job : schedules[group.rank()]) stage.run(job, collect);
}

Tensor receive_from(int stage, const ProcessGroup& group, DType dtype, const Shape& shape, Device device) {
  return record([&] {
    return tensor_of(collective(ir::Op::Receive, builder().constant(0, dtype, shape), ranks_of(group.id(), stage)),
                     device);
  });
}

}  // namespace warmfuse::runtime
