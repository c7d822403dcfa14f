#include "support/log.h"

#include <gtest/gtest.h>

#include <cstdlib>

namespace warmfuse {
namespace {

// Settings are read once, so each case runs in a fresh process.
void expect_output(const char* topics, const char* expected) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto write_all_kinds = [&] {
    setenv("WARMFUSE_LOG", topics, 1);
    log(Topic::Cache, "a");
    log(Topic::Passes, "b");
    log(Topic::Kernels, "{c}");
    log(Topic::Cache, "e", LogLevel::Debug);
    warn("d");
    std::exit(0);
  };
  EXPECT_EXIT(write_all_kinds(), ::testing::ExitedWithCode(0), ::testing::Eq(expected));
}

TEST(Log, OnlyWarningsShowByDefault) { expect_output("", "warmfuse: warning: d\n"); }

TEST(Log, ATopicShowsItsOwnLines) { expect_output("passes", "warmfuse: passes: b\nwarmfuse: warning: d\n"); }

TEST(Log, AllShowsEveryTopic) {
  expect_output("all", "warmfuse: cache: a\nwarmfuse: passes: b\nwarmfuse: kernels: {c}\nwarmfuse: warning: d\n");
}

TEST(Log, ANameCannotForgeALineOrMoveTheCursor) {
  ::testing::internal::CaptureStderr();
  warn("a\033[31m\nb");
  EXPECT_EQ(::testing::internal::GetCapturedStderr(), "warmfuse: warning: a\\x1b[31m\\x0ab\n");
}

TEST(Log, ErrorSilencesWarnings) { expect_output("error", ""); }

TEST(Log, ATopicsLevelGoesBeforeTheGeneralOne) {
  for (const char* items : {"cache=debug,passes=warning,info", "info,cache=debug,passes=warning"}) {
    expect_output(items, "warmfuse: cache: a\nwarmfuse: kernels: {c}\nwarmfuse: cache: e\nwarmfuse: warning: d\n");
  }
}

}  // namespace
}  // namespace warmfuse
