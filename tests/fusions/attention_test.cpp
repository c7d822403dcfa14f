#include <cmath>
#include <functional>

#include "jit/cpu/zero_rows.h"
#include "modes.h"

// The oracle runs attention as its composition, so it is the unfused reference.
namespace warmfuse::test {
namespace {

using Attend = std::function<Tensor(const Tensor& q, const Tensor& k, const Tensor& v)>;

Tensors operands(const Shape& query, std::int64_t keys, std::int64_t value_width, DType dtype = DType::Float32) {
  const Shape key = query.with(query.size() - 2, keys);
  return {randn(query, dtype).requires_grad_(), randn(key, dtype).requires_grad_(),
          randn(key.with(key.size() - 1, value_width), dtype).requires_grad_()};
}

/// Checks the result and the three gradients, with the backward inside the compiled function and outside it.
/// Returns the matmul instructions of the former: none if the attention fused.
std::int64_t matmuls_of_checked(const Attend& attend, const Tensors& qkv, const JitOptions& options = {}) {
  const auto with_gradients = [&](const Tensor& result) {
    Tensors all = grad({(result * sin(arange(result.numel())).reshape(result.shape())).sum()}, qkv);
    all.push_back(result);
    return all;
  };
  const auto whole = jit([&] { return with_gradients(attend(qkv[0], qkv[1], qkv[2])); }, options);
  expect_matches_oracle(whole);
  const auto forward = jit(attend, options);
  expect_matches_oracle([&] { return with_gradients(forward(qkv[0], qkv[1], qkv[2])); });
  return whole.stats().matmul_launches;
}

Attend with_options(const AttentionOptions& options) {
  return
      [=](const Tensor& q, const Tensor& k, const Tensor& v) { return scaled_dot_product_attention(q, k, v, options); };
}

TEST(Attention, FusesAtEverySizeAroundItsTiles) {
  for (const bool causal : {false, true}) {
    for (const Shape& size : {Shape{2, 2}, Shape{5, 9}, Shape{49, 17}, Shape{97, 257}, Shape{530, 520}}) {
      SCOPED_TRACE(to_string(size));
      EXPECT_EQ(matmuls_of_checked(with_options({.is_causal = causal}), operands({1, 2, size[0], 5}, size[1], 19)), 0);
    }
  }
}

TEST(Attention, TakesASingleQuery) {
  EXPECT_EQ(matmuls_of_checked(with_options({}), operands({1, 2, 1, 5}, 9, 19)), 0);
}

TEST(Attention, TheOnlyKeyInSightGivesTheScoresNoGradientAtAll) {
  for (const std::int64_t keys : {1, 3}) {
    const Tensors qkv = operands({1, 2, 1, 5}, keys, 19);
    const Tensor result = with_options({.is_causal = keys > 1})(qkv[0], qkv[1], qkv[2]);
    const Tensor seed = randn(result.shape()) * 1000;
    const Tensors grads = grad({(result * seed).sum()}, qkv);
    expect_close(result, qkv[2].slice(2, 0, 1), 0);
    expect_close(grads[0], zeros_like(qkv[0]), 0);
    expect_close(grads[1], zeros_like(qkv[1]), 0);
    expect_close(grads[2].slice(2, 0, 1), seed, 0);
  }
}

TEST(Attention, WhoseResultIsTheScoresOfAnotherIsFusedAlone) {
  const Tensor table = randn({5, 9});
  const Attend twice = [&](const Tensor& q, const Tensor& k, const Tensor& v) {
    return matmul(softmax(scaled_dot_product_attention(q, k, v), -1), table);
  };
  // The second product, and the gradient of its weights.
  EXPECT_EQ(matmuls_of_checked(twice, operands({4, 5}, 4, 5)), 2);
}

TEST(Attention, TakesAnyRankAndBothPrecisions) {
  for (const Shape& query : {Shape{7, 4}, Shape{3, 7, 1}, Shape{2, 2, 3, 7, 4}}) {
    EXPECT_EQ(matmuls_of_checked(with_options({.is_causal = true}), operands(query, 7, 3, DType::Float64)), 0);
  }
}

TEST(Attention, TakesMasksDropoutAndGroupedQueries) {
  const Tensors qkv = operands({2, 4, 50, 8}, 300, 8);
  // The first keys of every row are masked, beyond the first tile, and all keys of row 3.
  const Tensor allowed = (arange(300) > 260) & (arange(50).unsqueeze(1) != 3) & (rand({2, 1, 50, 300}) < 0.8);
  EXPECT_EQ(matmuls_of_checked(with_options({.attn_mask = allowed}), qkv), 0);
  EXPECT_EQ(matmuls_of_checked(with_options({.attn_mask = where(allowed, randn({300}), -inf), .scale = 0.1}), qkv), 0);
  for (const double p : {0.5, 1.0})
    EXPECT_EQ(matmuls_of_checked(with_options({.dropout_p = p, .is_causal = true}), qkv), 0);
  const Tensors grouped{qkv[0], randn({2, 2, 30, 8}).requires_grad_(), randn({2, 2, 30, 8}).requires_grad_()};
  EXPECT_EQ(matmuls_of_checked(with_options({.enable_gqa = true}), grouped), 0);
}

TEST(Attention, SharesKeysBetweenHeadsWithoutRepeatingThem) {
  const auto repeated = [](const Tensor& x) {
    return x.unsqueeze(2).expand({2, 2, 3, x.size(2), x.size(3)}).reshape({2, 6, x.size(2), x.size(3)});
  };
  const Attend by_hand = [&](const Tensor& q, const Tensor& k, const Tensor& v) {
    return scaled_dot_product_attention(q, repeated(k), repeated(v), {.is_causal = true});
  };
  const Tensors qkv{randn({2, 6, 50, 8}).requires_grad_(), randn({2, 2, 60, 8}).requires_grad_(),
                    randn({2, 2, 60, 5}).requires_grad_()};
  const Tensors wanted = [&] {
    const Tensor result = jit(by_hand, {.disable_passes = {"fuse_attention"}})(qkv[0], qkv[1], qkv[2]);
    return grad({result.square().sum()}, qkv);
  }();
  for (const Attend& attend : {by_hand, with_options({.is_causal = true, .enable_gqa = true})}) {
    const auto forward = jit(attend);
    const Tensors found = grad({forward(qkv[0], qkv[1], qkv[2]).square().sum()}, qkv);
    for (std::size_t i = 0; i < 3; ++i) expect_close(found[i], wanted[i], 1e-4);
    const auto alone = jit(attend);
    alone(qkv[0].detach(), qkv[1].detach(), qkv[2].detach());
    EXPECT_EQ(alone.stats().launches, 1);
    expect_matches_oracle([&] {
      const Tensors first = grad({attend(qkv[0], qkv[1], qkv[2]).square().sum()}, qkv, {.create_graph = true});
      return grad({first[1].square().sum()}, qkv);
    });
  }
  const Tensors no_batch{randn({4, 7, 3}).requires_grad_(), randn({2, 9, 3}).requires_grad_(),
                         randn({2, 9, 3}).requires_grad_()};
  EXPECT_EQ(matmuls_of_checked(with_options({.enable_gqa = true}), no_batch), 0);
}

/// Padding on either side, a window, a hole as wide as a tile, and nothing at all: [5, 1, queries, keys].
Tensor assorted_masks(std::int64_t queries, std::int64_t keys) {
  const Tensor key = arange(keys).expand({queries, keys});
  const Tensor lead = key - arange(queries).unsqueeze(1) * 5;
  return stack({key < 20, key >= keys - 70, (lead <= 0) & (lead > -40), (key < 3) | (key > 515), key < 0}).unsqueeze(1);
}

TEST(Attention, SkipsWhatAMaskHidesWithTheSameResultsOnCpu) {
  const Tensor allowed = assorted_masks(100, 530);
  const Tensors qkv = operands({5, 2, 100, 3}, 530, 2);
  EXPECT_EQ(matmuls_of_checked(with_options({.attn_mask = allowed, .dropout_p = 0.2}), qkv), 0);
  // A row that a finite number masks whole attends to all its keys.
  const Attend filled = [&](const Tensor& q, const Tensor& k, const Tensor& v) {
    return matmul(softmax(masked_fill(matmul(q, k.transpose(-2, -1)), ~allowed, -1e9), -1), v);
  };
  EXPECT_EQ(matmuls_of_checked(filled, qkv), 0);

  for (const Attend& attend : {with_options({.attn_mask = allowed}), filled}) {
    const std::int64_t before = exec::cpu::skipped_flops();
    jit(attend)(qkv[0], qkv[1], qkv[2]);
    EXPECT_GT(exec::cpu::skipped_flops() - before, 2 * (5 * 2 * 100 * 530) * (3 + 2) / 3);
  }
}

void expect_nan_where_the_oracle_has_it(const AttentionOptions& options) {
  for (int spoilt = 0; spoilt < 4; ++spoilt) {
    SCOPED_TRACE(spoilt);
    // In the first query or its gradient, or in the last key or value. The last queries have no gradient.
    Tensors all{randn({70, 4}), randn({70, 4}), randn({70, 4}), randn({70, 4}) * (arange(70) < 40).unsqueeze(1)};
    all[spoilt][spoilt % 3 == 0 ? 0 : 69][1].fill_(spoilt == 2 ? inf : not_a_number);
    const Tensors qkv{all[0].requires_grad_(), all[1].requires_grad_(), all[2].requires_grad_()};
    expect_matches_oracle(jit([&] {
      const Tensor result = with_options(options)(qkv[0], qkv[1], qkv[2]);
      Tensors found = grad({(result * all[3]).sum()}, qkv);
      found.push_back(result);
      for (Tensor& each : found) each = where(isfinite(each), each, 1e3);
      return found;
    }));
  }
}

TEST(Attention, AMaskHidesNoNan) {
  const Tensor padding = arange(70) < 10;
  expect_nan_where_the_oracle_has_it({.attn_mask = padding});
  expect_nan_where_the_oracle_has_it({.attn_mask = where(padding, zeros({70}), -inf)});
}

TEST(Attention, ACausalMaskSkipsNothingThatWouldGiveNanOnCpu) {
  expect_nan_where_the_oracle_has_it({.is_causal = true});
}

TEST(Attention, QueriesWithoutAGradientGetZeros) {
  const Tensors qkv = operands({3, 60, 4}, 300, 4);
  const Tensor seed = randn({3, 60, 4}) * (arange(60) < tensor({0, 1, 50}).unsqueeze(1)).unsqueeze(2);
  expect_matches_oracle(jit([&] { return grad({(with_options({})(qkv[0], qkv[1], qkv[2]) * seed).sum()}, qkv); }));
}

TEST(Attention, IsFoundWhenWrittenOut) {
  const Tensors qkv = operands({2, 3, 20, 6}, 20, 6);
  const Tensor future = triu(ones({20, 20}), 1) > 0;
  const Tensor bias = randn({3, 20, 20});
  const auto written = [&](const auto& to_weights) {
    return matmuls_of_checked([&](const Tensor& q, const Tensor& k,
                                  const Tensor& v) { return matmul(to_weights(matmul(q, k.transpose(-2, -1))), v); },
                              qkv);
  };
  EXPECT_EQ(written([&](const Tensor& s) { return softmax(s, -1); }), 0);
  EXPECT_EQ(written([&](const Tensor& s) { return softmax(bias + 0.4 * s, -1); }), 0);
  EXPECT_EQ(
      written([&](const Tensor& s) { return dropout(softmax(masked_fill(s / std::sqrt(6), future, -inf), 3), 0.2); }),
      0);
  EXPECT_EQ(written([&](const Tensor& s) { return softmax(where(future, -1e9, s) * 0.5, -1) * bias; }), 0);

  EXPECT_EQ(written([&](const Tensor& s) { return softmax(s, -2); }), 6);
  EXPECT_EQ(written([&](const Tensor& s) { return softmax(s, -1) + bias; }), 6);
  EXPECT_EQ(written([&](const Tensor& s) { return softmax(s * s, -1); }), 6);
}

TEST(Attention, AFullyMaskedRowIsNanWhenWrittenOut) {
  const Tensors qkv = operands({1, 2, 4}, 3, 1);
  const Tensor bias = tensor({-inf, -inf, -inf, 0.0F, -inf, -inf}, {2, 3});
  const auto f = jit([&] { return matmul(softmax(matmul(qkv[0], qkv[1].transpose(1, 2)) + bias, -1), qkv[2]); });
  expect_values(f(), {not_a_number, qkv[2][0][0].item<double>()});
  EXPECT_EQ(f.stats().matmul_launches, 0);
}

TEST(Attention, StaysUnfusedWhenItsInsideIsNeeded) {
  const Tensors qkv = operands({2, 9, 4}, 9, 4);
  const Tensor bias = randn({9, 9}).requires_grad_();
  const auto learned_mask =
      jit([&] { return grad(with_options({.attn_mask = bias})(qkv[0], qkv[1], qkv[2]).square().sum(), bias); });
  expect_matches_oracle(learned_mask);
  EXPECT_EQ(learned_mask.stats().matmul_launches, 3);
  const auto shows_weights = jit([&] {
    const Tensor weights = softmax(matmul(qkv[0], qkv[1].transpose(1, 2)), -1);
    return Tensors{matmul(weights, qkv[2]), weights};
  });
  expect_matches_oracle(shows_weights);
  EXPECT_EQ(shows_weights.stats().matmul_launches, 2);
  EXPECT_EQ(matmuls_of_checked(with_options({}), qkv, {.disable_passes = {"fuse_attention"}}), 6);
}

TEST(Attention, AnyOperandMayBeFrozenOrShared) {
  const Tensors qkv = operands({2, 2, 11, 4}, 11, 4);
  for (std::size_t wanted = 0; wanted < 3; ++wanted) {
    expect_matches_oracle([&] {
      Tensors used{qkv[0].detach(), qkv[1].detach(), qkv[2].detach()};
      used[wanted] = qkv[wanted];
      return grad(scaled_dot_product_attention(used[0], used[1], used[2]).square().sum(), qkv[wanted]);
    });
  }
  expect_matches_oracle([&] { return grad(scaled_dot_product_attention(qkv[0], qkv[0], qkv[0]).sum(), qkv[0]); });
}

TEST(Attention, HasHigherDerivativesAndCanBeCheckpointed) {
  const Tensors qkv = operands({2, 2, 6, 3}, 6, 3, DType::Float64);
  const auto attend = [&] {
    return scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], {.dropout_p = 0.2, .is_causal = true});
  };
  const auto third_order = [&] {
    Tensor loss = attend().square().sum();
    for (int order = 1; order < 3; ++order) loss = cat(grad({loss}, qkv, {.create_graph = true})).square().sum();
    return grad({loss}, qkv);
  };
  expect_matches_oracle(third_order);
  expect_matches_oracle(jit(third_order));
  const auto checkpointed = [&] { return grad({checkpoint(attend).square().sum()}, qkv); };
  expect_matches_oracle(checkpointed);
  expect_matches_oracle(jit(checkpointed));
}

TEST(Attention, AGradientInsideTheForwardMayBeUnusedOrRecomputed) {
  const Tensors qkv = operands({2, 6, 3}, 6, 3);
  expect_matches_oracle(jit([&] {
    const Tensor weights = softmax(matmul(qkv[0], qkv[1].transpose(1, 2)), -1);
    Tensor result = matmul(weights, qkv[2]);
    grad(result.sum(), weights, {.retain_graph = true});
    return result;
  }));

  const auto network = [&](const Tensor& x) { return scaled_dot_product_attention(x, qkv[1], qkv[1]).square().sum(); };
  const auto f = jit([&] {
    const Tensor moved = qkv[0].detach() + 0.1 * grad(network(qkv[0]), qkv[0]);
    return std::pair(qkv[2].square().sum(), network(moved));
  });
  expect_matches_oracle([&] {
    const auto [first, second] = f();
    grad(first, qkv[2]);  // Ends the lease.
    return grad(second, qkv[1]);
  });
}

TEST(Attention, OneKeyGivesQueryAndKeyNoGradientAtAll) {
  const Tensors qkv = operands({2, 6, 7}, 1, 7);
  const Tensors gradients =
      jit([&] { return grad({(scaled_dot_product_attention(qkv[0], qkv[1], qkv[2]) * 1e3).square().sum()}, qkv); })();
  expect_close(gradients[0], zeros_like(qkv[0]), 0);
  expect_close(gradients[1], zeros_like(qkv[1]), 0);
}

TEST(Attention, MemoryIsLinearInTheLengthOnCpu) {
  const auto bytes_per_position = [](std::int64_t length) {
    const Tensors qkv = operands({1, 1, length, 8}, length, 8);
    const auto step = jit([&] {
      return grad({with_options({.dropout_p = 0.1, .is_causal = true})(qkv[0], qkv[1], qkv[2]).square().sum()}, qkv);
    });
    step();
    return step.stats().workspace_bytes / length;
  };
  const std::int64_t when_short = bytes_per_position(512);
  EXPECT_LE(when_short, 3 * 8 * 4);
  EXPECT_LE(bytes_per_position(8192), when_short + 1);
}

}  // namespace
}  // namespace warmfuse::test
