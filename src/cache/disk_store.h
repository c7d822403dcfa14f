#pragma once

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "cache/key.h"

namespace warmfuse::cache {

/// Versioned, checksummed blobs in a folder that processes share without locks. No fault of the disk is an error:
/// a damaged entry is a miss, and a failed write is one warning. Thread-safe.
///
/// Entries hold machine code, so the folder is made private, and nothing is loaded from a folder or a file that
/// a user other than this one or root could have written.
class DiskStore {
 public:
  static constexpr std::int64_t default_limit = std::int64_t{256} << 20;

  /// An empty path stores nothing. The entries take about `limit` bytes at most.
  explicit DiskStore(std::filesystem::path folder, std::int64_t limit = default_limit);

  std::optional<std::string> load(const Key& key) const;
  void store(const Key& key, std::string_view bytes) const;

  /// Deletes the least recently used entries until the rest fit the limit, and leaves other files alone.
  /// `store` calls this about once for each sixteenth of the limit that is written.
  void prune() const;

 private:
  std::filesystem::path path_of(const Key& key) const;
  bool folder_is_trusted() const;
  void warn_once(std::string_view message) const;

  std::filesystem::path folder_;
  std::int64_t limit_;
  mutable std::atomic<bool> warned_ = false;
};

}  // namespace warmfuse::cache
