#include <gtest/gtest.h>

#include <functional>
#include <set>
#include <utility>

#include "ir/program.h"
#include "jit/core.h"
#include "oracle.h"
#include "random/program.h"
#include "runtime/record/modes.h"
#include "warmfuse/warmfuse.h"

namespace warmfuse::test {
namespace {

/// The primitives of the programs that the oracle gets from `run`, derivatives included.
std::set<ir::Op> primitives_of(const std::function<void()>& run) {
  static std::set<ir::Op> seen;
  static exec::Core (*interpret)(const ir::Program&);
  const OracleScope oracle;
  interpret = std::exchange(runtime::thread_modes.core_maker, [](const ir::Program& program) {
    for (const ir::Node& node : program.nodes) seen.insert(node.op);
    return interpret(program);
  });
  run();
  return std::exchange(seen, {});
}

TEST(RandomPrograms, UseEveryPrimitiveOfOneProcess) {
  const std::set<ir::Op> used = primitives_of([] {
    const DeviceScope on_cpu(Device::cpu());
    for (std::uint64_t seed = 0; seed < 300; ++seed) {
      const RandomProgram program = generate_program(seed, 300);
      const Tensors inputs = program.make_inputs();
      program.finish(inputs, program.forward(inputs));
    }
  });
  using enum ir::Op;
  // The oracle gets neither the markers of a backward pass nor regions. The tests of sparse gradients have TableRows.
  const std::set others{Backward, Gradient, Attention, AttentionGradient, Result, TableRows, Replicate};
  for (const ir::OpInfo& row : ir::op_table::rows)
    EXPECT_TRUE(used.contains(row.op) || others.contains(row.op) || ir::is_collective(row.op)) << row.name;
}

}  // namespace
}  // namespace warmfuse::test
