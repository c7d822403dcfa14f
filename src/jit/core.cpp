#include "jit/core.h"

#include "jit/cpu/backend.h"
#include "jit/cpu/exchange_instruction.h"
#include "jit/cuda/backend.h"
#include "jit/memory.h"

namespace warmfuse::exec {

Core::Core(ir::Program program, passes::PassMask disabled, Device device)
    : built_(device.is_cuda() ? cuda::build(device, std::move(program), disabled)
                              : cpu::build(std::move(program), disabled)) {
  // An estimate, for the cache's bound: an instruction with a handful of operands.
  constexpr std::int64_t instruction_bytes = 1024;
  built_.report.bytes += (built_.report.instructions + 1) * instruction_bytes;
}

RunNumber Core::run(std::span<Address> frame, std::span<const Bits> scalars) const {
  try {
    return built_.executable->run(frame, scalars);
  } catch (...) {
    cpu::finish_exchanges();  // They use the run's memory.
    throw;
  }
}

void release_unused_memory() {
  Scratch::release_all();
  release_idle_memory();
  cuda::release_idle_memory();
}

}  // namespace warmfuse::exec
