#include <fmt/chrono.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "cache/disk_store.h"
#include "support/error.h"
#include "support/settings.h"
#include "support/text.h"
#include "tools/commands.h"
#include "tools/table.h"

namespace warmfuse::tools {
namespace {

namespace fs = std::filesystem;
using cache::DiskStore;
using Listings = std::vector<DiskStore::Listing>;

/// A folder that is missing is an empty cache, unless the user has named it.
DiskStore open_store(const fs::path& named, std::int64_t limit = settings().disk_cache_bytes) {
  const fs::path& folder = named.empty() ? settings().cache_dir : named;
  if (folder.empty()) fail("cache: there is no cache folder, as HOME is not set; set WARMFUSE_CACHE_DIR");
  std::error_code error;
  const fs::directory_iterator entries(folder, error);
  if (error && (error != std::errc::no_such_file_or_directory || !named.empty())) {
    fail("cache: cannot read the folder {}: {}", folder.string(), error.message());
  }
  return DiskStore(folder, limit);
}

Listings entries_of(const DiskStore& store) {
  Listings files = store.list();
  std::erase_if(files, [](const DiskStore::Listing& file) { return !file.is_entry; });
  return files;
}

std::string total_of(const Listings& entries) {
  std::int64_t bytes = 0;
  for (const DiskStore::Listing& entry : entries) bytes += entry.bytes;
  return fmt::format("{}, {}", counted(std::ssize(entries), "entry", "entries"), format_bytes(bytes));
}

std::string last_use(const DiskStore::Listing& entry) {
  return fmt::format("{:%F %R}", fmt::localtime(std::chrono::system_clock::to_time_t(entry.used)));
}

std::string state_of(const DiskStore& store) {
  if (const std::string refusal = store.refusal(); !refusal.empty()) return "not used: " + refusal;
  if (settings().disk_cache_bytes == 0) return "not used: WARMFUSE_DISK_CACHE_MB is 0";
  if (access(store.folder().c_str(), W_OK) == 0) return "writable";
  return errno == ENOENT ? "not made yet" : "read-only";
}

void report(const DiskStore& store, const DiskStore::Removal& removal) {
  fmt::print("deleted {}, {}; left: {}\n", counted(removal.files, "file", "files"), format_bytes(removal.bytes),
             total_of(entries_of(store)));
  if (!removal.failure.empty()) fail("cache: {}", removal.failure);
}

}  // namespace

void cache_stats(const fs::path& folder) {
  const DiskStore store = open_store(folder);
  const Listings entries = entries_of(store);
  fmt::print("cache      {} ({})\n", printable(store.folder().native()), state_of(store));
  fmt::print("size       {} of {}\n", total_of(entries), format_bytes(settings().disk_cache_bytes));
  if (!entries.empty()) fmt::print("last used  {} to {}\n", last_use(entries.back()), last_use(entries.front()));
}

void cache_list(const fs::path& folder) {
  const DiskStore store = open_store(folder);
  Table table = {.title = {}, .columns = {"size", "last used", "key", "kernel"}, .figures = 1};
  for (const DiskStore::Listing& entry : entries_of(store)) {
    const DiskStore::Inspection found = store.inspect(entry);
    table.rows.push_back({format_bytes(entry.bytes), last_use(entry), to_string(entry.key),
                          found.fault.empty() ? found.name : fmt::format("(unusable: {})", found.fault)});
  }
  fmt::print("{}", table.rows.empty() ? "the cache is empty\n" : to_text(table));
}

bool cache_verify(const fs::path& folder, bool remove) {
  const DiskStore store = open_store(folder);
  const Listings entries = entries_of(store);
  Listings unusable;
  for (const DiskStore::Listing& entry : entries) {
    const std::string fault = store.inspect(entry).fault;
    if (fault.empty()) continue;
    fmt::print("{}: {}\n", printable(entry.path.native()), fault);
    unusable.push_back(entry);
  }
  fmt::print("{} checked, {} unusable\n", counted(std::ssize(entries), "entry", "entries"), unusable.size());
  if (remove) report(store, DiskStore::remove(unusable));
  const std::string refusal = store.refusal();
  if (!refusal.empty()) fmt::print("nothing is loaded from {}: {}\n", printable(store.folder().native()), refusal);
  return refusal.empty() && (remove || unusable.empty());
}

void cache_prune(const fs::path& folder, std::optional<double> megabytes, std::optional<double> days) {
  // A setting of 0 turns the cache off, and is no bound to prune to.
  const std::int64_t usual =
      settings().disk_cache_bytes != 0 ? settings().disk_cache_bytes : Settings().disk_cache_bytes;
  const DiskStore store = open_store(folder, megabytes ? static_cast<std::int64_t>(*megabytes * (1 << 20)) : usual);
  std::optional<std::chrono::seconds> max_idle;
  if (days) max_idle.emplace(static_cast<std::int64_t>(*days * 86400));
  report(store, store.prune(max_idle));
}

void cache_clear(const fs::path& folder) {
  const DiskStore store = open_store(folder);
  report(store, DiskStore::remove(store.list()));
}

}  // namespace warmfuse::tools
