#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "cache/key.h"

namespace warmfuse::cache {

/// Versioned, checksummed blobs in a folder that processes share without locks. No fault of the disk is an error:
/// a damaged entry is a miss, and a failed write is one warning. Thread-safe.
class DiskStore {
 public:
  /// An empty path stores nothing.
  explicit DiskStore(std::filesystem::path folder);

  std::optional<std::string> load(const Key& key) const;
  void store(const Key& key, std::string_view bytes) const;

 private:
  std::filesystem::path folder_;
};

}  // namespace warmfuse::cache
