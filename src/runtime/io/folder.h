#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "runtime/io/safetensors_index.h"
#include "support/file.h"

namespace warmfuse::checkpoints {

/// Where the shards of one save go, as the first member of a team tells the others.
struct SaveSite {
  std::uint64_t save = 0;
  /// Whether there is no folder yet. It is then made under another name.
  bool is_new = false;

  std::filesystem::path folder(const std::filesystem::path& path) const;
  std::string shard_name(int member) const;
};

/// A save to a folder, which shows the old checkpoint until it shows the whole new one. Each save has shards of new
/// names, and ends by replacing the index. Shards that the index does not list are removed before and after.
class PendingFolder {
 public:
  /// Waits for any other save to `path`, which ends in a name, and makes an empty shard for each member.
  PendingFolder(std::filesystem::path path, int members);
  PendingFolder(const PendingFolder&) = delete;
  PendingFolder& operator=(const PendingFolder&) = delete;
  ~PendingFolder() { release(); }

  const SaveSite& site() const { return site_; }
  /// Once the shards are on the disk.
  void publish(const safetensors::Index& index);

 private:
  bool try_lock();
  void release() noexcept;
  void remove_unlisted() const noexcept;

  std::filesystem::path path_;
  SaveSite site_;
  std::optional<File> lock_;
};

}  // namespace warmfuse::checkpoints
