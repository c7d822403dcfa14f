// Ranks draw one mask for a value that they share, and each its own for one that they do not.

#include "ranks.h"

namespace warmfuse::test {
namespace {

constexpr std::int64_t mask_width = 2048;

using Masked = std::function<Tensor(const Tensor&)>;

/// The greatest and the least share of places in which another rank's zeros agree with rank 0's.
std::vector<double> agreement(const Tensor& dropped) {
  const Tensor kept = all_gather((dropped != 0).to(DType::Float32).reshape({1, dropped.numel()}));
  const Tensor shares = (kept.slice(0, 1) == kept.slice(0, 0, 1)).to(DType::Float32).mean({1});
  return {amax(shares).item<double>(), amin(shares).item<double>()};
}

/// Eagerly, compiled and replayed, which must all draw the same.
void expect_agreement(const Masked& function, const Tensor& x, double share) {
  const auto once = jit(function, {.capture = Capture::Once});
  manual_seed(1);
  const Tensor eager = function(x);
  EXPECT_TRUE(all_close(agreement(eager), {share, share}, share == 1 ? 0 : 0.1));
  for (const Masked& way : {Masked(jit(function)), Masked(once), Masked(once)}) {
    manual_seed(1);
    expect_close(way(x), eager);
  }
}

Tensor halved(const Tensor& x) { return dropout(x, 0.5); }

/// Each query attends to one key, which the dropout of its weight keeps or not.
Tensor attended(const Tensor& x) {
  const Tensor column = x.reshape({x.numel(), 1, 1});
  return scaled_dot_product_attention(column, column, column, {.dropout_p = 0.5});
}

TEST(RankDropout, PeersThatAreReplicasHaveTheirOwnMasksOnAnyDevice) {
  const Tensor x = ones({mask_width});
  const auto early = jit(halved, {.capture = Capture::Once});
  early(x);
  {
    const nn::Linear model(1, 1);
    const dist::DataParallel parallel(model);
    expect_agreement(halved, x, 0.5);
    EXPECT_LT(agreement(early(x))[0], 0.55);
  }
  expect_agreement(halved, x, 1);
}

TEST(RankDropout, PeersThatChoseOneSeedStillDrawOneBatch) {
  const nn::Linear model(1, 1);
  const dist::DataParallel parallel(model);
  expect_agreement([](const Tensor& x) { return randint(2, x.shape()); }, ones({mask_width}), 1);
  expect_agreement(attended, ones({mask_width}), 0.5);
}

TEST(RankDropout, PeersHaveTheirOwnMasksJustBetweenTensorParallelLayers) {
  const dist::ColumnParallelLinear up(32, 32 * rank_count());
  const dist::RowParallelLinear down(32 * rank_count(), 32);
  const Tensor x = randn({mask_width / 32, 32});
  const auto compiled_up = jit([&](const Tensor& t) { return up(t); }, {.capture = Capture::Once});
  const std::vector<std::pair<Masked, double>> cases = {
      {[&](const Tensor& t) { return halved(tanh(up(t))); }, 0.5},
      {[&](const Tensor& t) { return halved(up(t).transpose(0, 1).detach()); }, 0.5},
      {[&](const Tensor& t) { return halved(compiled_up(t)); }, 0.5},
      {[&](const Tensor& t) { return attended(up(t)); }, 0.5},
      {[&](const Tensor& t) { return halved(t * up.weight.sum()); }, 0.5},
      {[&](const Tensor& t) { return halved(reduce_scatter(cat(Tensors(rank_count(), t)))); }, 0.5},
      {[&](const Tensor& t) { return halved(down(up(t))); }, 1},
      {[&](const Tensor& t) { return halved(all_gather(up(t), 1)); }, 1},
      {[&](const Tensor& t) {
         const Tensor hidden = up(t);
         return halved(t) * down(hidden);
       },
       1}};
  for (std::size_t i = 0; i < cases.size(); ++i) {
    SCOPED_TRACE(i);
    expect_agreement(cases[i].first, x, cases[i].second);
  }

  // One capture does not serve both kinds of argument.
  const auto once = jit(halved, {.capture = Capture::Once});
  EXPECT_EQ(agreement(once(x))[1], 1);
  EXPECT_LT(agreement(once(up(x).detach()))[0], 0.55);
}

}  // namespace
}  // namespace warmfuse::test
