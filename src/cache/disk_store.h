#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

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
  /// `name` is for people who list the entries.
  void store(const Key& key, std::string_view bytes, std::string_view name = {}) const;

  // The rest is for upkeep. It sees only files that are named as this class names them.

  const std::filesystem::path& folder() const { return folder_; }
  /// Why nothing would be loaded from the folder; empty if something would, or if it does not exist yet.
  std::string refusal() const;

  struct Listing {
    std::filesystem::path path;
    Key key;
    /// False for the temporary file of a writer, alive or dead.
    bool is_entry = true;
    std::chrono::system_clock::time_point used;
    std::int64_t bytes = 0;  ///< In whole disk blocks, as most entries are smaller than one.
  };
  /// The most recently used first.
  std::vector<Listing> list() const;

  struct Inspection {
    std::string name;
    std::string fault;  ///< Why it would not be loaded; empty if it would.
  };
  /// Reads an entry as `load` does, without counting that as a use.
  Inspection inspect(const Listing& entry) const;

  struct Removal {
    std::int64_t files = 0;
    std::int64_t bytes = 0;
    std::string failure;  ///< About the first file that would not go.
  };
  /// Deletes the least recently used entries until the rest fit the limit, those unused for `max_idle`, and what dead
  /// writers have left. `store` calls this about once for each sixteenth of the limit that is written.
  Removal prune(std::optional<std::chrono::seconds> max_idle = {}) const;
  static Removal remove(const std::vector<Listing>& files);

 private:
  std::filesystem::path path_of(const Key& key) const;
  void warn_once(std::string_view message) const;

  std::filesystem::path folder_;
  std::int64_t limit_;
  mutable std::atomic<bool> warned_ = false;
};

}  // namespace warmfuse::cache
