#pragma once

#include <sys/stat.h>

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string_view>

namespace warmfuse {

/// An open file. A failure is a std::system_error, for the caller to put in its own terms.
class File {
 public:
  /// `flags` and `mode` are those of open(2).
  File(const std::filesystem::path& path, int flags, mode_t mode = 0);
  /// Opens `name` inside an open folder.
  File(const File& folder, const std::filesystem::path& name, int flags);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  struct stat status() const;
  /// Fills all of `bytes`, from `offset` on.
  void read(std::int64_t offset, std::span<std::byte> bytes) const;
  /// Appends all of `bytes`.
  void write(std::span<const std::byte> bytes) const;
  void write_at(std::int64_t offset, std::span<const std::byte> bytes) const;
  void resize(std::int64_t bytes) const;
  /// Takes the advisory lock until the file is closed, without waiting. False if somebody else holds it.
  bool try_lock() const noexcept;
  /// Gives it up, even if a forked child has the file open.
  void unlock() const noexcept;
  /// Waits until what was written is on the disk.
  void sync() const;
  /// Sets the modification time to now, if this user may.
  void touch() const noexcept;
  /// Takes the owner, the group and the permissions of another file, as far as this user may.
  void take_access_of(const struct stat& other) const noexcept;

 private:
  int descriptor_;
};

/// Where a write to `path` would go, which need not exist yet. It throws if that may not be written.
std::filesystem::path writable_target(std::filesystem::path path);

/// A file that appears whole or not at all. It is written as `<path>.<unique>.tmp`, and removed unless published.
class PendingFile {
 public:
  /// For a file of the user's, which ends as if it had been written in place: links are followed, a file that may not
  /// be written is refused, and the new one has the owner and the permissions of the old.
  explicit PendingFile(const std::filesystem::path& path);
  /// For a file of our own, which takes the place of whatever has the name, even of a link.
  PendingFile(std::filesystem::path path, mode_t mode);
  PendingFile(const PendingFile&) = delete;
  PendingFile& operator=(const PendingFile&) = delete;
  ~PendingFile();

  void write(std::span<const std::byte> bytes) const { file_.write(bytes); }
  void write_at(std::int64_t offset, std::span<const std::byte> bytes) const { file_.write_at(offset, bytes); }
  /// Removes the temporary files for the same path that nobody has written since this process started: their writers
  /// were killed.
  void remove_abandoned() const noexcept;
  /// Replaces whatever `path` held, in one step.
  void publish();
  /// The same, and waits until the contents and the name would survive a power cut.
  void publish_durably();

  /// Whether `suffix` is what a temporary file's name has after `path`.
  static bool is_temporary_suffix(std::string_view suffix);

 private:
  std::filesystem::path path_;
  std::filesystem::path temporary_;
  File file_;
  bool published_ = false;
};

}  // namespace warmfuse
