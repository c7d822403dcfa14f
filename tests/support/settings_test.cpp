#include "support/settings.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <map>

#include "warmfuse/error.h"

namespace warmfuse {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::StartsWith;
using ::testing::ThrowsMessage;

/// Starts from an environment without settings, and puts the real one back afterwards.
class Environment : public ::testing::Test {
 protected:
  void SetUp() override {
    for (const char* name :
         {"HOME", "XDG_CACHE_HOME", "WARMFUSE_CACHE_DIR", "WARMFUSE_NUM_THREADS", "WARMFUSE_CPU",
          "WARMFUSE_CORE_CACHE_MB", "WARMFUSE_CHECK", "WARMFUSE_VERIFY", "WARMFUSE_DISABLE_PASSES", "WARMFUSE_LOG"}) {
      const char* value = std::getenv(name);
      saved_[name] = value != nullptr ? std::optional<std::string>(value) : std::nullopt;
      unsetenv(name);
    }
  }
  void TearDown() override {
    for (const auto& [name, value] : saved_) value ? setenv(name.c_str(), value->c_str(), 1) : unsetenv(name.c_str());
  }
  static void set(const char* name, const char* value) { setenv(name, value, 1); }

 private:
  std::map<std::string, std::optional<std::string>> saved_;
};

TEST_F(Environment, UnsetAndEmptyVariablesGiveTheDefaults) {
  set("WARMFUSE_NUM_THREADS", "");
  set("WARMFUSE_CPU", "");
  const Settings read = read_settings();
  EXPECT_TRUE(read.cache_dir.empty());
  EXPECT_EQ(read.num_threads, std::nullopt);
  EXPECT_EQ(read.cpu, "native");
  EXPECT_EQ(read.core_cache_bytes, Settings().core_cache_bytes);
  EXPECT_FALSE(read.check || read.verify);
  EXPECT_TRUE(read.disable_passes.empty() && read.log_topics.empty());
}

TEST_F(Environment, EachVariableIsRead) {
  set("WARMFUSE_NUM_THREADS", "12");
  set("WARMFUSE_CPU", "avx2");
  set("WARMFUSE_CORE_CACHE_MB", "5000");
  set("WARMFUSE_CHECK", "1");
  set("WARMFUSE_VERIFY", "0");
  set("WARMFUSE_DISABLE_PASSES", "one, two,,three,");
  set("WARMFUSE_LOG", "cache,all");
  const Settings read = read_settings();
  EXPECT_EQ(read.num_threads, 12);
  EXPECT_EQ(read.cpu, "avx2");
  EXPECT_EQ(read.core_cache_bytes, std::int64_t{5000} << 20);
  EXPECT_TRUE(read.check);
  EXPECT_FALSE(read.verify);
  EXPECT_THAT(read.disable_passes, ElementsAre("one", "two", "three"));
  EXPECT_THAT(read.log_topics, ElementsAre("cache", "all"));
}

TEST_F(Environment, TheCacheFolderFollowsXdg) {
  set("HOME", "/home/ada");
  EXPECT_EQ(read_settings().cache_dir, "/home/ada/.cache/warmfuse");
  set("XDG_CACHE_HOME", "relative");
  EXPECT_EQ(read_settings().cache_dir, "/home/ada/.cache/warmfuse");
  set("XDG_CACHE_HOME", "/var/cache");
  EXPECT_EQ(read_settings().cache_dir, "/var/cache/warmfuse");
  set("WARMFUSE_CACHE_DIR", "kernels");
  EXPECT_EQ(read_settings().cache_dir, "kernels");
}

TEST_F(Environment, AMalformedValueNamesItsVariable) {
  for (const auto& [name, value] : {std::pair("WARMFUSE_NUM_THREADS", "0"),
                                    {"WARMFUSE_NUM_THREADS", "2x"},
                                    {"WARMFUSE_NUM_THREADS", "99999999999999999999"},
                                    {"WARMFUSE_CORE_CACHE_MB", "-1"},
                                    {"WARMFUSE_CPU", "z80"},
                                    {"WARMFUSE_CHECK", "yes"},
                                    {"WARMFUSE_LOG", "caches"}}) {
    set(name, value);
    EXPECT_THAT(read_settings, ThrowsMessage<Error>(AllOf(StartsWith(name), HasSubstr(value))));
    unsetenv(name);
  }
}

}  // namespace
}  // namespace warmfuse
