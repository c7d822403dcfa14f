// Every later version must open the files in tests/checkpoints, so they are never written again. A new format adds its
// own.

#include <gtest/gtest.h>

#include "kept_model.h"
#include "locations.h"
#include "temporary_folder.h"
#include "testing.h"
#include "warmfuse/warmfuse.h"

namespace warmfuse {
namespace {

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

constexpr int file_version = 2;
constexpr int folder_version = 3;

/// Those of one rule hold the same run.
std::string kept_file(int version, const std::string& rule) {
  return test::source_path("tests/checkpoints/version_" + std::to_string(version) + "_" + rule +
                           (version == folder_version ? "" : ".safetensors"));
}

/// `losses` are those that the run went on to have when the file was written.
void expect_resumes(int version, const std::string& rule, KeptModel& model, optim::Optimizer& optimizer,
                    const std::vector<double>& losses) {
  const std::string path = kept_file(version, rule);
  const std::string newest = kept_file(file_version, rule);
  const std::map<std::string, std::string> metadata = {{"step", "3"}};
  EXPECT_EQ(load_checkpoint(path, model, optimizer), metadata);
  EXPECT_EQ(get_rng_state(), (RandomState{.seed = ~std::uint64_t{0}, .counter = 77}));
  EXPECT_EQ(optimizer.lr(), 0.125);
  EXPECT_EQ(optimizer.hyperparameter("weight_decay"), 0.25);
  for (const Tensor& buffer : model.buffers)
    test::expect_values(buffer, {0, buffer.dtype() == DType::Bool ? 1.0 : 3.0}, 0);

  const TemporaryFolder folder;
  save_checkpoint(folder / "again", model, optimizer, metadata);
  EXPECT_TRUE(read_bytes(folder / "again") == read_bytes(newest)) << "the format has changed, and its version has not";
  EXPECT_TRUE(test::all_close(next_losses(model, optimizer), losses, 1e-4));
}

class KeptCheckpoints : public ::testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(Version, KeptCheckpoints, ::testing::Range(1, folder_version + 1),
                         ::testing::PrintToStringParamName());

TEST_P(KeptCheckpoints, WithAdamW) {
  KeptModel model;
  optim::AdamW optimizer(model.parameters());
  expect_resumes(GetParam(), "adamw", model, optimizer, {0.5529165, 0.3793555, 0.2383749});
}

TEST_P(KeptCheckpoints, WithSgd) {
  KeptModel model;
  optim::SGD optimizer(model.parameters(), {.momentum = 0.5});
  expect_resumes(GetParam(), "sgd", model, optimizer, {0.8943878, 0.8301346, 0.7807687});
}

}  // namespace
}  // namespace warmfuse
