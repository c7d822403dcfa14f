// What a trace says, as a JSON library that warmfuse's writer does not use reads it.

#include <gmock/gmock.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <thread>

#include "child_process.h"
#include "modes.h"
#include "support/trace.h"
#include "temporary_folder.h"

namespace warmfuse::test {
namespace {

using Json = nlohmann::json;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsSupersetOf;
using ::testing::MatchesRegex;

class Events {
 public:
  explicit Events(const std::filesystem::path& path) : file_(Json::parse(read_bytes(path))) {}

  std::string ending() const { return file_.at("otherData").at("end"); }
  /// Those whose `field` is `value`, in order of time.
  std::vector<Json> with(const char* field, std::string_view value) const {
    std::vector<Json> found;
    for (const Json& event : file_.at("traceEvents")) {
      if (event.value(field, "") == value) found.push_back(event);
    }
    std::ranges::stable_sort(found, {}, [](const Json& event) { return event.value("ts", 0.0); });
    return found;
  }
  std::vector<std::string> names(std::string_view category) const {
    std::vector<std::string> found;
    for (const Json& event : with("cat", category)) found.push_back(event.at("name"));
    return found;
  }

 private:
  Json file_;
};

bool lies_in(const Json& inner, const Json& outer) {
  const auto end = [](const Json& event) { return event.at("ts").get<double>() + event.value("dur", 0.0); };
  return inner.at("tid") == outer.at("tid") && inner.at("ts") >= outer.at("ts") && end(inner) <= end(outer);
}

class Tracing : public ::testing::Test {
 protected:
  void SetUp() override { clear_core_cache(); }

  Events trace_of(const std::function<void()>& body, const ProfilerOptions& options = {}) const {
    Profiler profiler(path, options);
    body();
    profiler.stop();
    return Events(path);
  }

  TemporaryFolder folder;
  std::filesystem::path path = folder / "trace.json";
};

TEST_F(Tracing, AMissShowsItsReasonPassesAndKernelsAndAHitNone) {
  const auto f = jit("scale", [](const Tensor& x) { return tanh(x) * 2; });
  const Tensor small = clone(ones({4}));
  const Tensor large = clone(ones({6}));
  const Events events = trace_of([&] {
    for (const Tensor& x : {small, small, large}) f(x);
  });
  EXPECT_EQ(events.ending(), "finished");
  ASSERT_THAT(events.names("cache"), ElementsAre("miss", "hit", "miss"));
  EXPECT_EQ(events.with("name", "miss")[1]["args"]["reason"], "argument 0 was f32[4], is now f32[6]");
  EXPECT_EQ(events.with("name", "hit")[0]["args"]["core"], events.with("name", "miss")[0]["args"]["core"]);
  EXPECT_THAT(events.names("pass"), IsSupersetOf({"fold", "fuse_loops"}));
  EXPECT_THAT(events.with("name", "disk load").at(0)["args"]["kernel"], MatchesRegex("wf_tanh_mul_[0-9a-f]{8}"));

  const std::vector<Json> calls = events.with("name", "scale");
  ASSERT_EQ(calls.size(), 3U);
  for (const char* category : {"record", "hash", "run", "instruction"}) {
    const std::vector<Json> parts = events.with("cat", category);
    ASSERT_EQ(parts.size(), 3U) << category;
    for (std::size_t i = 0; i < 3; ++i) EXPECT_TRUE(lies_in(parts[i], calls[i])) << category;
  }
  for (const Json& pass : events.with("cat", "pass")) EXPECT_FALSE(lies_in(pass, calls[1]));
}

TEST_F(Tracing, ANewCaptureSaysWhatChanged) {
  nn::Dropout dropout(0.5);
  const auto f = jit("f", [&](const Tensor& x) { return dropout(x) + 1; }, {.capture = Capture::Once});
  const Tensor x = clone(ones({4}));
  const Events events = trace_of([&] {
    f(x);
    f(x);
    dropout.eval();
    f(x);
  });
  ASSERT_THAT(events.names("cache"), ElementsAre("miss", "hit", "capture", "miss"));
  EXPECT_THAT(events.with("name", "capture")[0]["args"]["reason"], HasSubstr("mode"));
}

TEST_F(Tracing, AnInstructionCountsItsWorkEvenIfItsCoreIsOlderThanTheTrace) {
  const auto f = jit([](const Tensor& a, const Tensor& b, const Tensor& bias) { return tanh(matmul(a, b) + bias); });
  const Tensors in = {randn({5, 7}), randn({7, 3}), randn({3})};
  f(in[0], in[1], in[2]);
  const std::vector<Json> found = trace_of([&] { f(in[0], in[1], in[2]); }).with("cat", "instruction");
  ASSERT_EQ(found.size(), 1U);
  const Json& args = found[0]["args"];
  EXPECT_EQ(args["ops"], "matmul add tanh");
  EXPECT_EQ(args["shapes"], "f32[5, 7] f32[7, 3]");
  EXPECT_EQ(args["role"], "forward");
  EXPECT_EQ(args["flops"], 2 * 5 * 7 * 3 + 2 * 5 * 3);
  EXPECT_EQ(args["bytes"], 4 * (5 * 7 + 7 * 3 + 3 + 5 * 3));
  EXPECT_THAT(args["kernels"], HasSubstr("wf_add_tanh_"));
}

TEST_F(Tracing, WorkLeavesOutWhatIsMaskedOrNeverStored) {
  const Tensor q = randn({2, 3, 16, 8});
  const auto attend = jit([](const Tensor& x) { return scaled_dot_product_attention(x, x, x, {.is_causal = true}); });
  const Events events = trace_of([&] {
    attend(q);
    softmax(q, -1);
  });
  EXPECT_EQ(events.with("name", "attention").at(0)["args"]["flops"], 2 * 3 * (16 * 17 / 2) * 2 * (8 + 8));
  EXPECT_EQ(events.with("cat", "instruction").back()["args"]["bytes"], 2 * 4 * q.numel());
}

TEST_F(Tracing, AChainGivesTheFlopsOfEachOfItsModules) {
  constexpr std::int64_t rows = 4096;
  nn::Sequential net;
  net.emplace_back<nn::Linear>(32, 128, false);
  net.emplace_back<nn::Linear>(128, 16, false);
  const auto f = jit([&](const Tensor& x) { return net(x); });
  const Tensor x = randn({rows, 32});
  const Json args = trace_of([&] { f(x); }).with("cat", "instruction").back()["args"];
  EXPECT_EQ(args["module"], "0");
  EXPECT_EQ(args["flops in 0"], 2 * rows * 32 * 128);
  EXPECT_EQ(args["flops in 1"], 2 * rows * 128 * 16);
}

class SharedCores : public Tracing, public ::testing::WithParamInterface<Mode> {};

TEST_P(SharedCores, EachLayerShowsItsOwnPathForwardAndBackward) {
  nn::ModuleList<nn::Linear> layers;
  std::vector<std::function<Tensor(const Tensor&)>> functions;
  functions.reserve(3);
  for (int i = 0; i < 3; ++i) {
    functions.emplace_back(
        in_mode(GetParam(), [layer = &layers.emplace_back(4, 4)](const Tensor& x) { return (*layer)(x); }));
  }
  const Tensor x = randn({2, 4}).requires_grad_();
  const auto step = [&] {
    Tensor y = x * 1;
    for (const auto& function : functions) y = function(y);
    sum(y * y).backward();
  };
  step();
  std::vector<std::string> order;
  for (const Json& event : trace_of(step).with("cat", "instruction")) {
    if (!event["name"].get<std::string>().starts_with("matmul")) continue;
    order.push_back(event["args"].value("role", "") + ' ' + event["args"].value("module", ""));
  }
  order.erase(std::ranges::unique(order).begin(), order.end());
  EXPECT_THAT(order, ElementsAre("forward 0", "forward 1", "forward 2", "backward 2", "backward 1", "backward 0"));
}

INSTANTIATE_TEST_SUITE_P(Each, SharedCores, all_modes(), ::testing::PrintToStringParamName());

TEST_F(Tracing, AnArrowAndALeaseLeadFromAForwardToItsBackward) {
  const auto f = jit("f", [](const Tensor& x) { return sum(tanh(matmul(x, x))); });
  const Tensor x = randn({8, 8}).requires_grad_();
  std::int64_t saved = 0;
  const Events events = trace_of([&] {
    const Tensor y = f(x);
    saved = stats().saved_bytes;
    y.backward({}, true);
    y.backward();
  });
  std::vector<Json> runs = events.with("cat", "run");
  std::erase_if(runs, [](const Json& run) { return run["args"]["function"] != "f"; });
  ASSERT_EQ(runs.size(), 3U);
  const std::vector<Json> ends = events.with("cat", "flow");
  ASSERT_EQ(ends.size(), 2U);
  EXPECT_EQ(ends[0]["id"], ends[1]["id"]);
  EXPECT_TRUE(ends[0]["ph"] == "s" && lies_in(ends[0], runs[0]));
  EXPECT_TRUE(ends[1]["ph"] == "f" && lies_in(ends[1], runs[1]));

  EXPECT_THAT(events.names("autograd"), ElementsAre("lease taken", "backward", "backward", "lease returned"));
  const std::vector<Json> samples = events.with("name", "saved for backward");
  ASSERT_EQ(samples.size(), 2U);
  EXPECT_GT(saved, 0);
  EXPECT_EQ(samples[0]["args"]["value"], saved);
  EXPECT_EQ(samples[1]["args"]["value"], 0);
  EXPECT_GE(events.with("name", "CPU memory in use").at(0)["args"]["value"], saved);
}

TEST_F(Tracing, AnyBytesStayText) {
  const std::vector<std::pair<std::string, std::string>> names = {
      {"say \"hi\"\\\n\t\x01\x7f", "say \"hi\"\\\n\t\x01\x7f"},
      {std::string("a\0b", 3), std::string("a\0b", 3)},
      {"{} é € 😀", "{} é € 😀"},
      {"\xff \xc0\xaf \xed\xa0\x80 \xf4\x90\x80\x80 \xe2\x82",
       R"(\xff \xc0\xaf \xed\xa0\x80 \xf4\x90\x80\x80 \xe2\x82)"}};
  for (const auto& [name, shown] : names) {
    const Events events = trace_of([&] { TraceSpan(name).set(name, name).set("loss", not_a_number).set("step", 7); });
    const Json span = events.with("cat", "user").at(0);
    EXPECT_EQ(span["name"], shown);
    EXPECT_EQ(span["args"], Json({{shown, shown}, {"loss", "nan"}, {"step", 7}}));
  }
}

TEST_F(Tracing, EachThreadAndStreamHasANamedTrack) {
  static bool is_pending = false;
  is_pending = true;
  trace::before_finish([] {
    if (std::exchange(is_pending, false))
      trace::complete(trace::track("stream 1"), trace::Category::User, "late", 1500, 250);
  });
  const Events events = trace_of([] {
    const auto work = [](const char* name) {
      pthread_setname_np(pthread_self(), name);
      for (int i = 0; i < 1000; ++i) const TraceSpan span(name);
    };
    const std::jthread one(work, "one");
    const std::jthread two(work, "two");
  });
  std::map<int, std::string> tracks;
  for (const Json& event : events.with("name", "thread_name")) tracks[event["tid"]] = event["args"]["name"];
  const std::vector<Json> spans = events.with("cat", "user");
  ASSERT_EQ(spans.size(), 2001U);
  for (const Json& span : spans) {
    const std::string name = span["name"];
    EXPECT_EQ(tracks[span["tid"]], name == "late" ? "stream 1" : name);
  }
  EXPECT_EQ(std::pair(spans[0]["ts"].get<double>(), spans[0]["dur"].get<double>()), std::pair(1.5, 0.25));
}

void make_spans(int count) {
  for (int i = 0; i < count; ++i) const TraceSpan span("work");
}

TEST_F(Tracing, AFullTraceIsWholeAndWarnsOnce) {
  constexpr std::int64_t limit = 200'000;
  ::testing::internal::CaptureStderr();
  const Events events = trace_of([] { make_spans(10'000); }, {.max_bytes = limit});
  EXPECT_THAT(::testing::internal::GetCapturedStderr(), MatchesRegex("warmfuse: warning: [^\n]* is full[^\n]*\n"));
  EXPECT_EQ(events.ending(), "full");
  EXPECT_LE(file_size(path), limit);
  EXPECT_GT(file_size(path), limit - 200);
}

TEST_F(Tracing, AFullDiskOrAKillLeavesWholeJson) {
  EXPECT_TRUE(passes_in_child([&] {
    limit_file_size(100'000);
    ::testing::internal::CaptureStderr();
    EXPECT_EQ(trace_of([] { make_spans(10'000); }).ending(), "full");
    EXPECT_THAT(::testing::internal::GetCapturedStderr(), HasSubstr("ends here: File too large"));
  }));
  EXPECT_FALSE(passes_in_child([&] {
    const Profiler profiler(path);
    make_spans(2000);
    raise(SIGKILL);
  }));
  EXPECT_EQ(Events(path).ending(), "unfinished");
  EXPECT_GT(Events(path).names("user").size(), 1000U);  // So memory never held more than the rest.
}

TEST_F(Tracing, AFullTraceIsStillItsWritersOwn) {
  const auto fill_and_start_another = [&] {
    make_spans(10'000);
    EXPECT_NE(Profiler(path).path(), path);
  };
  EXPECT_EQ(trace_of(fill_and_start_another, {.max_bytes = 200'000}).ending(), "full");
}

TEST_F(Tracing, WritersNeverShareAFile) {
  std::string inner_path;
  const Events outer = trace_of([&] {
    make_spans(1);
    EXPECT_TRUE(passes_in_child([] { make_spans(2000); }));
    const Profiler inner(path);
    inner_path = inner.path();
    make_spans(2);
  });
  EXPECT_EQ(outer.names("user").size(), 3U);
  EXPECT_EQ(inner_path, folder / ("trace." + std::to_string(getpid()) + ".json"));
  EXPECT_EQ(Events(inner_path).names("user").size(), 2U);
}

TEST_F(Tracing, AFailedCallStillHasItsSpans) {
  const Tensor x = clone(ones({3}));
  const Events events = trace_of([&] { expect_error([&] { index_select(x, 0, tensor({5})); }, "index_select"); });
  EXPECT_THAT(events.names("instruction"), ::testing::Contains("check"));
}

TEST_F(Tracing, APathThatCannotBeWrittenIsAnError) {
  expect_error([&] { const Profiler profiler(folder / "missing/trace.json"); }, "missing/trace.json: No such file");
  expect_error([&] { const Profiler profiler(folder.path()); }, "Is a directory");
  EXPECT_FALSE(trace::enabled());
}

}  // namespace
}  // namespace warmfuse::test
