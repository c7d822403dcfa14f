// `warmfuse cache` and `warmfuse info`.

#include <gmock/gmock.h>

#include <chrono>

#include "cache/disk_store.h"
#include "command.h"

namespace warmfuse::test {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::ContainsRegex;
using ::testing::HasSubstr;
using ::testing::UnorderedElementsAre;

/// A cache of four entries, each a day older than the one before.
class CacheCommand : public Command {
 protected:
  CacheCommand() : Command("warmfuse") {
    environment = "WARMFUSE_CACHE_DIR=cache";
    for (int age = 0; age < 4; ++age) {
      cache::DiskStore(folder / "cache").store(key(age), "code", "kernel_" + std::to_string(age));
      fs::last_write_time(entry(age), fs::file_time_type::clock::now() - std::chrono::days(age));
    }
  }

  static cache::Key key(int age) { return cache::Hasher().add(age).finish(); }
  fs::path entry(int age) const { return folder / "cache" / (to_string(key(age)) + ".wfc"); }
};

TEST_F(CacheCommand, DescribesTheCacheWithoutUsingIt) {
  const auto oldest = fs::last_write_time(entry(3));
  EXPECT_THAT(run("cache stats"), AllOf(HasSubstr("(writable)"), HasSubstr("4 entries, 16.0 KiB of 256 MiB")));
  EXPECT_THAT(run("cache list"), ContainsRegex(to_string(key(0)) + "  kernel_0\n.*kernel_1\n.*kernel_2\n.*kernel_3\n"));
  EXPECT_EQ(run("cache verify"), "4 entries checked, 0 unusable\n");
  EXPECT_EQ(fs::last_write_time(entry(3)), oldest);
  EXPECT_THAT(run("info"), ContainsRegex("LLVM [0-9]+.*\nprocessor .*\nGPU .*4 entries.*WARMFUSE_CACHE_DIR=cache\n"));
}

TEST_F(CacheCommand, VerifyNamesEachFaultAndRemovesOnlyWhenAsked) {
  write_bytes(entry(1), read_bytes(entry(1)).replace(60, 1, "!"));
  fs::resize_file(entry(2), 5);
  EXPECT_THAT(run("cache verify", 1), AllOf(HasSubstr(entry(1).filename().string() + ": its checksum is wrong"),
                                            HasSubstr("it is cut short"), HasSubstr("4 entries checked, 2 unusable")));
  EXPECT_EQ(files_in(folder / "cache").size(), 4U);
  run("cache verify --remove");
  EXPECT_THAT(files_in(folder / "cache"), UnorderedElementsAre(entry(0), entry(3)));

  fs::permissions(folder / "cache", fs::perms::group_write, fs::perm_options::add);
  EXPECT_THAT(run("cache verify", 1), HasSubstr("nothing is loaded from"));
  EXPECT_THAT(run("cache stats"), HasSubstr("(not used: another user"));
}

TEST_F(CacheCommand, PrunesByAgeAndBySize) {
  EXPECT_THAT(run("cache prune"), HasSubstr("deleted 0 files"));
  environment += " WARMFUSE_DISK_CACHE_MB=0";
  EXPECT_THAT(run("cache prune --max-days 2.5"), HasSubstr("deleted 1 file, 4.00 KiB; left: 3 entries"));
  run("cache prune --max-mb 0.008");
  EXPECT_THAT(files_in(folder / "cache"), UnorderedElementsAre(entry(0), entry(1)));
  for (const char* size : {"-1", "nan", "1GB"}) {
    EXPECT_THAT(run(std::string("cache prune --max-mb ") + size, 105), HasSubstr("expected a number"));
  }
}

TEST_F(CacheCommand, ClearDeletesOnlyItsOwnFiles) {
  const std::string name = entry(9).string();
  const std::vector<fs::path> others = {folder / "cache/notes.wfc", name + ".backup", name + ".mine.tmp",
                                        entry(8) / entry(9).filename(), folder / "outside"};
  for (const fs::path& path : others) write_bytes(path, "precious");
  fs::create_symlink(folder / "outside", entry(7));
  write_bytes(name + ".1a-2b.tmp", "half");

  EXPECT_THAT(run("cache clear"), HasSubstr("deleted 6 files"));
  EXPECT_THAT(files_in(folder / "cache"), UnorderedElementsAre(others[0], others[1], others[2], entry(8)));
  for (const fs::path& path : others) EXPECT_EQ(read_bytes(path), "precious");
}

TEST_F(CacheCommand, ExplainsAFolderThatIsNotThere) {
  EXPECT_THAT(run("cache clear --dir typo", 1), HasSubstr("cannot read the folder typo: No such file"));
  environment = "WARMFUSE_CACHE_DIR=new";
  EXPECT_THAT(run("cache stats"), AllOf(HasSubstr("(not made yet)"), HasSubstr("0 entries")));
  EXPECT_FALSE(fs::exists(folder / "new"));
  environment = "WARMFUSE_CACHE_DIR= XDG_CACHE_HOME= HOME=";
  EXPECT_THAT(run("cache list", 1), HasSubstr("there is no cache folder"));
  EXPECT_THAT(run("info"), HasSubstr("there is no cache folder"));
}

}  // namespace
}  // namespace warmfuse::test
