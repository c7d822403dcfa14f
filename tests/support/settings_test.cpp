#include "support/settings.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <unistd.h>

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
  void SetUp() override { saved_ = take_settings(); }
  void TearDown() override {
    take_settings();
    for (const auto& [name, value] : saved_) set(name.c_str(), value.c_str());
  }
  static void set(const char* name, const char* value) { setenv(name, value, 1); }

 private:
  static std::map<std::string, std::string> take_settings() {
    std::map<std::string, std::string> taken;
    for (char** entry = environ; *entry != nullptr; ++entry) {
      const std::string text = *entry;
      const std::string name = text.substr(0, text.find('='));
      if (name.starts_with("WARMFUSE_") || name.ends_with("HOME")) taken[name] = text.substr(name.size() + 1);
    }
    for (const auto& [name, value] : taken) unsetenv(name.c_str());
    return taken;
  }

  std::map<std::string, std::string> saved_;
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
  EXPECT_TRUE(read.disable_passes.empty() && read.trace_file.empty() && read.dump_dir.empty());
  EXPECT_EQ(read.device, -1);
  EXPECT_TRUE(read.cuda_graphs && read.cuda_epilogues && read.cuda_tensor_cores);
  EXPECT_FALSE(read.cuda_tf32 || read.cuda_sync);
}

TEST_F(Environment, EachVariableIsRead) {
  set("WARMFUSE_NUM_THREADS", "12");
  set("WARMFUSE_CPU", "avx2");
  set("WARMFUSE_CORE_CACHE_MB", "5000");
  set("WARMFUSE_CHECK", "1");
  set("WARMFUSE_VERIFY", "0");
  set("WARMFUSE_DISABLE_PASSES", "one, two,,three,");
  set("WARMFUSE_TRACE", "trace.json");
  set("WARMFUSE_CUDA_GRAPHS", "0");
  set("WARMFUSE_CUDA_TF32", "1");
  const Settings read = read_settings();
  EXPECT_EQ(read.num_threads, 12);
  EXPECT_EQ(read.cpu, "avx2");
  EXPECT_EQ(read.core_cache_bytes, std::int64_t{5000} << 20);
  EXPECT_TRUE(read.check);
  EXPECT_FALSE(read.verify);
  EXPECT_THAT(read.disable_passes, ElementsAre("one", "two", "three"));
  EXPECT_EQ(read.trace_file, std::filesystem::current_path() / "trace.json");
  EXPECT_FALSE(read.cuda_graphs);
  EXPECT_TRUE(read.cuda_tf32);
}

TEST_F(Environment, TheDeviceIsTheCpuOrAnOrdinal) {
  for (const auto& [text, device] : {std::pair("cpu", -1), {"cuda", 0}, {"cuda:0", 0}, {"cuda:3", 3}}) {
    set("WARMFUSE_DEVICE", text);
    EXPECT_EQ(read_settings().device, device) << text;
  }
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
                                    {"WARMFUSE_GUARD_PAGES", "1"},
                                    {"WARMFUSE_DEVICE", "gpu"},
                                    {"WARMFUSE_DEVICE", "cuda:"},
                                    {"WARMFUSE_DEVICE", "cuda:-1"},
                                    {"WARMFUSE_DEVICE", "cuda:128"},
                                    {"WARMFUSE_TRACE_MB", "0"},
                                    {"WARMFUSE_LOG", "cache=loud"},
                                    {"WARMFUSE_LOG", "info=debug"},
                                    {"WARMFUSE_LOG", "caches"}}) {
    set(name, value);
    EXPECT_THAT(read_settings, ThrowsMessage<Error>(AllOf(StartsWith(name), HasSubstr(value))));
    unsetenv(name);
  }
}

}  // namespace
}  // namespace warmfuse
