#include "jit/build.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <vector>

#include "ir/builder.h"
#include "jit/cpu/instructions.h"
#include "passes/pipeline.h"

namespace warmfuse::exec {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::Pair;
using ::testing::UnorderedElementsAre;

/// x·x·x of a 2 by 2 matrix, whose first product needs workspace.
class CubeOfAMatrix : public ::testing::Test {
 protected:
  CubeOfAMatrix() {
    ir::Builder builder;
    const ir::Value input = builder.input(DType::Float32, {2, 2}, {2, 1});
    const ir::Value output = matmul(input, matmul(input, input));
    builder.program.outputs.push_back(output.id);
    KernelBatch kernels;
    built = build({.backend = backend_of(Device::cpu()), .disabled = 0, .kernels = kernels}, builder.program);
    kernels.load();
    workspace = Buffer(built.report.workspace_bytes);
    workspace.zero();
  }

  std::vector<Address> frame() {
    std::vector<Address> addresses(first_input_slot);
    addresses.insert(addresses.end(), {address_of(x.data()), address_of(cube.data())});
    return addresses;
  }
  std::span<const float> square() const { return {reinterpret_cast<const float*>(workspace.data()), 4}; }

  Built built;
  Buffer workspace;
  std::array<float, 4> x{1, 1, 1, 1};
  std::array<float, 4> cube{};
};

TEST_F(CubeOfAMatrix, ExecutesAgainAndAgainOnTheWorkspaceOfItsFrame) {
  std::vector<Address> addresses = frame();
  addresses[workspace_slot] = address_of(workspace.data());
  built.executable->execute(addresses, {});
  EXPECT_THAT(square(), Each(2));
  EXPECT_THAT(cube, Each(4));
  x = {1, 1, 0, 1};
  built.executable->execute(addresses, {});
  EXPECT_THAT(cube, ElementsAre(1, 3, 0, 1));
}

TEST_F(CubeOfAMatrix, RunsOnTheWorkspaceOfItsContext) {
  struct Lender final : Allocator {
    Address workspace(std::int64_t bytes) override {
      asked = bytes;
      return address;
    }
    Address address = 0;
    std::int64_t asked = 0;
  } lender;
  lender.address = address_of(workspace.data());
  std::vector<Address> addresses = frame();
  built.executable->run(addresses, {}, {.allocator = &lender});
  EXPECT_EQ(lender.asked, workspace.size());
  EXPECT_THAT(square(), Each(2));
  EXPECT_THAT(cube, Each(4));
}

TEST(Sorts, EachGivesOnlyThePositionsThatAreRead) {
  ir::Builder builder;
  const auto sort = [&] { return argsort(builder.input(DType::Float32, {4, 100}, {100, 1}), 1, true); };
  const std::array sorts{sort(), sort(), sort(), sort(), sort()};
  builder.program.outputs = {slice(sorts[0], 1, 5, 2).id,     slice(sorts[0], 1, 0, 3).id, slice(sorts[1], 0, 0, 2).id,
                             slice(sorts[2], 1, 0, 3, 10).id, slice(sorts[3], 1, 0, 3).id, sorts[3].id};
  slice(sorts[4], 1, 0, 3);
  builder.program.updates = {{builder.input(DType::Int64, {4, 100}, {100, 1}).id, sorts[4].id}};
  EXPECT_THAT(cpu::find_positions_read(builder.program),
              UnorderedElementsAre(Pair(sorts[0].id, 7), Pair(sorts[1].id, 100), Pair(sorts[2].id, 100),
                                   Pair(sorts[3].id, 100), Pair(sorts[4].id, 100)));
}

TEST(MemoryPlan, OnAGpuAnUpdateIsInPlaceUnlessItsWaveReadsTheOldValue) {
  ir::Builder builder;
  const ir::Value weight = builder.input(DType::Float32, {8}, {1});
  builder.program.outputs = {(weight + 1).id};
  builder.program.updates = {{weight.id, (weight * 2).id}};
  passes::Work work = passes::schedule(builder.program, {.walks_rows = false}, 0);
  ASSERT_EQ(work.tasks.size(), 2);
  EXPECT_EQ(plan_memory(work, {.gated = true}).late_copies.size(), 0);
  work.tasks[1].joins_previous = true;
  EXPECT_EQ(plan_memory(work, {.gated = true}).late_copies.size(), 1);
}

}  // namespace
}  // namespace warmfuse::exec
