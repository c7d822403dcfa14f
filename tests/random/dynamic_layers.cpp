#include "random/dynamic_layers.h"

#include <gtest/gtest.h>

#include <cstdlib>
#include <functional>
#include <string>
#include <utility>

#include "testing.h"

namespace warmfuse::test {

Tensor apply_layer(Layer layer, const Tensor& x, const Weights& w, Dice& dice) {
  switch (layer) {
    case 0: return tanh(linear(x, w.square, w.bias));
    case 1: return t(matmul(w.square, t(x)));
    case 2: return x + matmul(w.square, select(x, 0, dice.below(x.size(0))));
    case 3: return matmul(x, select(w.experts, 0, dice.below(3)));
    case 4: {
      const Tensors parts = chunk(linear(x, w.gates), 2, 1);
      return sigmoid(parts[0]) * parts[1] + x;
    }
    case 5: {
      const Tensors parts = chunk(linear(mean(x, 0), w.gates), 2);
      return x * sigmoid(parts[0]) + parts[1];
    }
    case 6: return softmax(x, 0);
    case 7: return log_softmax(x, 1);
    case 8: return layer_norm(x, {features}, w.bias);
    case 9: return x / (1 + sum(square(x)));
    case 10: return x - 0.5 * amax(x, 0, true);
    case 11: return 0.3 * cumsum(cumsum(x, 0), 1);
    case 12: return sort(x + w.bias, 1).values;
    case 13: return flip(x, {0}) * flip(x, {1});
    case 14: return x * dice.real() + dice.real();
    case 15: return x * dice.data({x.size(0), features});
    case 16: return x + dice.data({1, 1}) * arange(x.size(0), reals).unsqueeze(1);
    case 17: return x + 0.1 * dropout(x, 0.3);
    case 18: return x + randn({features}, reals);
    case 19: return x + where(x > 0.1, sin(x), 0.5 * x.detach());
    case 20: return x + relu(x).to(DType::Int32).to(reals);
    case 21: return x + embedding(argmax(x + w.bias, 1), w.table);
    case 22: return x + select(w.table, 0, dice.below(vocabulary));
    case 23: return x + embedding(dice.indices(x.size(0), vocabulary), w.table, 0);
    case 24: return gather(x, 1, dice.indices(x.numel(), features).reshape(x.shape()));
    case 25: return gather(x, 0, dice.indices(x.numel(), x.size(0)).reshape(x.shape()));
    case 26: {
      const std::int64_t edges = dice.below(6);
      const Tensor messages = index_select(x, 0, dice.indices(edges, x.size(0)));
      return index_add(x, 0, dice.indices(edges, x.size(0)), tanh(matmul(messages, w.square)));
    }
    case 27: return narrow(cat({x, sum(x, 0, true), w.bias.unsqueeze(0)}), 0, dice.below(3), x.size(0));
    case 28: return slice(cat({x, -x}), 0, 1, to_end, 2);
    case 29: return matmul(softmax(matmul(x, t(x)), 1), x);
    case 30: return matmul(x.reshape({-1, 2, 2}), transpose(x.reshape({-1, 2, 2}), 1, 2)).reshape(x.shape());
    case 31: return sin(x.reshape({-1, 1, 1, 1, 1, 1, 2, 2})).reshape(x.shape());
    case 32: {
      Tensor total = x;
      for (std::int64_t i = dice.below(14); i > 0; --i) total = total + 0.1 * cos(x * i);
      return total;
    }
    case 33: {
      const Tensor written = clone(x);
      select(written, 0, dice.below(x.size(0))).mul_(w.bias);
      return written;
    }
    case 34: {
      const Tensor scale = [&] {
        const GradMode off(false);
        return cos(narrow(cat({x, x}), 0, 1, x.size(0)));
      }();
      return x * scale;
    }
    case 35: return checkpoint(std::function<Tensor()>([&] { return tanh(matmul(x, w.square)) * x; }));
    case 36: {
      const auto turn = [&](const Tensor& h, const Tensor& row) { return std::pair(tanh(h * w.bias + row), h + row); };
      return scan(turn, w.bias, x).second;
    }
    case 37: return x + matmul(softmax(matmul(x, mean(x, 0)), 0), x);
    case 38: return x * matmul(softmax(matmul(narrow(x, 0, 0, 1), t(x)), 1), x);
    case 39: {
      const Tensors parts = chunk(linear(layer_norm(x.unsqueeze(0), {features}, w.bias), w.gates), 2, 2);
      return (cumsum(cat({parts[0], parts[1]}, 2), 2).slice(2, 1, 1 + features) - amax(parts[1], 1, true)).squeeze(0);
    }
    case 40: {
      Tensors rows = unbind(x.unsqueeze(0), 1);
      rows.push_back(rows[0] * select(rows.back(), 1, dice.below(features)));
      return narrow(log_softmax(stack(rows, 1), 1), 1, 1, x.size(0)).squeeze(0);
    }
    case 41: {
      const Tensor heads = transpose(x.reshape({1, -1, 2, 2}), 1, 2);
      const Tensor mixed = scaled_dot_product_attention(heads, heads, heads, {.is_causal = dice.below(2) == 0});
      return transpose(mixed, 1, 2).reshape(x.shape());
    }
    case 42: return logsumexp(x.unsqueeze(1) * x.unsqueeze(0), 1) + max(x + w.bias, 0).values;
    case 43: {
      const Tensor rows = x.unsqueeze(0);
      const Tensor picked = gather(rows, 1, dice.indices(2 * features, x.size(0)).reshape({1, 2, features}));
      return index_add(rows, 1, dice.indices(2, x.size(0)), picked + index_select(rows, 1, dice.indices(2, x.size(0))))
          .squeeze(0);
    }
    default: return dice.below(5) == 0 ? x * w.rare : x;
  }
}

std::uint64_t number_from(const char* variable, std::uint64_t otherwise) {
  const char* text = std::getenv(variable);
  return text != nullptr ? std::stoull(text) : otherwise;
}

void expect_same_step(const Tensors& actual, const Tensors& expected) {
  const auto beside_one = [](const Tensor& x) {
    std::vector<double> values = x.defined() ? x.to_vector<double>() : std::vector<double>();
    values.push_back(1);
    return values;
  };
  ASSERT_EQ(actual.size(), expected.size());
  for (std::size_t i = 0; i < actual.size(); ++i)
    EXPECT_TRUE(all_close(beside_one(actual[i]), beside_one(expected[i]), 1e-10)) << "in tensor " << i;
}

}  // namespace warmfuse::test
