// Whole programs on the GPU, run as a user runs them.

#include <gmock/gmock.h>

#include <nlohmann/json.hpp>
#include <regex>
#include <string>

#include "command.h"
#include "cuda/gpu.h"

namespace warmfuse::test {
namespace {

using ::testing::HasSubstr;
using Json = nlohmann::json;

class Programs : public Command {
 protected:
  Programs() : Command("warmfuse-bench") {}

  std::vector<double> losses(const std::string& options) const {
    return Json::parse(run("--load '" + source_path("tests/golden/mlp.safetensors") + "' " + options)).at("losses");
  }
};

TEST_F(Programs, WithoutAGpuAskingForOneIsAnErrorAndTheCpuWorks) {
  for (const char* absent :
       {"LD_LIBRARY_PATH=$(echo $LD_LIBRARY_PATH | sed s/simulator/none/)", "WARMFUSE_SIMULATOR_DEVICES=0"}) {
    environment = std::string("CUDA_VISIBLE_DEVICES= ") + absent;
    EXPECT_THAT(run("mlp --device cuda", 1), HasSubstr("warmfuse-bench: cannot use cuda:0: "));
    EXPECT_EQ(losses("--device cpu").size(), 10);
    EXPECT_THAT(run_program("warmfuse", "info"), HasSubstr("none usable: "));
  }
  EXPECT_THAT(run("mlp --device gpu", 1), HasSubstr("'gpu' is not cpu, cuda or cuda:N"));
}

TEST_F(Programs, TheDemoLearnsAsOnTheCpuAndCompilesOnlyOnce) {
  std::string text;
  for (int i = 0; i < 20; ++i) text += "the quick brown fox jumps over the lazy dog\n";
  write_bytes(folder / "fox.txt", text);
  const auto train = [&](const std::string& device) {
    return run_program(
        "warmfuse-train-gpt",
        "fox.txt --steps 20 --batch 4 --width 16 --heads 2 --layers 1 --length 8 --lr 0.01 --sample 3 --device " +
            device);
  };
  const auto val_loss = [](const std::string& output) { return std::stod(output.substr(output.rfind(' '))); };
  const double on_gpu = val_loss(train("cuda"));
  EXPECT_LT(on_gpu, 3);
  EXPECT_NEAR(on_gpu, val_loss(train("cpu")), 1e-3);
  EXPECT_THAT(train("cuda"), HasSubstr("; 0 kernels compiled"));
}

TEST_F(Programs, SettingsChangeHowAStepRunsAndOnlyTf32ItsPrecision) {
  const std::vector<double> expected = losses("--device cpu");
  environment = "WARMFUSE_CUDA_GRAPHS=0 WARMFUSE_CUDA_EPILOGUES=0";
  EXPECT_TRUE(all_close(losses("--device cuda"), expected, default_tolerance));
  environment = "WARMFUSE_CUDA_TF32=1";
  const std::vector<double> coarse = losses("--device cuda");
  EXPECT_TRUE(all_close(coarse, expected, 1e-2));
  environment = "";
  if (simulator::control() != nullptr) {  // The real library may decline to use TF32.
    EXPECT_NE(coarse, losses("--device cuda"));
  }
}

TEST_F(Programs, ATraceHasEachInstructionOnTheStreamsTrack) {
  environment = "WARMFUSE_TRACE=trace.json WARMFUSE_DUMP=dump";
  losses("--device cuda");
  const Json trace = Json::parse(read_bytes(folder / "trace.json"));
  const Json& events = trace.is_array() ? trace : trace.at("traceEvents");
  Json stream;
  for (const Json& event : events) {
    if (event.at("ph") == "M" && event.at("args").value("name", "") == "cuda:0 stream") stream = event.at("tid");
  }
  int matmuls = 0;
  for (const Json& event : events) {
    if (event.value("cat", "") != "instruction") continue;
    EXPECT_EQ(event.at("tid"), stream);
    matmuls += static_cast<int>(event.at("name").get<std::string>().find("matmul") != std::string::npos);
  }
  EXPECT_EQ(matmuls, 10 * 8);
  EXPECT_THAT(run_program("warmfuse", "profile trace.json"), HasSubstr("matmul"));
}

TEST_F(Programs, TuningIsKeptOnDiskAndCanBeTurnedOff) {
  if (simulator::control() == nullptr) GTEST_SKIP() << "only the simulator is sure to offer several algorithms";
  const auto tunes = [&](const std::string& setting) {
    environment =
        "WARMFUSE_SIMULATOR_DRY=1 WARMFUSE_SIMULATOR_ALGORITHMS=several WARMFUSE_LOG=cuda WARMFUSE_CACHE_DIR=cache " +
        setting;
    write_bytes(folder / "rounds", std::string(16, '\n'));
    return run("mlp --device cuda --seconds 0 --repeat --set sizes=[4,2] <rounds").find("timed 3 ways") !=
           std::string::npos;
  };
  EXPECT_FALSE(tunes("WARMFUSE_CUDA_TUNING=0"));
  EXPECT_TRUE(tunes(""));
  EXPECT_FALSE(tunes(""));
}

TEST_F(Programs, MatricesWhoseRowsAreGigabytesApartAreKeptFromTheLibrary) {
  if (simulator::control() == nullptr) GTEST_SKIP() << "only the simulator can run dry";
  environment = "WARMFUSE_SIMULATOR_DRY=1 WARMFUSE_SIMULATOR_MEMORY_MB=80000 WARMFUSE_LOG=cuda";
  EXPECT_THAT(run("mlp --device cuda --seconds 0 --set batch=1 --set sizes=[536870912,1]"),
              HasSubstr("a generated kernel computes"));
}

TEST_F(Programs, GptLargeInBfloat16TakesAtMost450Launches) {
  if (simulator::control() == nullptr) GTEST_SKIP() << "only the simulator can run dry";
  environment = "WARMFUSE_SIMULATOR_DRY=1 WARMFUSE_SIMULATOR_MEMORY_MB=40000 WARMFUSE_LOG=cuda";
  const std::string log = run("gpt-large --device cuda --seconds 0 --dtype bf16");
  std::smatch graph;
  ASSERT_TRUE(std::regex_search(log, graph, std::regex(R"(captured a graph of (\d+) launches)"))) << log;
  EXPECT_THAT(std::stoi(graph[1]), ::testing::AllOf(::testing::Gt(144), ::testing::Le(450)));  // It has 147 matmuls.
}

/// The simulator runs dry here, so the workloads have their real sizes. The cache is empty, so that ptxas reports.
class Workloads : public Programs, public ::testing::WithParamInterface<int> {};
INSTANTIATE_TEST_SUITE_P(Sm, Workloads, ::testing::Values(80, 90), ::testing::PrintToStringParamName());

TEST_P(Workloads, NoKernelSpillsOrUsesLocalMemory) {
  const std::string architecture = std::to_string(GetParam());
  environment =
      "WARMFUSE_CACHE_DIR=cache WARMFUSE_LOG=cuda=debug WARMFUSE_SIMULATOR_DRY=1 WARMFUSE_SIMULATOR_MEMORY_MB=40000 "
      "WARMFUSE_SIMULATOR_ARCH=" +
      architecture;
  std::string log;
  for (const char* workload : {"mlp", "ffn", "gpt-small", "gpt-base", "gpt-large", "lstm", "pinn", "ragged"}) {
    for (const char* dtype : {"f32", "bf16"})
      log += run(std::string(workload) + " --device cuda --seconds 0 --dtype " + dtype);
  }
  const std::regex report(
      R"(for (\w+)\s+ptxas\W+(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads)");
  std::size_t kernels = 0;
  for (std::sregex_iterator found(log.begin(), log.end(), report); found != std::sregex_iterator();
       ++found, ++kernels) {
    EXPECT_EQ(found->str(2) + found->str(3) + found->str(4), "000") << found->str();
  }
  EXPECT_EQ(kernels, files_in(folder / "cache").size());
  EXPECT_GT(kernels, 50);
  if (simulator::control() != nullptr) {
    EXPECT_THAT(log, HasSubstr("for 'sm_" + architecture + "'"));
  }
}

}  // namespace
}  // namespace warmfuse::test
