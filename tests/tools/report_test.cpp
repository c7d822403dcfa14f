// `warmfuse profile`, on traces whose figures can be worked out by hand and on real ones.

#include <fmt/format.h>
#include <gmock/gmock.h>

#include <algorithm>

#include "command.h"
#include "tools/profile/trace.h"

namespace warmfuse::test {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;

std::string span(std::string_view category, std::string_view name, int start, int duration, std::string_view args = "",
                 int thread = 1) {
  return fmt::format(R"({{"ph":"X","pid":9,"tid":{},"cat":"{}","name":"{}","ts":{},"dur":{},"args":{{{}}}}},)", thread,
                     category, name, start, duration, args);
}

std::string matmul(std::string_view module, int start, int duration) {
  return span("instruction", "matmul", start, duration,
              fmt::format(R"("module":"{}","role":"forward","shapes":"f32[{}]","flops":3000000,"bytes":600000)", module,
                          duration));
}

/// Two calls of 1 ms and 0.5 ms, half a millisecond apart. A worker compiles beside the first.
std::string sample_events() {
  return span("compile", "kernel", 100, 400) + span("compile", "other", 100, 400, "", 2) +
         R"({"ph":"i","pid":9,"tid":1,"cat":"cache","name":"miss","ts":500,)"
         R"("args":{"function":"step","reason":"first call","ms":0.4,"kernels_compiled":2,"kernels_loaded":0}},)" +
         matmul("net.0.up", 600, 300) + span("call", "step", 0, 1000) + matmul("net.1.up", 1500, 100) +
         matmul("net.1.up", 1600, 200) + span("call", "step", 1500, 500) +
         R"({"ph":"C","pid":9,"name":"heap","ts":10,"args":{"value":4096}},)"
         R"({"ph":"C","pid":9,"name":"heap","ts":20,"args":{"value":512}})";
}

class Profile : public Command {
 protected:
  Profile() : Command("warmfuse") { write_bytes(folder / "t.json", R"({"traceEvents":[)" + sample_events() + "]}"); }

  /// With single spaces between cells.
  std::string profile(const std::string& arguments, int status = 0, const std::string& command = "profile") const {
    std::string text = run(command + " " + arguments, status);
    text.erase(std::ranges::unique(text, [](char a, char b) { return a == ' ' && b == ' '; }).begin(), text.end());
    return text;
  }
  std::string profile_of(std::string_view contents, int status = 0) const {
    write_bytes(folder / "other.json", contents);
    return profile("other.json", status);
  }
};

TEST_F(Profile, AddsUpTimeRatesAndMisses) {
  const std::string text = profile("t.json");
  for (const char* line :
       {"2.00 ms traced: 0 hits, 1 miss, 2 kernels compiled.", "1.50 ms is spent in warmfuse, and 66.7% of that",
        " 1.50 ms 2 500 µs 1.00 ms 1 step\n", " 600 µs 30.0% running kernels\n", " 400 µs 20.0% compiling kernels\n",
        " 500 µs 25.0% your code, between calls\n", " 400 µs 0.000 s 2 0 step first call\n",
        " 600 µs 100.0% 3 200 µs 15.0 3.00 forward matmul net.*.up f32[300] +2\n",
        " 300 µs 50.0% 1 300 µs 10.0 2.00 net.0.up\n", " 300 µs 50.0% 2 150 µs 20.0 4.00 net.1.up\n",
        " 4.00 KiB 512 B heap\n"}) {
    EXPECT_THAT(text, HasSubstr(line));
  }
}

TEST_F(Profile, OptionsGroupAndNarrow) {
  EXPECT_THAT(profile("t.json --merge-layers"), HasSubstr(" 3 200 µs 15.0 3.00 net.*.up\n"));
  EXPECT_THAT(profile("t.json --by-shape"), HasSubstr(" 1 100 µs 30.0 6.00 forward matmul net.*.up f32[100]\n"));
  EXPECT_THAT(profile("t.json --depth 2"), HasSubstr(" 4.00 net.1\n"));
  EXPECT_THAT(profile("t.json --top 1"), AllOf(HasSubstr("net.0.up\n and 1 more"), Not(HasSubstr("net.1"))));
  EXPECT_THAT(profile("t.json --from 0.0002"),
              AllOf(HasSubstr(" 500 µs 1 500 µs 500 µs 0 step\n"), Not(HasSubstr("Misses"))));
  EXPECT_THAT(profile("t.json t.json"), HasSubstr(" 3.00 ms 4 500 µs 1.00 ms 2 step\n"));
  EXPECT_THAT(profile("t.json --from 9", 1), HasSubstr("lasts only 0.002 seconds"));
}

TEST_F(Profile, DividesAChainAmongItsModulesByFlops) {
  const std::string chain =
      span("instruction", "matmul", 0, 800, R"("module":"b","flops":8000,"flops in a":2000,"flops in b":5000)");
  const std::string text = profile_of("[" + chain + "{}]");
  for (const char* line : {" 500 µs 62.5% 1 500 µs 0.01 - b\n", " 200 µs 25.0% 1 200 µs 0.01 - a\n",
                           " 100 µs 12.5% 1 100 µs 0.01 - (top level)\n", " matmul b +2\n"}) {
    EXPECT_THAT(text, HasSubstr(line));
  }
}

TEST_F(Profile, FollowsAFunctionsOpsFromRecordingToRunning) {
  std::string events = "[";
  for (const int at : {0, 1000}) {
    events += span("call", "step", at, 1000) + span("record", "record", at, 200) + span("call", "inner", at + 10, 50) +
              span("record", "record", at + 10, 50) + span("build", "build core", at + 200, 500) +
              span("pass", "batch_examples", at + 200, 100) + span("pass", "fold", at + 400, 100) +
              span("pass", "not batched", at + 350, 0, R"("op":"argsort","module":"m","reason":"why","count":4)") +
              span("pass", "batches", at + 360, 0, R"("ops":70,"refusal":"too few")") +
              span("pass", "loop", at + 370, 0, R"("ops":9,"refusal":"its turns are large")") +
              span("run", "run core", at + 700, 300, R"("ops_recorded":800,"ops_launched":30)") +
              matmul("m", at + 700, 250);
  }
  EXPECT_THAT(profile_of(events + "{}]"),
              AllOf(HasSubstr(" 800 30 200 µs 100 µs 400 µs - 300 µs step\n"), HasSubstr(" 8 step argsort m why\n"),
                    HasSubstr(" 140 step all too few\n"), Not(HasSubstr("its turns"))));
}

TEST_F(Profile, ComparesAStepOfTwoTraces) {
  write_bytes(folder / "b.json", "[" + span("user", "epoch", 0, 900) + span("call", "step", 0, 900) +
                                     matmul("net.0.up", 0, 600) + matmul("head", 600, 100) + "{}]");
  const std::string text = profile("t.json b.json", 0, "diff");
  for (const char* line :
       {"A is t.json: 1.00 ms for each of 2 calls of step.", "B is b.json: 900 µs for each of 1 call of step.",
        " 300 µs 700 µs +400 µs 2.33 running kernels\n", " 200 µs - -200 µs - compiling kernels\n",
        " 150 µs 600 µs +450 µs 4.00 net.0.up\n 150 µs - -150 µs - net.1.up\n - 100 µs +100 µs - head\n",
        " 300 µs 600 µs +300 µs 2.00 forward matmul net.*.up\n"}) {
    EXPECT_THAT(text, HasSubstr(line));
  }
  EXPECT_THAT(profile("b.json b.json --per epoch", 0, "diff"), HasSubstr("for each of 1 call of epoch"));
  EXPECT_THAT(profile("b.json t.json --per epoch", 1, "diff"),
              HasSubstr("t.json has no function or span named 'epoch'"));
  EXPECT_THAT(profile("t.json missing.json", 1, "diff"), HasSubstr("cannot read missing.json"));
}

TEST_F(Profile, ReadsEachFormOfTheFormat) {
  const std::string expected = profile("t.json");
  EXPECT_EQ(profile("- <t.json"), expected);
  EXPECT_THAT(profile_of("[" + span("Compile", "x", 5, 5) + sample_events() + "]"),
              HasSubstr("unknown categories count as your code: 'Compile'"));
  EXPECT_EQ(profile_of("\xef\xbb\xbf [\r\n" + sample_events() + "]\r\n"), expected);
  EXPECT_THAT(profile_of("[" + sample_events() + R"(,{"ph":"X","na)"),
              AllOf(HasSubstr("other.json is cut short"), HasSubstr(expected.substr(expected.find("\nCalls")))));
}

TEST_F(Profile, NamesWhatIsWrongWithAFile) {
  EXPECT_THAT(profile("missing.json", 1), HasSubstr("cannot read missing.json: No such file"));
  EXPECT_THAT(profile(".", 1), HasSubstr("Is a directory"));
  for (const auto& [contents, message] : std::vector<std::pair<std::string, const char*>>{
           {"", "other.json is empty"},
           {"\x1f\x8b", "is compressed"},
           {"\xff\xfe{", "not UTF-8"},
           {"loss,step\n", "not a Chrome trace"},
           {R"({"a":[{"ph":"X"}]})", "no list of traceEvents"},
           {"[]", "holds no events"},
           {"[" + sample_events() + "\n;{}]", "at line 2"},
           {"[" + sample_events() + "][" + sample_events() + "]", "not a Chrome trace"},
           {std::string(100'000, '['), "nested too deeply"},
           {R"([{"ph":"X","name":"a","ts":1}])", R"(the event 'a' has no "dur")"},
           {R"([{"ph":"X","ts":1e99,"dur":1}])", "not a time in microseconds"},
           {R"([{"ph":"X","cat":"cpu_op","ts":1,"dur":1}])", "no calls or kernels of warmfuse"}}) {
    EXPECT_THAT(profile_of(contents, 1), HasSubstr(message));
  }
}

TEST_F(Profile, NamesStayTextOnTheTerminalAndInThePage) {
  write_bytes(folder / "<b>.json",
              "[" + span("call", R"(</script><!--<img src=x>\u001b[2J\n)", 0, 5) + sample_events() + "]");
  EXPECT_THAT(profile("'<b>.json' --html odd.html"), HasSubstr(R"(</script><!--<img src=x>\x1b[2J\x0a)"));
  profile("t.json --html plain.html");
  const std::string page = read_bytes(folder / "odd.html");
  EXPECT_THAT(page, HasSubstr(R"(\u003c/script>\u003c!--\u003cimg src=x>)"));
  EXPECT_EQ(std::ranges::count(page, '<'), std::ranges::count(read_bytes(folder / "plain.html"), '<'));
  for (const char* outside : {"://", "innerHTML"}) EXPECT_THAT(page, Not(HasSubstr(outside)));
}

TEST_F(Profile, ALongTracesPageIsBoundedAndKeepsItsMisses) {
  std::string trace = "[";
  for (int i = 0; i < 200'000; ++i) trace += span("run", "r", 3000 + 2 * i, 1);
  write_bytes(folder / "long.json", trace + sample_events() + "]");
  profile("long.json --html long.html");
  const std::string page = read_bytes(folder / "long.html");
  EXPECT_LT(page.size(), 2'000'000U);
  EXPECT_TRUE(page.find(R"({"category":"cache","name":"miss")") != std::string::npos);
}

TEST_F(Profile, ThePageNeverReplacesATrace) {
  const std::string before = read_bytes(folder / "t.json");
  std::filesystem::create_symlink("t.json", folder / "link");
  EXPECT_THAT(profile("t.json --html link", 1), HasSubstr("would replace the trace"));
  EXPECT_THAT(profile("--html t.json other.json", 1), HasSubstr("not a name for a page"));
  EXPECT_THAT(profile("t.json --html missing/page.html", 1), HasSubstr("cannot write missing/page.html"));
  EXPECT_EQ(read_bytes(folder / "t.json"), before);
}

TEST_F(Profile, ATraceOfGptSmallHasEachStepsWorkInItsInstructions) {
  environment = "WARMFUSE_TRACE=gpt.json WARMFUSE_NUM_THREADS=2 WARMFUSE_DEVICE=cpu";
  run_program("warmfuse-bench", "gpt-small --seconds 0");
  const std::vector<std::filesystem::path> paths = {folder / "gpt.json"};
  const tools::Trace trace = tools::read_traces(paths);
  std::vector<double> flops;
  for (const tools::Track& track : trace.tracks) {
    bool in_step = false;
    for (const tools::Slice& slice : track.slices) {
      const tools::Subject& subject = trace.subject(slice);
      if (slice.depth == 0) in_step = subject.name == "train_step";
      if (in_step && slice.depth == 0) flops.push_back(0);
      if (in_step && subject.category == "instruction") flops.back() += subject.number("flops");
    }
  }
  // For each of 12 x 64 tokens, the forward and the backward take 6 FLOPs for each weight of a block's matrices.
  constexpr double in_blocks = 12.0 * 64 * 6 * (4 * 12 * 128 * 128);
  ASSERT_GE(flops.size(), 9U);
  EXPECT_THAT(flops, ::testing::Each(AllOf(flops[0], ::testing::Gt(in_blocks), ::testing::Lt(1.2 * in_blocks))));
  EXPECT_THAT(profile("gpt.json --merge-layers"), AllOf(HasSubstr(" blocks.*.qkv\n"), HasSubstr(" (optimizer)\n")));
}

}  // namespace
}  // namespace warmfuse::test
