#pragma once

#include <sys/stat.h>

#include <filesystem>
#include <string>
#include <string_view>

#include "cache/key.h"
#include "support/file.h"

// The file format of the disk store.
namespace warmfuse::cache {

/// Whether no user but this one and root can change a file or folder.
bool only_we_can_write(const struct stat& status);

struct Entry {
  std::string name = {};
  std::string payload = {};
  /// Why it must not be used; empty if it may.
  std::string fault = {};
};

/// Both throw a std::system_error if the system does.
Entry read_entry(const File& file, const Key& key);
void write_entry(const std::filesystem::path& path, const Key& key, std::string_view name, std::string_view payload);

}  // namespace warmfuse::cache
