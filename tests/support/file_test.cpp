#include "support/file.h"

#include <fcntl.h>
#include <gtest/gtest.h>

#include "temporary_folder.h"

namespace warmfuse {
namespace {

std::span<const std::byte> bytes_of(std::string_view text) { return std::as_bytes(std::span(text)); }

TEST(File, ReadsExactlyWhatIsAskedOrThrows) {
  const TemporaryFolder folder;
  write_bytes(folder / "file", "abcdef");
  const File file(folder / "file", O_RDONLY);
  std::string text(3, ' ');
  file.read(2, std::as_writable_bytes(std::span(text)));
  EXPECT_EQ(text, "cde");
  EXPECT_THROW(file.read(4, std::as_writable_bytes(std::span(text))), std::system_error);
  EXPECT_THROW(File(folder / "absent", O_RDONLY), std::system_error);
}

TEST(PendingFile, ReplacesTheOldFileOnlyWhenPublished) {
  const TemporaryFolder folder;
  write_bytes(folder / "file", "old");
  PendingFile file(folder / "file", 0600);
  file.write(bytes_of("new "));
  file.write(bytes_of("text"));
  EXPECT_EQ(read_bytes(folder / "file"), "old");
  file.publish_durably();
  EXPECT_EQ(read_bytes(folder / "file"), "new text");
  EXPECT_EQ(files_in(folder.path()).size(), 1U);
}

TEST(PendingFile, LeavesNothingWhenAbandoned) {
  const TemporaryFolder folder;
  PendingFile(folder / "file", 0600).write(bytes_of("text"));
  EXPECT_TRUE(files_in(folder.path()).empty());
}

}  // namespace
}  // namespace warmfuse
