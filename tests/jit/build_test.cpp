#include "jit/build.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <vector>

#include "ir/builder.h"

namespace warmfuse::exec {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;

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

}  // namespace
}  // namespace warmfuse::exec
