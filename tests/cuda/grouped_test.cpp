// What a grouped matmul asks of the host. The tests of the ops check its values on the GPU.

#include "cuda/gpu.h"

namespace warmfuse::test {
namespace {

using GroupedOnGpu = OnGpu;

TEST_F(GroupedOnGpu, NewRoutingsReplayOneGraphAndNeverWait) {
  const Tensor x = sample({12, 5});
  const Tensor experts = sample({3, 5, 4}).requires_grad_();
  const auto body = [&](const Tensor& chosen) {
    const Tensor ends = sum(chosen <= arange(3).unsqueeze(1), 1);
    return grad(Tensors{sum(square(grouped_mm(index_select(x, 0, argsort(chosen)), experts, ends)))}, {experts})[0];
  };
  Tensors routings;
  for (int i = 0; i < 17; ++i) routings.push_back(randint(0, 3, {12}));
  const auto step = jit(body);
  Tensor found;
  for (int i = 0; i < 12; ++i) found = step(routings[i]);
  const Calls calls;
  for (int i = 12; i < 17; ++i) found = step(routings[i]);
  if (calls) {
    EXPECT_EQ(calls.of(&simulator::Counters::graph_launches), 5);
    EXPECT_EQ(calls.of(&simulator::Counters::synchronizations), 0);
  }
  expect_close(found, by_oracle(body, routings.back()));
}

}  // namespace
}  // namespace warmfuse::test
