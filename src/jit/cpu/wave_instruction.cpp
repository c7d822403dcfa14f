#include "jit/cpu/wave_instruction.h"

#include <algorithm>

#include "jit/cpu/thread_pool.h"
#include "support/arithmetic.h"

namespace warmfuse::exec::cpu {
namespace {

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

}  // namespace

std::unique_ptr<Instruction> wave_instruction(std::vector<std::unique_ptr<Instruction>> members) {
  return std::make_unique<WaveInstruction>(std::move(members));
}

}  // namespace warmfuse::exec::cpu
