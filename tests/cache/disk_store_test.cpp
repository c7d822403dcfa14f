#include "cache/disk_store.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <chrono>
#include <cstdlib>

#include "child_process.h"
#include "temporary_folder.h"

namespace warmfuse::cache {
namespace {

namespace fs = std::filesystem;
using ::testing::HasSubstr;
using ::testing::MatchesRegex;

constexpr uid_t nobody = 65534;
constexpr std::int64_t block = 4096;

Key key(int number) { return Hasher().add(number).finish(); }
std::string payload(int number) { return std::string(100 + number % 1000, static_cast<char>(number)); }

auto is_one_warning() { return MatchesRegex("warmfuse: warning: [^\n]*\n"); }

std::string messages_of(const std::function<void()>& action) {
  ::testing::internal::CaptureStderr();
  action();
  return ::testing::internal::GetCapturedStderr();
}

void make_older(const fs::path& path, int hours) {
  fs::last_write_time(path, fs::file_time_type::clock::now() - std::chrono::hours(hours));
}

class Disk : public ::testing::Test {
 protected:
  fs::path entry(int number) const { return folder / (to_string(key(number)) + ".wfc"); }

  /// Checks that three stores and loads all come to nothing, with one warning between them.
  static void expect_one_warning_and_no_hits(const DiskStore& from) {
    const auto use = [&] {
      for (const int number : {1, 2, 3}) {
        from.store(key(number), std::string(2 * block, 'x'));
        EXPECT_EQ(from.load(key(number)), std::nullopt);
      }
    };
    EXPECT_THAT(messages_of(use), is_one_warning());
  }

  TemporaryFolder root;
  fs::path folder = root / "deep" / "cache";
  DiskStore store{folder};
};

TEST_F(Disk, AnotherStoreFindsWhatWasStored) {
  EXPECT_EQ(store.load(key(0)), std::nullopt);
  EXPECT_FALSE(fs::exists(folder));
  store.store(key(0), payload(0));
  store.store(key(1), "");
  EXPECT_EQ(DiskStore(folder).load(key(0)), payload(0));
  EXPECT_EQ(DiskStore(folder).load(key(1)), "");
  EXPECT_EQ(DiskStore(folder).load(key(2)), std::nullopt);
}

TEST_F(Disk, AnEmptyPathStoresNothingInSilence) {
  const DiskStore none({});
  EXPECT_EQ(messages_of([&] { none.store(key(1), "text"); }), "");
  EXPECT_EQ(none.load(key(1)), std::nullopt);
}

TEST_F(Disk, FoldersAndEntriesArePrivate) {
  const mode_t previous = umask(0);
  store.store(key(1), payload(1));
  umask(previous);
  EXPECT_EQ(fs::status(folder).permissions(), fs::perms::owner_all);
  EXPECT_EQ(fs::status(entry(1)).permissions(), fs::perms::owner_read | fs::perms::owner_write);
}

TEST_F(Disk, AnyDamageIsAMissUntilTheNextStore) {
  store.store(key(1), payload(1));
  const std::string whole = read_bytes(entry(1));
  std::vector<std::string> damaged = {whole + "x"};
  for (std::size_t at = 0; at < whole.size(); ++at) {
    damaged.push_back(whole.substr(0, at));
    damaged.emplace_back(whole)[at] ^= 0x40;
  }
  for (const std::string& bytes : damaged) {
    write_bytes(entry(1), bytes);
    EXPECT_EQ(store.load(key(1)), std::nullopt);
  }
  store.store(key(1), payload(1));
  EXPECT_EQ(store.load(key(1)), payload(1));
}

TEST(DiskLog, DamageIsLoggedWithItsReason) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");  // A fresh process, which has not read the settings yet.
  const auto load_damaged = [] {
    setenv("WARMFUSE_LOG", "cache", 1);
    const TemporaryFolder folder;
    const DiskStore store(folder.path());
    store.store(key(1), payload(1));
    fs::resize_file(files_in(folder.path()).at(0), 0);
    return store.load(key(1)).has_value() ? 1 : 0;
  };
  EXPECT_EXIT(std::exit(load_damaged()), ::testing::ExitedWithCode(0), HasSubstr(".wfc: it is cut short\n"));
}

TEST_F(Disk, AnEntryUnderAnotherNameIsAMiss) {
  store.store(key(1), payload(1));
  fs::copy_file(entry(1), entry(2));
  EXPECT_EQ(store.load(key(2)), std::nullopt);
}

TEST_F(Disk, WhatIsNotAFileIsAMiss) {
  store.store(key(1), payload(1));
  fs::create_directory(entry(2));
  ASSERT_EQ(mkfifo(entry(3).c_str(), 0600), 0);
  EXPECT_EQ(store.load(key(2)), std::nullopt);
  EXPECT_EQ(store.load(key(3)), std::nullopt);
}

TEST_F(Disk, AFolderThatOthersCanWriteIsNotUsed) {
  store.store(key(1), payload(1));
  for (const fs::perms open : {fs::perms::group_write, fs::perms::others_write}) {
    fs::permissions(folder, fs::perms::owner_all | open);
    expect_one_warning_and_no_hits(DiskStore(folder));
  }
  EXPECT_EQ(files_in(folder).size(), 1U);
}

TEST_F(Disk, AnEntryThatOthersCanWriteIsAMiss) {
  store.store(key(1), payload(1));
  fs::permissions(entry(1), fs::perms::others_write, fs::perm_options::add);
  EXPECT_EQ(store.load(key(1)), std::nullopt);
}

TEST_F(Disk, WhatAnotherUserOwnsIsNotUsed) {
  store.store(key(1), payload(1));
  if (geteuid() != 0 || chown(entry(1).c_str(), nobody, nobody) != 0) GTEST_SKIP() << "only root gives files away";
  EXPECT_EQ(store.load(key(1)), std::nullopt);
  store.store(key(1), payload(1));
  ASSERT_EQ(chown(folder.c_str(), nobody, nobody), 0);
  expect_one_warning_and_no_hits(store);
}

TEST_F(Disk, AReadOnlyCacheStillHits) {
  store.store(key(0), payload(0));
  make_older(entry(0), 100);
  fs::permissions(entry(0), fs::perms{0444});
  for (const fs::path& path : {folder, folder.parent_path(), root.path()}) fs::permissions(path, fs::perms{0555});
  const pid_t child = start_child([&] {
    ASSERT_TRUE(geteuid() != 0 || setuid(nobody) == 0);  // Permissions do not stop root.
    expect_one_warning_and_no_hits(store);
    EXPECT_EQ(store.load(key(0)), payload(0));
  });
  EXPECT_TRUE(succeeded(child));
  for (const fs::path& path : {folder, folder.parent_path(), root.path()}) fs::permissions(path, fs::perms::owner_all);
}

TEST_F(Disk, AFolderThatCannotBeMadeIsOneWarning) {
  write_bytes(folder.parent_path(), "a file in the way");
  expect_one_warning_and_no_hits(store);
}

TEST_F(Disk, AFullDiskIsOneWarningAndLeavesNothing) {
  EXPECT_TRUE(passes_in_child([&] {
    limit_file_size(block);
    expect_one_warning_and_no_hits(store);
  }));
  EXPECT_TRUE(files_in(folder).empty());
}

TEST_F(Disk, PruningEvictsTheLeastRecentlyUsed) {
  for (int number = 0; number < 5; ++number) {
    store.store(key(number), payload(number));
    make_older(entry(number), 100 - number);
  }
  EXPECT_EQ(store.load(key(0)), payload(0));
  DiskStore(folder, 3 * block).prune();
  EXPECT_THAT(files_in(folder), ::testing::UnorderedElementsAre(entry(0), entry(3), entry(4)));
}

TEST_F(Disk, PruningSparesOtherFilesAndLiveWriters) {
  store.store(key(1), payload(1));
  const std::string name = to_string(key(2));
  const std::vector<fs::path> old = {folder / "notes.txt", folder / "notes.wfc", folder / name,
                                     folder / (name + ".tmp")};
  for (const fs::path& path : old) {
    write_bytes(path, "text");
    make_older(path, 100);
  }
  const fs::path live = folder / (name + ".wfc.1-1.tmp");
  const fs::path abandoned = folder / (name + ".wfc.2-2.tmp");
  write_bytes(live, "half");
  write_bytes(abandoned, "half");
  make_older(abandoned, 2);

  DiskStore(folder, 0).prune();
  EXPECT_THAT(files_in(folder), ::testing::UnorderedElementsAre(old[0], old[1], old[2], old[3], live));
}

TEST_F(Disk, ShortLivedStoresKeepTheFolderNearItsLimit) {
  constexpr int limit = 128;
  for (int number = 0; number < 1000; ++number) DiskStore(folder, limit * block).store(key(number), payload(number));
  EXPECT_GE(std::ssize(files_in(folder)), limit);
  EXPECT_LE(std::ssize(files_in(folder)), limit + limit / 4);
}

TEST_F(Disk, ProcessesShareItWhileOneIsKilledAndTheFolderIsCleared) {
  const auto use = [&](int rounds) {
    for (int i = 0; i < rounds; ++i) {
      const int number = i % 10;
      EXPECT_EQ(store.load(key(number)).value_or(payload(number)), payload(number));
      store.store(key(number), payload(number));
    }
  };
  const pid_t victim = start_child([&] { use(1 << 30); });
  ASSERT_GT(victim, 0);
  std::vector<pid_t> survivors(15);
  for (pid_t& child : survivors) child = start_child([&] { use(100); });
  kill(victim, SIGKILL);
  std::error_code ignored;
  fs::remove_all(folder, ignored);

  EXPECT_FALSE(succeeded(victim));
  for (const pid_t child : survivors) EXPECT_TRUE(succeeded(child));
  use(10);
  EXPECT_EQ(store.load(key(9)), payload(9));
}

}  // namespace
}  // namespace warmfuse::cache
