#include <algorithm>

#include "support/error.h"
#include "warmfuse/distributed/pipeline.h"

namespace warmfuse::distributed {

std::vector<Job> schedule_jobs(Schedule schedule, int stages, int stage, int micro_batches, int chunks_per_stage) {
  constexpr std::string_view op = "Pipeline";
  constexpr std::int64_t most_chunks = 1 << 12;
  constexpr std::int64_t most_jobs = 1 << 24;
  if (stage < 0 || stage >= stages) fail("{}: there is no stage {} among {}", op, stage, stages);
  if (chunks_per_stage < 1 || std::int64_t{chunks_per_stage} * stages > most_chunks)
    fail("{}: chunks_per_stage {} is not in [1, {}]", op, chunks_per_stage, most_chunks / stages);
  if (micro_batches < 1 || micro_batches > most_jobs / chunks_per_stage)
    fail("{}: micro_batches {} is not in [1, {}]", op, micro_batches, most_jobs / chunks_per_stage);
  if (schedule == Schedule::OneFOneB && chunks_per_stage > 1)
    fail("{}: 1F1B has one chunk per stage, not {}; use the interleaved schedule", op, chunks_per_stage);
  if (schedule == Schedule::Interleaved && micro_batches % stages != 0)
    fail("{}: the interleaved schedule needs a multiple of {} micro-batches, got {}", op, stages, micro_batches);

  // Micro-batches go through the chunks a round at a time.
  const int round = schedule == Schedule::Interleaved ? stages : micro_batches;
  const auto job = [&](bool backward, int k) {
    const int chunk = k / round % chunks_per_stage;
    return Job{.backward = backward,
               .micro_batch = k / (round * chunks_per_stage) * round + k % round,
               .chunk = backward ? chunks_per_stage - 1 - chunk : chunk};
  };
  const int count = micro_batches * chunks_per_stage;
  const int later_stages = stages - stage - 1;
  const int warm_up = schedule == Schedule::FThenB     ? count
                      : schedule == Schedule::OneFOneB ? later_stages
                                                       : 2 * later_stages + (chunks_per_stage - 1) * stages;
  std::vector<Job> jobs;
  for (int k = -std::min(warm_up, count), forward = 0; k < count; ++k) {
    if (forward < count) jobs.push_back(job(false, forward++));
    if (k >= 0) jobs.push_back(job(true, k));
  }
  return jobs;
}

}  // namespace warmfuse::distributed
