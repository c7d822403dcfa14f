#include "jit/cpu/wave_instruction.h"

#include <algorithm>

#include "jit/cpu/thread_pool.h"
#include "jit/waves.h"
#include "support/arithmetic.h"

namespace warmfuse::exec::cpu {
namespace {

// A larger loop is worth sharing among threads by itself.
constexpr std::int64_t most_elements_in_a_wave = 8192;
constexpr std::int64_t members_per_task = 8;

class WaveInstruction final : public Instruction {
 public:
  explicit WaveInstruction(std::vector<std::unique_ptr<Instruction>> members) : members_(std::move(members)) {}

  void run(Frame frame) const override {
    const std::int64_t count = std::ssize(members_);
    parallel_for(divide_up(count, members_per_task), [&](std::int64_t task) {
      for (std::int64_t i = task * members_per_task; i < std::min(count, (task + 1) * members_per_task); ++i)
        members_[i]->run(frame);
    });
  }

 private:
  std::vector<std::unique_ptr<Instruction>> members_;
};

bool updates_from_flat_buffer(const ir::Program& program, const Task& task) {
  if (!task.loop || program[task.group->nodes.front()].origin.role != ir::Role::Optimizer) return false;
  return std::ranges::any_of(task.loop->bindings, [&](const codegen::Binding& binding) {
    const ir::Id base = binding.layout.base;
    return base != ir::no_id && binding.layout.offset > 0 && program[base].shape.size() == 1;
  });
}

}  // namespace

void fuse_flat_updates(const ir::Program& program, const codegen::Schedule& schedule,
                       std::span<const codegen::Chain> chains, std::vector<Task>& tasks) {
  const std::span<Task> rest = std::span(tasks).subspan(chains.empty() ? 0 : chains.back().first + chains.back().count);
  if (std::ranges::none_of(rest, [&](const Task& task) { return updates_from_flat_buffer(program, task); })) return;
  form_update_waves(program, schedule, rest);
  const auto is_small = [](const Task& task) { return task.group->numel <= most_elements_in_a_wave; };
  for (auto first = rest.begin(); first != rest.end();) {
    const auto last = first + std::ssize(first_wave({first, rest.end()}));
    const auto large = std::stable_partition(first, last, is_small);
    for (auto task = first; task != last; ++task) task->joins_previous = task != first && task < large;
    first = last;
  }
}

std::unique_ptr<Instruction> wave_instruction(std::vector<std::unique_ptr<Instruction>> members) {
  return std::make_unique<WaveInstruction>(std::move(members));
}

}  // namespace warmfuse::exec::cpu
