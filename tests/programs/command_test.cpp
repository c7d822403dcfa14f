// The example and the benchmark, run as a user runs them.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <string>
#include <thread>
#include <vector>

#include "child_process.h"
#include "command.h"
#include "locations.h"
#include "testing.h"
#include "warmfuse/checkpoint.h"

namespace warmfuse::test {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;
using Json = nlohmann::json;

/// The number after `name` on the last line.
double last_figure(const std::string& output, const std::string& name) {
  const std::string last = output.substr(output.rfind('\n', output.size() - 2) + 1);
  EXPECT_TRUE(last.starts_with(name + ' ')) << output;
  return std::stod(last.substr(last.find(' ')));
}

class Demo : public Command {
 protected:
  Demo() : Command("warmfuse-train-gpt") {
    std::string text;
    for (int i = 0; i < 100; ++i) text += "the quick brown fox jumps over the lazy dog\n";
    write_bytes(folder / "fox.txt", text);
  }

  static double val_loss(const std::string& output) { return last_figure(output, "val_loss"); }

  const std::string tiny = " --width 32 --layers 2 --length 16 --lr 0.01";
};

TEST_F(Demo, LearnsATextAndRecitesIt) {
  const std::string output = run("fox.txt --steps 300" + tiny);
  EXPECT_LT(val_loss(output), 0.2);
  EXPECT_THAT(output, HasSubstr("step 300/300  loss "));
  EXPECT_THAT(output, HasSubstr(" tokens/s\n"));
  EXPECT_THAT(output, HasSubstr("jumps over the lazy dog\n"));
  EXPECT_THAT(output, Not(HasSubstr("\r")));
}

TEST_F(Demo, LearnsAsWellInMixedPrecision) {
  const std::string options = "fox.txt --steps 40 --sample 5" + tiny;
  const double mixed = val_loss(run(options + " --dtype bf16 --save mixed"));
  const double single = val_loss(run(options + " --save single"));
  EXPECT_NEAR(mixed, single, 0.03);
  // The printed losses can agree in all four digits, so the weights show that the flag took effect.
  const auto weights = [&](const char* file) {
    return load_safetensors(folder / file).at("model.blocks.0.ffn.up.weight").to_vector<double>();
  };
  EXPECT_FALSE(all_close(weights("mixed"), weights("single"), default_tolerance));
  EXPECT_EQ(val_loss(run("fox.txt --sample 0 --resume mixed")), mixed);
}

TEST_F(Demo, TrainsOnItsOwnTextByDefault) {
  EXPECT_LT(val_loss(run("--steps 30 --sample 0" + tiny)), val_loss(run("--steps 0 --sample 0" + tiny)) - 0.5);
}

TEST_F(Demo, ResumesBitForBitWithTheSavedOptions) {
  const std::string options = "fox.txt --steps 20 --seed 7 --batch 5" + tiny;
  const std::string whole = run(options + " --save whole");
  run(options + " --save half --save-every 4 --stop-at 9");
  const std::string resumed = run("fox.txt --resume half --save resumed");
  EXPECT_THAT(resumed, HasSubstr("after step 9"));
  EXPECT_TRUE(read_bytes(folder / "whole") == read_bytes(folder / "resumed"));
  EXPECT_EQ(resumed.substr(resumed.find("\n\n")), whole.substr(whole.find("\n\n")));
  EXPECT_THAT(run("fox.txt --resume half --width 64", 1), HasSubstr("half"));
}

TEST_F(Demo, KilledWhileSavingLeavesTheLastCheckpointWhole) {
  const std::string options = "fox.txt --steps 1000000 --sample 0 --width 128 --layers 2 --length 16 --batch 1";
  const pid_t demo = start_child([&] {
    const std::string line = "cd '" + folder.path().string() + "' && exec '" + program_path("warmfuse-train-gpt") +
                             "' " + options + " --save last --save-every 1 >output";
    execl("/bin/sh", "sh", "-c", line.c_str(), nullptr);
  });
  // Frozen, it cannot finish a save between being seen at one and being killed.
  const auto is_frozen_in_a_later_save = [&] {
    int status = 0;
    if (kill(demo, SIGSTOP) != 0 || waitpid(demo, &status, WUNTRACED) != demo || !WIFSTOPPED(status))
      throw std::runtime_error("the demo ended by itself");
    return exists(folder / "last") && std::ranges::any_of(files_in(folder.path()), [&](const auto& file) {
             return file.extension() == ".tmp" && file_size(file) > 0 &&
                    file_size(file) < file_size(folder / "last") / 2;
           });
  };
  while (!is_frozen_in_a_later_save()) {
    kill(demo, SIGCONT);
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
  kill(demo, SIGKILL);
  EXPECT_FALSE(succeeded(demo));

  const int step = std::stoi(load_safetensors(folder / "last").metadata.at("step"));
  const std::string stop = " --stop-at " + std::to_string(step + 1);
  EXPECT_THAT(run("fox.txt --sample 0 --resume last --save last" + stop),
              HasSubstr("after step " + std::to_string(step)));
  run(options + " --save unbroken" + stop);
  EXPECT_TRUE(read_bytes(folder / "last") == read_bytes(folder / "unbroken"));
}

TEST_F(Demo, GivesTheSameBitsOnAnyNumberOfThreads) {
  // Its 192 rows pass a block in tiles on one or two threads, and stage by stage on five.
  for (const std::string threads : {"1", "2", "5"}) {
    environment = "WARMFUSE_NUM_THREADS=" + threads;
    run("fox.txt --steps 3 --sample 0" + tiny + " --save " + threads);
    EXPECT_TRUE(read_bytes(folder / threads) == read_bytes(folder / "1")) << threads;
  }
}

TEST_F(Demo, TakesAnyBytesAndPrintsNoControlCodes) {
  std::string bytes;
  for (int i = 0; i < 1024; ++i) bytes += static_cast<char>(i);
  write_bytes(folder / "bytes", bytes);
  const std::string output = run("bytes --steps 2" + tiny);
  EXPECT_NEAR(val_loss(output), std::log(256), 0.5);
  EXPECT_EQ(output.find_first_of(std::string("\0\033\xff", 3)), std::string::npos);

  write_bytes(folder / "zeros", std::string(20, '\0'));
  EXPECT_EQ(val_loss(run("zeros --steps 2" + tiny)), 0);
}

TEST_F(Demo, ReadsATextHoweverItWasSaved) {
  const std::string clean = read_bytes(folder / "fox.txt");
  const auto respelled = [&](const std::string& before, const std::string& after, const std::string& line_end) {
    std::string text;
    for (const char c : clean) text.append(before).append(c == '\n' ? line_end : std::string(1, c)).append(after);
    return text;
  };
  const std::string options = " --steps 2 --sample 0" + tiny;
  run("fox.txt --save clean" + options);
  for (const std::string& text : {"\xEF\xBB\xBF" + respelled("", "", "\r\n"), respelled("", "", "\r")}) {
    write_bytes(folder / "other.txt", text);
    run("other.txt --save other" + options);
    EXPECT_TRUE(read_bytes(folder / "other") == read_bytes(folder / "clean"));
  }
  const std::string zero(1, '\0');
  const std::string zeros(3, '\0');
  for (const std::string& text :
       {"\xFF\xFE" + respelled("", zero, "\n"), "\xFE\xFF" + respelled(zero, "", "\n"), respelled("", zero, "\n"),
        respelled(zero, "", "\n"), respelled("", zeros, "\n"), respelled(zeros, "", "\n")}) {
    write_bytes(folder / "other.txt", text);
    EXPECT_THAT(run("other.txt" + options, 1), HasSubstr("it is in UTF-16 or UTF-32"));
  }
}

TEST_F(Demo, ResumesOnlyOnTheAlphabetThatItLearnt) {
  run("fox.txt --steps 0 --sample 0 --save untrained" + tiny);
  std::string text = read_bytes(folder / "fox.txt");
  std::ranges::reverse(text);
  write_bytes(folder / "same.txt", text);
  std::ranges::replace(text, 'q', 'Q');
  write_bytes(folder / "other.txt", text);
  EXPECT_THAT(run("same.txt --sample 0 --resume untrained"), HasSubstr("after step 0"));
  EXPECT_THAT(run("other.txt --resume untrained", 1), HasSubstr("trained on a text of another alphabet"));
}

TEST_F(Demo, RefusesAtTheStartASaveThatWouldFail) {
  std::filesystem::create_directory(folder / "runs");
  std::filesystem::create_symlink("gone/model", folder / "link");
  for (const auto& [path, cause] : {std::pair("runs/", "name a file"),
                                    {"runs", "name a file"},
                                    {"new/", "name a file"},
                                    {"''", "name a file"},
                                    {"missing/model", "there is no folder missing"},
                                    {"link", "there is no folder gone"},
                                    {"./fox.txt", "that would replace the text"}}) {
    EXPECT_THAT(run("fox.txt --steps 1 --save " + std::string(path), 1),
                ::testing::AllOf(HasSubstr(cause), Not(HasSubstr("training"))));
  }
}

TEST_F(Demo, ExplainsBadFilesAndOptions) {
  write_bytes(folder / "short", std::string(71, 'a'));
  EXPECT_THAT(run("missing", 1), HasSubstr("cannot read missing: No such file"));
  EXPECT_THAT(run(".", 1), HasSubstr("cannot read .: it is a folder"));
  EXPECT_THAT(run("short", 1), HasSubstr("too short: it has 71 bytes, and sequences of 64 need 72"));
  EXPECT_THAT(run("fox.txt --resume short", 1), HasSubstr("short"));
  save_safetensors(folder / "weights", {});
  EXPECT_THAT(run("fox.txt --resume weights", 1), HasSubstr("cannot resume weights: it was not written by --save"));
  EXPECT_THAT(run("fox.txt --heads 5", 1), HasSubstr("a width of 128 does not split into 5 heads"));
}

struct Example {
  const char* program;
  /// Its last line is this word and a number, which must be between these.
  const char* figure;
  double least;
  double most;
};

void PrintTo(const Example& example, std::ostream* stream) { *stream << example.figure; }

class DynamicExample : public Command, public ::testing::WithParamInterface<Example> {
 protected:
  DynamicExample() : Command(GetParam().program) {}
};
INSTANTIATE_TEST_SUITE_P(, DynamicExample,
                         ::testing::Values(Example{"warmfuse-tree-lstm", "accuracy", 0.95, 1},
                                           Example{"warmfuse-mixture-of-experts", "unexplained_variance", 0, 0.1},
                                           Example{"warmfuse-physics-informed", "max_error", 0, 0.02},
                                           Example{"warmfuse-resnet", "directions_found", 0.9, 1}),
                         ::testing::PrintToStringParamName());

TEST_P(DynamicExample, Learns) {
  const double figure = last_figure(run(""), GetParam().figure);
  EXPECT_GE(figure, GetParam().least);
  EXPECT_LE(figure, GetParam().most);
}

class Bench : public Command {
 protected:
  Bench() : Command("warmfuse-bench") {}
};

TEST_F(Bench, PrintsThePeersFigures) {
  for (const std::string capture : {"once", "always", "eager"}) {
    const Json row = Json::parse(run("--set 'sizes=[3, 5, 2]' mlp --seconds 0 --capture " + capture));
    EXPECT_EQ(row.at("system"), "warmfuse");
    EXPECT_EQ(row.at("workload"), "mlp");
    for (const char* figure : {"first_step_ms", "step_ms", "peak_rss_mb"}) EXPECT_GT(row.at(figure), 0) << figure;
  }
  EXPECT_GT(Json::parse(run("ragged --set width=16 --set layers=1 --set batch=2")).at("total_ms"), 0);
}

TEST_F(Bench, LoadedFileGivesPyTorchsLosses) {
  const std::string path = source_path("tests/golden/gpt.safetensors");
  const auto losses = Json::parse(run("--load '" + path + "'")).at("losses").get<std::vector<double>>();
  EXPECT_TRUE(all_close(losses, load_safetensors(path).at("losses").to_vector<double>(), default_tolerance));
}

TEST_F(Bench, MixedPrecisionStaysCloseToPyTorchsFloat32) {
  const std::string path = source_path("tests/golden/gpt.safetensors");
  const auto expected = load_safetensors(path).at("losses").to_vector<double>();
  for (const char* cpu : {"native", "emulate-bf16"}) {
    environment = std::string("WARMFUSE_CPU=") + cpu;
    const auto losses = Json::parse(run("--dtype bf16 --load '" + path + "'")).at("losses").get<std::vector<double>>();
    EXPECT_TRUE(all_close(losses, expected, 0x1p-8)) << cpu;
    EXPECT_FALSE(all_close(losses, expected, 1e-6)) << cpu;
  }
}

TEST_F(Bench, ASecondProcessCompilesNothingEvenAtOtherSizes) {
  environment = "WARMFUSE_CACHE_DIR=\"$PWD/cache\"";
  const auto compiled = [&](const std::string& change) {
    return Json::parse(run("gpt-small --seconds 0 " + change)).at("kernels_compiled").get<int>();
  };
  EXPECT_GT(compiled(""), 0);
  for (const char* change : {"", "--set batch=11", "--set time=48", "--set lr=0.0003"}) {
    EXPECT_EQ(compiled(change), 0) << change;
  }
}

// A recurrence's chain runs in tiles or stage by stage, and weight gradients are cut along their depth or not.
TEST_F(Bench, GivesTheSameBitsOnAnyNumberOfThreads) {
  for (const std::string workload : {"lstm --set width=24 --set time=5", "pinn --set points=1500"}) {
    const auto loss_on = [&](const std::string& threads) {
      environment = "WARMFUSE_NUM_THREADS=" + threads;
      return Json::parse(run(workload + " --seconds 0")).at("last_loss").get<double>();
    };
    const double alone = loss_on("1");
    for (const char* threads : {"2", "3", "7"}) EXPECT_EQ(loss_on(threads), alone) << workload << " on " << threads;
  }
}

TEST_F(Bench, ExplainsBadArguments) {
  EXPECT_THAT(run("mlp --set width=3", 1), HasSubstr("--set width=3: needs KEY=VALUE"));
  EXPECT_THAT(run("mlp --set batch=-1", 1), HasSubstr("batch must be a positive integer, got -1"));
  EXPECT_THAT(run("mlp --set 'sizes=[4]'", 1), HasSubstr("sizes must list two or more"));
  EXPECT_THAT(run("--load missing", 1), HasSubstr("missing"));
}

}  // namespace
}  // namespace warmfuse::test
