// What the variables for looking inside make a real program write.

#include <gmock/gmock.h>

#include "child_process.h"
#include "command.h"
#include "ir/builder.h"
#include "ir/dump.h"
#include "support/dump.h"
#include "support/trace.h"

namespace warmfuse::test {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::ContainsRegex;
using ::testing::HasSubstr;
using ::testing::Not;

class Variables : public Command {
 protected:
  Variables() : Command("warmfuse-bench") {}

  std::string train(const std::string& variables, const std::string& capture = "once", int status = 0) {
    environment = variables;
    return run("mlp --set 'sizes=[3, 2]' --seconds 0 --capture " + capture, status);
  }

  /// The first file in `parent` whose name has `part`.
  static fs::path find(const fs::path& parent, std::string_view part) {
    for (const fs::path& path : files_in(parent)) {
      if (path.filename().string().find(part) != std::string::npos) return path;
    }
    ADD_FAILURE() << parent << " has no " << part;
    return {};
  }
};

TEST_F(Variables, EachRankWritesATraceOfItsOwn) {
  train("WARMFUSE_TRACE=t.json RANK=0");
  train("WARMFUSE_TRACE=t.json RANK=1");
  EXPECT_THAT(read_bytes(folder / "t.json"), AllOf(HasSubstr(R"("rank 0")"), HasSubstr(R"("end":"finished")")));
  EXPECT_THAT(run_program("warmfuse", "profile t.json t.rank1.json"),
              AllOf(HasSubstr("rank 0: CPU memory in use"), HasSubstr("rank 1: CPU memory in use")));
}

TEST_F(Variables, ATraceThatCannotBeWrittenStopsTheProgramAtOnce) {
  EXPECT_THAT(train("WARMFUSE_TRACE=missing/t.json", "once", 1),
              ContainsRegex("WARMFUSE_TRACE: cannot write the trace .*missing/t.json: No such file"));
}

TEST_F(Variables, TheLogHasTheTopicsAskedFor) {
  const std::string log = train("WARMFUSE_LOG=autograd=debug,memory", "eager");
  EXPECT_THAT(log, ContainsRegex("autograd: backward: went through [0-9]+ backward nodes to 2 leaves"));
  EXPECT_THAT(log, AllOf(HasSubstr("autograd: eager: lease taken"), HasSubstr("bytes of workspace")));
  EXPECT_THAT(log, Not(HasSubstr("warmfuse: cache")));
}

TEST_F(Variables, ADumpHasEachStageAndEachKernelEvenWithAWarmCache) {
  train("");
  train("WARMFUSE_DUMP=deep/dump");
  const fs::path step = find(folder / "deep/dump", "train_step-");
  EXPECT_THAT(read_bytes(step / "00-recorded.txt"), HasSubstr("= backward "));
  EXPECT_THAT(read_bytes(find(step, "-expand_gradients.txt")), Not(HasSubstr("= backward ")));
  EXPECT_THAT(read_bytes(find(step, "-instructions.dot")), HasSubstr("subgraph cluster_0"));
  fs::path kernel = find(folder / "deep/dump/kernels", "matmul_tile");
  EXPECT_THAT(read_bytes(kernel.replace_extension("ll")), HasSubstr("define void @warmfuse_kernel"));
  EXPECT_THAT(read_bytes(kernel.replace_extension("s")), HasSubstr("\nwarmfuse_kernel:"));
}

TEST_F(Variables, PerfIsToldEachKernelsName) {
  train("WARMFUSE_PERF_MAP=1 WARMFUSE_TRACE=t.json");
  const std::string trace = read_bytes(folder / "t.json");
  const fs::path map = "/tmp/perf-" + std::to_string(std::stoi(trace.substr(trace.find("\"pid\":") + 6))) + ".map";
  EXPECT_THAT(read_bytes(map), ContainsRegex("[0-9a-f]+ [1-9a-f][0-9a-f]* wf_f32_matmul_tile[a-z0-9_]+\n"));
  fs::remove(map);
}

/// Runs `body` in a fresh process, which has not read the settings yet, with `variable` set to a path in a new folder.
void with_variable(const char* variable, const std::function<void(const fs::path&)>& body, const char* messages) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto in_child = [&] {
    {
      const TemporaryFolder folder;
      setenv(variable, (folder / "out").c_str(), 1);
      body(folder / "out");
    }
    std::exit(::testing::Test::HasFailure() ? EXIT_FAILURE : EXIT_SUCCESS);
  };
  EXPECT_EXIT(in_child(), ::testing::ExitedWithCode(EXIT_SUCCESS), messages);
}

TEST(Fork, AChildWritesATraceBesideItsParents) {
  const auto body = [](const fs::path& path) {
    trace::instant(trace::Category::User, "parent");
    const pid_t child = start_child([] { trace::instant(trace::Category::User, "child"); });
    ASSERT_TRUE(succeeded(child));
    EXPECT_THAT(read_bytes(path.string() + '.' + std::to_string(child)),
                AllOf(HasSubstr(R"("child")"), Not(HasSubstr(R"("parent")")), HasSubstr(R"("finished")")));
    EXPECT_THAT(read_bytes(path), AllOf(Not(HasSubstr(R"("child")")), HasSubstr(R"("unfinished")")));
  };
  with_variable("WARMFUSE_TRACE", body, "");
}

TEST(Fork, SoDoesOneThatIsForkedBeforeTheFirstEvent) {
  const auto body = [](const fs::path& path) {
    const pid_t child = start_child([] { trace::instant(trace::Category::User, "child"); });
    ASSERT_TRUE(succeeded(child));
    trace::instant(trace::Category::User, "parent");
    EXPECT_THAT(read_bytes(path.string() + '.' + std::to_string(child)), HasSubstr(R"("child")"));
  };
  with_variable("WARMFUSE_TRACE", body, "");
}

TEST(Dump, NamesStayInsideTheFolderAndFailuresAreOneWarning) {
  const auto body = [](const fs::path& folder) {
    DumpScope scope("../up", "1");
    scope.next_stage("/root");
    scope.write("txt", "text");
    EXPECT_EQ(read_bytes(folder / "___up-1/00-_root.txt"), "text");
    write_bytes(folder / "kernels", "a file in the way");
    for (const char* name : {"one", "two"}) dump_kernel(name, "s", "text");
  };
  with_variable("WARMFUSE_DUMP", body, "warning: WARMFUSE_DUMP: cannot write [^\n]*one.s: [^\n]*\n$");
}

TEST(Mirror, SeesEachSpanWithNoTraceFile) {
  EXPECT_TRUE(passes_in_child([] {
    static std::string seen;
    trace::mirror_spans({.push = [](const char* name) { seen.append(name).append("("); }, .pop = [] { seen += ')'; }});
    {
      const trace::Span outer(trace::Category::User, "a");
      const trace::Span inner(trace::Category::User, "b");
    }
    EXPECT_EQ(seen, "a(b())");
  }));
}

TEST(Graphviz, AModulesNameStaysText) {
  ir::Builder builder;
  builder.origin.module = ir::intern("a\"]; x [\\N &lt;\n\xff");
  builder.input(DType::Float32, {2}, {1});
  EXPECT_THAT(to_graphviz(builder.program), HasSubstr(R"( in a\"]; x [\\N &amp;lt;\\x0a\\xff", )"));
}

}  // namespace
}  // namespace warmfuse::test
