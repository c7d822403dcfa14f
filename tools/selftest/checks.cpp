// Most sizes are odd, and larger than a vector, a tile or a warp, so that kernels run their edges too.

#include "tools/selftest/checks.h"

#include <limits>
#include <random>

#include "support/error.h"
#include "warmfuse/autocast.h"
#include "warmfuse/autograd.h"
#include "warmfuse/grad_scaler.h"
#include "warmfuse/jit.h"
#include "warmfuse/ops.h"
#include "warmfuse/optim.h"
#include "warmfuse/random.h"

namespace warmfuse::tools {
namespace {

// bfloat16 keeps 8 bits, and a fused kernel rounds at other places than the oracle does.
constexpr double bfloat16_tolerance = 3e-2;

/// Draws on the host, so that both runs start from the same bits, whatever the device's kernels do.
class Data {
 public:
  /// In (-scale, scale).
  Tensor numbers(const Shape& shape, float scale = 1) {
    std::vector<float> values(static_cast<std::size_t>(shape.numel()));
    for (float& value : values) value = (static_cast<float>(engine_() >> 9 | 1) * 0x1p-22F - 1) * scale;
    return tensor(values, shape);
  }
  Tensor leaf(const Shape& shape, float scale = 1) { return numbers(shape, scale).requires_grad_(); }
  Tensor indices(const Shape& shape, std::int64_t bound) {
    std::vector<std::int64_t> values(static_cast<std::size_t>(shape.numel()));
    for (std::int64_t& value : values) value = static_cast<std::int64_t>(engine_()) % bound;
    return tensor(values, shape);
  }

 private:
  std::mt19937 engine_{1};  // NOLINT(bugprone-random-generator-seed): each run must draw the same.
};

/// The results of `forward`, and the gradients that they give `leaves`, as one compiled function.
Results with_gradients(const Results& leaves, const std::function<Results()>& forward) {
  return jit([&] {
    Results results = forward();
    Data data;
    Tensors outputs;
    GradOptions options;
    for (const auto& [name, result] : results) {
      if (!result.requires_grad()) continue;
      outputs.push_back(result);
      options.grad_outputs.push_back(data.numbers(result.shape()));
    }
    Tensors inputs;
    for (const auto& [name, leaf] : leaves) inputs.push_back(leaf);
    const Tensors grads = grad(outputs, inputs, options);
    for (std::size_t i = 0; i < grads.size(); ++i) results.emplace_back("the gradient of " + leaves[i].first, grads[i]);
    return results;
  })();
}

Results elementwise(DType dtype) {
  const Tensor x = Data().numbers({7, 67}, 3).to(dtype).requires_grad_();
  return with_gradients({{"x", x}}, [&]() -> Results {
    const Tensor positive = abs(x) + 0.25;
    return {{"exp", exp(x)},   {"log", log(positive)},  {"sqrt", sqrt(positive)},
            {"tanh", tanh(x)}, {"sigmoid", sigmoid(x)}, {"erf", erf(x)},
            {"sin", sin(x)},   {"div", x / positive},   {"floor", floor(x)}};
  });
}

Results special_numbers() {
  constexpr float infinity = std::numeric_limits<float>::infinity();
  const Tensor x = tensor({0.0F, -1.0F, 1.0F, infinity, -infinity, std::numeric_limits<float>::quiet_NaN()});
  return jit([&]() -> Results {
    return {{"relu", relu(x)}, {"exp", exp(x)}, {"log", log(x)}, {"maximum", maximum(x, 0.5)}, {"isnan", isnan(x)}};
  })();
}

Results integers() {
  const Tensor drawn = Data().indices({5, 37}, 2000);
  return jit([&]() -> Results {
    const Tensor x = drawn - 1000;
    return {{"floor_divide", floor_divide(x, 7)},
            {"remainder", x % 7},
            {"where", where(x > 3, x ^ 5, -x)},
            {"cumsum", cumsum(x, 1)}};
  })();
}

Results reductions() {
  const Tensor x = Data().leaf({131, 523});
  return with_gradients({{"x", x}}, [&]() -> Results {
    return {{"sums of rows", sum(x, 1)},
            {"sums of columns", sum(x, 0)},
            {"norm", norm(x)},
            {"amax", amax(x, 1)},
            {"argmax", argmax(x, 1)}};
  });
}

Results indexing() {
  Data data;
  const Tensor table = data.leaf({19, 33});
  const Tensor rows = data.indices({41}, 19);
  return with_gradients({{"the table", table}}, [&]() -> Results {
    return {{"embedding", embedding(rows, table)},
            {"sort", sort(table).values},
            {"cat of views", cat({table.t(), flip(table, 1).t().slice(1, 1, to_end, 3)}, 1)}};
  });
}

Results random_numbers() {
  return jit([]() -> Results {
    return {{"rand", rand({5, 67})}, {"randn", randn({5, 67})}, {"dropout", dropout(ones({5, 67}), 0.3)}};
  })();
}

Results matmuls() {
  Data data;
  const Tensor a = data.leaf({53, 131});
  const Tensor b = data.leaf({131, 70});
  const Tensor batch = data.leaf({3, 17, 9});
  return with_gradients({{"a", a}, {"b", b}, {"the batch", batch}}, [&]() -> Results {
    return {{"a b", matmul(a, b)}, {"a batch", matmul(batch, batch.transpose(1, 2))}};
  });
}

Results bad_index() {
  Data data;
  const Tensor table = data.leaf({5, 8});
  const auto step = jit([&](const Tensor& rows) {
    const GradMode off(false);
    table.add_(embedding(rows, table));
  });
  try {
    step(tensor(std::vector<std::int64_t>{5}));
    table.to_vector<float>();  // A GPU throws from the next read.
  } catch (const Error& error) {
    if (std::string_view(error.what()).find("out of range") == std::string_view::npos) throw;
    return {{"the table that the failed call would have changed", table}};
  }
  fail("row 5 of 5 was read without an error");
}

Results softmax_and_norm() {
  Data data;
  const Tensor x = data.leaf({37, 131}, 4);
  const Tensor weight = data.leaf({131});
  const Tensor bias = data.leaf({131});
  const Tensor labels = data.indices({37}, 131);
  return with_gradients({{"x", x}, {"the weight", weight}, {"the bias", bias}}, [&]() -> Results {
    return {{"softmax", softmax(x, -1)},
            {"layer_norm", layer_norm(x, {131}, weight, bias)},
            {"cross_entropy", cross_entropy(x, labels)}};
  });
}

/// Its sizes are those for which cuBLASLt has epilogues.
Results feed_forward(const std::function<Tensor(const Tensor&)>& activation, bool mixed) {
  Data data;
  // TF32 holds these exactly. Otherwise its rounding could move a sum across ReLU's corner.
  const auto coarse = [](const Tensor& fine) { return fine.to(DType::BFloat16).to(DType::Float32).requires_grad_(); };
  const Tensor x = coarse(data.numbers({40, 32}));
  const Tensor up = coarse(data.numbers({128, 32}, 0.3F));
  const Tensor up_bias = data.leaf({128});
  const Tensor down = data.leaf({32, 128}, 0.2F);
  const Tensor down_bias = data.leaf({32});
  const Results leaves{{"x", x},
                       {"the first weight", up},
                       {"the first bias", up_bias},
                       {"the second weight", down},
                       {"the second bias", down_bias}};
  return with_gradients(leaves, [&]() -> Results {
    const Autocast autocast(mixed);
    return {{"the block", x + linear(activation(linear(x, up, up_bias)), down, down_bias)}};
  });
}

Tensor tanh_gelu(const Tensor& x) { return gelu(x, Approximate::Tanh); }

Results causal_attention(bool mixed) {
  Data data;
  const Shape shape{1, 2, 70, 32};
  const Tensor q = data.leaf(shape);
  const Tensor k = data.leaf(shape);
  const Tensor v = data.leaf(shape);
  return with_gradients({{"the query", q}, {"the key", k}, {"the value", v}}, [&]() -> Results {
    const Autocast autocast(mixed);
    return {{"attention", scaled_dot_product_attention(q, k, v, {.is_causal = true})}};
  });
}

Results second_derivative() {
  Data data;
  const Tensor x = data.leaf({21, 5});
  const Tensor weight = data.leaf({5, 9});
  const Tensor slope = grad(sum(tanh(matmul(x, weight))), x, {.create_graph = true});
  return {{"the first derivative", slope}, {"the second", grad(sum(slope * slope), weight)}};
}

/// A GPU replays the later steps as a graph, which must freeze neither the batch, nor the mask, nor the rate, and must
/// not write to the results that are held here.
Results replays() {
  Data data;
  const Tensor first = data.leaf({24, 16}, 0.5F);
  const Tensor second = data.leaf({8, 24}, 0.5F);
  optim::SGD optimizer({first, second}, {.momentum = 0.5});
  const auto step = jit(
      [&](const Tensor& x) {
        optimizer.zero_grad();
        Tensor loss = mean(square(linear(dropout(sigmoid(linear(x, first)), 0.25), second)));
        loss.backward();
        optimizer.step();
        return loss.detach();
      },
      {.capture = Capture::Once});
  Results results;
  for (int i = 1; i <= 12; ++i) {
    optimizer.set_lr(0.2 / i);
    results.emplace_back(fmt::format("the loss of step {}", i), step(data.numbers({10, 16})));
  }
  results.emplace_back("the weight", first);
  return results;
}

/// One block of a transformer learns a batch by heart.
Results training(DType dtype) {
  constexpr std::int64_t words = 11;
  constexpr std::int64_t width = 16;
  constexpr int steps = 15;
  Data data;
  const Tensor tokens = data.indices({2, 9}, words);
  const Tensor labels = data.indices({tokens.numel()}, words);
  const Tensor table = data.leaf({words, width}, 0.5F);
  const Tensor mixer = data.leaf({3 * width, width}, 0.3F);
  const Tensor up = data.leaf({2 * width, width}, 0.3F);
  const Tensor down = data.leaf({width, 2 * width}, 0.2F);
  optim::AdamW optimizer({table, mixer, up, down}, {.lr = 0.01});
  // The first scale overflows by far, so that step is skipped, and the next is far from it.
  GradScaler scaler({.init_scale = 0x1p38, .backoff_factor = 0x1p-30, .enabled = dtype == DType::Float16});
  const auto step = jit([&] {
    optimizer.zero_grad();
    const Autocast autocast(dtype, dtype != DType::Float32);
    Tensor x = embedding(tokens, table);
    const Tensors qkv = chunk(linear(layer_norm(x, {width}), mixer).unsqueeze(1), 3, -1);
    x = x + scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], {.is_causal = true}).squeeze(1);
    x = x + linear(gelu(linear(layer_norm(x, {width}), up)), down);
    const Tensor loss = cross_entropy(linear(x, table).reshape({-1, words}), labels);
    scaler.scale(loss).backward();
    scaler.step(optimizer);
    scaler.update();
    return loss.detach();
  });
  Results losses;
  for (int i = 1; i <= steps; ++i) losses.emplace_back(fmt::format("the loss of step {}", i), step());
  const auto start = losses.front().second.item<double>();
  const auto end = losses.back().second.item<double>();
  if (!(end < start / 2)) fail("the loss went from {:.4g} to {:.4g}, and should have halved", start, end);
  return losses;
}

}  // namespace

std::vector<Check> all_checks() {
  return {
      {"ops", "elementwise, float32", [] { return elementwise(DType::Float32); }, 1e-5},
      {"ops", "elementwise, float64", [] { return elementwise(DType::Float64); }, 1e-12},
      {"ops", "elementwise, bfloat16", [] { return elementwise(DType::BFloat16); }, bfloat16_tolerance},
      {"ops", "infinity and NaN", special_numbers},
      {"ops", "integers", integers},
      {"ops", "reductions", reductions},
      {"ops", "indexing, sorting and views", indexing},
      {"ops", "random numbers", random_numbers},
      {"ops", "matmuls", matmuls},
      {"ops", "a second derivative, eagerly", second_derivative},
      {"ops", "a bad index changes nothing", bad_index},
      {"fusions", "softmax, norm and loss", softmax_and_norm},
      {"fusions", "feed-forward with ReLU",
       [] { return feed_forward([](const Tensor& x) { return relu(x); }, false); }},
      {"fusions", "feed-forward with GELU", [] { return feed_forward(tanh_gelu, false); }},
      {"fusions", "feed-forward, bfloat16", [] { return feed_forward(tanh_gelu, true); }, bfloat16_tolerance},
      {"fusions", "attention", [] { return causal_attention(false); }},
      {"fusions", "attention, bfloat16", [] { return causal_attention(true); }, bfloat16_tolerance},
      {"graphs", "replays of a step", replays},
      {"training", "a transformer", [] { return training(DType::Float32); }, 1e-3},
      {"training", "a transformer, bfloat16", [] { return training(DType::BFloat16); }, bfloat16_tolerance},
      {"training", "a transformer, scaled float16", [] { return training(DType::Float16); }, 1e-2},
  };
}

}  // namespace warmfuse::tools
