// Training on shapes that keep changing. WARMFUSE_TEST_STEPS=100000 makes it a long run.

#include <malloc.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <functional>
#include <iostream>
#include <random>

#include "modes.h"
#include "process_memory.h"

namespace warmfuse::test {
namespace {

/// Learns to repeat its input.
struct Echo : nn::ModuleOf<Echo> {
  static constexpr std::int64_t symbols = 8;
  static constexpr std::int64_t width = 16;

  Echo() {
    register_module("token", token);
    register_module("norm", norm);
    register_module("head", head);
  }

  Tensor forward(const Tensor& tokens, const Tensor& context) const {
    const Tensor x = norm(token(tokens)).unsqueeze(1);
    const Tensor memory = token(context).unsqueeze(1);
    const Tensor mixed = x + dropout(scaled_dot_product_attention(x, memory, memory), 0.1);
    return cross_entropy(head(gelu(mixed)).flatten(0, 2), tokens.flatten());
  }

  nn::Embedding token{symbols, width};
  nn::LayerNorm norm{width};
  nn::Linear head{width, symbols};
};

/// The most that was seen over some steps.
struct Footprint {
  std::int64_t resident = 0;
  std::int64_t allocated = 0;
  std::int64_t mappings = 0;

  void sample() {
    const struct mallinfo2 heap = mallinfo2();
    resident = std::max(resident, resident_bytes());
    allocated = std::max(allocated, static_cast<std::int64_t>(heap.uordblks + heap.hblkhd));
    mappings = std::max(mappings, mapping_count());
  }
};

class Soak : public ::testing::Test {
 protected:
  // Small enough to fill early on.
  void SetUp() override { set_core_cache_limit(4 << 20); }
  void TearDown() override { set_core_cache_limit(limit_); }

 private:
  std::int64_t limit_ = core_cache_info().limit_bytes;
};

TEST_F(Soak, TrainingOnChangingShapesHoldsMemoryFlat) {
  const char* const setting = std::getenv("WARMFUSE_TEST_STEPS");
  const int steps = setting != nullptr ? std::stoi(setting) : 3000;
  const Echo model;
  optim::AdamW optimizer(model.parameters(), {.lr = 0.01});
  using Step = std::function<Tensor(const Tensor&, const Tensor&)>;
  const auto training = [&](const Step& loss_of) -> Step {
    return [&, loss_of](const Tensor& tokens, const Tensor& context) {
      optimizer.zero_grad();
      const Tensor loss = loss_of(tokens, context);
      loss.backward();
      optimizer.step();
      return loss.detach();
    };
  };
  // A capture keeps the data that its body made, so this fills the function's store of captures early on too.
  const Step with_data = [&](const Tensor& tokens, const Tensor& context) {
    return model(tokens, context) + tensor(std::vector<float>(32 << 10))[0];
  };
  const std::array<Step, 4> ways = {training(std::cref(model)), training(jit(Step(std::cref(model)))),
                                    jit(training(std::cref(model))),
                                    jit(training(with_data), {.capture = Capture::Once})};

  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): each run does the same.
  const auto draw = [&](std::int64_t most) { return 2 + static_cast<std::int64_t>(random() % (most - 1)); };
  std::array<Footprint, 3> thirds;
  double loss = 0;
  for (int step = 0; step < steps; ++step) {
    const std::int64_t batch = draw(12);
    const Tensor tokens = randint(0, Echo::symbols, {batch, draw(48)});
    const Tensor context = randint(0, Echo::symbols, {batch, draw(200)});
    optimizer.set_lr(0.01 / (1 + step * 1e-3));
    loss = ways[step % ways.size()](tokens, context).item<double>();
    if (step % 20 == 0) thirds[std::int64_t{step} * 3 / steps].sample();
  }
  for (const Footprint& third : thirds) {
    std::cout << third.resident / 1024 << " KiB resident, " << third.allocated / 1024 << " KiB from malloc, "
              << third.mappings << " mappings\n";
  }
  EXPECT_LT(loss, 0.05);
  EXPECT_GT(core_cache_info().evictions, steps);
  EXPECT_EQ(stats().leases_live, 0);
  if (is_sanitized) return;
  // The first third fills the caches. In a long run, a leak of 8 bytes a step would then show.
  EXPECT_LT(thirds[2].allocated, thirds[1].allocated + (256 << 10));
  EXPECT_LT(thirds[2].resident, thirds[1].resident + (6 << 20));
  EXPECT_LE(thirds[2].mappings, thirds[1].mappings + 16);
}

}  // namespace
}  // namespace warmfuse::test
