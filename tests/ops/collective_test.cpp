#include "testing.h"
#include "warmfuse/warmfuse.h"

namespace warmfuse::test {
namespace {

TEST(Collectives, AreIdentitiesOnOneRankAndLaunchNothing) {
  const Tensor x = tensor({1.0F, 2.0F}).requires_grad_();
  const auto f = jit([&] {
    const Tensor y = all_reduce(replicate(x, {.id = 1}) * x, {.id = 1});
    return y + grad(y.sum(), x, {.create_graph = true});
  });
  const Tensor y = f();
  expect_values(y, {3, 8});
  expect_values(grad(y.sum(), x), {4, 6});

  const auto exchange = jit([](const Tensor& t) { return all_reduce(replicate(t)); });
  expect_values(exchange(x), {1, 2});
  EXPECT_EQ(exchange.stats().launches, 0);
  expect_error([&] { all_reduce(x > 0); }, "all_reduce: is not defined on bool");
  expect_error([&] { replicate(x, {.id = -1}); }, "replicate: the communicator's id -1 is negative");
}

}  // namespace
}  // namespace warmfuse::test
