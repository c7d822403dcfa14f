// The benchmark's five models against PyTorch's float64 answers, which benchmarks/peers/make_golden.py wrote.

#include <gtest/gtest.h>

#include <array>
#include <string>
#include <tuple>
#include <vector>

#include "locations.h"
#include "models.h"
#include "testing.h"

namespace warmfuse::test {
namespace {

class Golden : public ::testing::TestWithParam<std::tuple<std::string, benchmarks::Mode>> {};

TEST_P(Golden, LossesAndGradientsMatchPyTorch) {
  const auto& [name, mode] = GetParam();
  const TensorFile file = load_safetensors(source_path("tests/golden/" + name + ".safetensors"));
  const benchmarks::Workload workload = benchmarks::load_workload(file);
  const benchmarks::Step step = benchmarks::make_training_step(workload, mode);

  std::vector<double> losses = {step(workload.x, workload.y).item<double>()};
  for (const auto& [path, parameter] : workload.model->named_parameters()) {
    ASSERT_TRUE(parameter.grad().defined()) << path;
    EXPECT_TRUE(all_close(parameter.grad().to(DType::Float64), file.at("grad/" + path), default_tolerance)) << path;
  }
  while (losses.size() < 10) losses.push_back(step(workload.x, workload.y).item<double>());
  EXPECT_TRUE(all_close(losses, file.at("losses").to_vector<double>(), default_tolerance));
}

std::string case_name(const ::testing::TestParamInfo<Golden::ParamType>& info) {
  constexpr std::array modes = {"_eager", "_always", "_once"};
  return std::get<std::string>(info.param) + modes.at(static_cast<std::size_t>(std::get<benchmarks::Mode>(info.param)));
}

INSTANTIATE_TEST_SUITE_P(Models, Golden,
                         ::testing::Combine(::testing::Values("mlp", "ffn", "gpt", "lstm", "pinn"),
                                            ::testing::Values(benchmarks::Mode::Eager, benchmarks::Mode::Always,
                                                              benchmarks::Mode::Once)),
                         case_name);

}  // namespace
}  // namespace warmfuse::test
