// Every later version must open the files in tests/checkpoints, so they are never written again. A new format adds its
// own.

#include <gtest/gtest.h>

#include "locations.h"
#include "temporary_folder.h"
#include "testing.h"
#include "warmfuse/warmfuse.h"

namespace warmfuse {
namespace {

/// Each kind of layer that has state, and a buffer of each dtype.
struct KeptModel : nn::ModuleOf<KeptModel> {
  KeptModel() {
    layers.emplace_back<nn::Embedding>(3, 4);
    layers.emplace_back<nn::LayerNorm>(4);
    layers.emplace_back<nn::Linear>(4, 3);
    register_module("layers", layers);
    for (std::size_t i = 0; i < dtypes.size(); ++i) {
      buffers[i] = zeros({2}, dtypes[i]);
      register_buffer(std::string(name_of(dtypes[i])), buffers[i]);
    }
  }
  Tensor forward() const { return cross_entropy(layers(tensor({0, 1, 2})), tensor<std::int64_t>({2, 0, 1})); }

  static constexpr std::array dtypes = {DType::Bool,    DType::UInt8,    DType::Int32,   DType::Int64,
                                        DType::Float16, DType::BFloat16, DType::Float32, DType::Float64};
  nn::Sequential layers;
  std::array<Tensor, dtypes.size()> buffers;
};

std::vector<double> next_losses(const KeptModel& model, optim::Optimizer& optimizer) {
  std::vector<double> losses;
  while (losses.size() < 3) {
    optimizer.zero_grad();
    const Tensor loss = model();
    loss.backward();
    optimizer.step();
    losses.push_back(loss.item<double>());
  }
  return losses;
}

/// `losses` are those that the run went on to have when the file was written.
void expect_resumes(const std::string& name, KeptModel& model, optim::Optimizer& optimizer,
                    const std::vector<double>& losses) {
  const std::string path = test::source_path("tests/checkpoints/" + name);
  const std::map<std::string, std::string> metadata = {{"step", "3"}};
  EXPECT_EQ(load_checkpoint(path, model, optimizer), metadata);
  EXPECT_EQ(get_rng_state(), (RandomState{.seed = ~std::uint64_t{0}, .counter = 77}));
  EXPECT_EQ(optimizer.lr(), 0.125);
  EXPECT_EQ(optimizer.hyperparameter("weight_decay"), 0.25);
  for (const Tensor& buffer : model.buffers)
    test::expect_values(buffer, {0, buffer.dtype() == DType::Bool ? 1.0 : 3.0}, 0);

  const TemporaryFolder folder;
  save_checkpoint(folder / "again", model, optimizer, metadata);
  EXPECT_TRUE(read_bytes(folder / "again") == read_bytes(path)) << "the format has changed, and its version has not";
  EXPECT_TRUE(test::all_close(next_losses(model, optimizer), losses, 1e-4));
}

TEST(KeptCheckpoints, Version1WithAdamW) {
  KeptModel model;
  optim::AdamW optimizer(model.parameters());
  expect_resumes("version_1_adamw.safetensors", model, optimizer, {0.5529165, 0.3793555, 0.2383749});
}

TEST(KeptCheckpoints, Version1WithSgd) {
  KeptModel model;
  optim::SGD optimizer(model.parameters(), {.momentum = 0.5});
  expect_resumes("version_1_sgd.safetensors", model, optimizer, {0.8943878, 0.8301346, 0.7807687});
}

}  // namespace
}  // namespace warmfuse
