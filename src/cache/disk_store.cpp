#include "cache/disk_store.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <ctime>
#include <system_error>
#include <utility>

#include "cache/disk_entry.h"
#include "support/arithmetic.h"
#include "support/log.h"

namespace warmfuse::cache {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::system_clock;

constexpr std::string_view extension = ".wfc";
constexpr std::string_view untrusted = "another user owns it or can write to it";
constexpr std::int64_t block_bytes = 4096;

// A hit renews an entry's age only this often, so that a warm start writes nothing.
constexpr std::time_t renewal_seconds = 3600;
// No live writer keeps a temporary file for this long.
constexpr std::chrono::hours abandoned_after(1);

// Opening a pipe would otherwise wait for a writer.
constexpr int read_flags = O_RDONLY | O_NONBLOCK;

/// The key in the name of an entry, or of the temporary file of one.
std::optional<Key> key_in(std::string_view name) {
  constexpr std::size_t half = 16;
  if (name.find_first_not_of("0123456789abcdef") != 2 * half) return std::nullopt;
  const std::string_view rest = name.substr(2 * half);
  if (!rest.starts_with(extension)) return std::nullopt;
  if (rest != extension && !PendingFile::is_temporary_suffix(rest.substr(extension.size()))) return std::nullopt;
  const auto word_at = [&](std::size_t start) {
    return std::stoull(std::string(name.substr(start, half)), nullptr, 16);
  };
  return Key{.low = word_at(half), .high = word_at(0)};
}

void make_private_folders(const fs::path& folder) {
  fs::path prefix;
  for (const fs::path& part : folder) {
    prefix /= part;
    if (fs::exists(prefix)) continue;
    const int error = ::mkdir(prefix.c_str(), S_IRWXU) == 0 ? 0 : errno;
    // Another process may have made it first. A link that leads nowhere is in the way for good.
    if (error != 0 && (error != EEXIST || fs::is_symlink(prefix)))
      throw std::system_error(error, std::generic_category());
  }
}

bool is_absent(const std::system_error& error) {
  return error.code() == std::errc::no_such_file_or_directory || error.code() == std::errc::not_a_directory;
}

std::string refusal_warning(const fs::path& folder) {
  return fmt::format("not using the cache folder {}: {}; make it private (chmod 700) or set WARMFUSE_CACHE_DIR",
                     folder.string(), untrusted);
}

}  // namespace

DiskStore::DiskStore(fs::path folder, std::int64_t limit) : folder_(std::move(folder)), limit_(limit) {
  std::error_code error;
  if (!folder_.empty()) folder_ = fs::absolute(folder_, error);  // The process may change its directory later.
}

std::optional<std::string> DiskStore::load(const Key& key) const {
  const fs::path path = path_of(key);
  Entry entry;
  try {
    // The entry comes from the very folder that was checked, whatever is renamed meanwhile.
    const File folder(folder_, O_PATH | O_DIRECTORY);
    if (!only_we_can_write(folder.status())) {
      warn_once(refusal_warning(folder_));
      return std::nullopt;
    }
    const File file(folder, path.filename(), read_flags);
    entry = read_entry(file, key);
    if (entry.fault.empty()) {
      if (file.status().st_mtime < std::time(nullptr) - renewal_seconds) file.touch();
      return std::move(entry.payload);
    }
  } catch (const std::system_error& error) {
    if (is_absent(error)) return std::nullopt;
    entry.fault = error.code().message();
  }
  log(Topic::Cache, fmt::format("ignoring the disk entry {}: {}", path.string(), entry.fault));
  return std::nullopt;
}

void DiskStore::store(const Key& key, std::string_view bytes, std::string_view name) const {
  if (folder_.empty()) return;
  bool made_folder = false;
  try {
    make_private_folders(folder_);  // Each time, since the cache may be cleared at any moment.
    made_folder = true;
    if (refusal() == untrusted) return warn_once(refusal_warning(folder_));
    write_entry(path_of(key), key, name, bytes);
  } catch (const std::system_error& error) {
    if (made_folder && error.code() == std::errc::no_such_file_or_directory) {
      log(Topic::Cache, fmt::format("dropping the disk entry {}: the cache was cleared meanwhile", to_string(key)));
    } else {
      warn_once(fmt::format("cannot write to the cache folder {}: {}; set WARMFUSE_CACHE_DIR to keep compiled kernels",
                            folder_.string(), error.code().message()));
    }
    return;
  }
  // Listing the folder is slow, so few stores do it. Keys are uniform, so they can draw the lots, and short-lived
  // processes take their turn with no shared counter.
  const auto interval = static_cast<std::uint64_t>(std::max<std::int64_t>(limit_ / 16, 1));
  if (std::cmp_less(key.low % interval, round_up(std::ssize(bytes) + 1, block_bytes))) {
    const std::int64_t removed = prune().files;
    if (removed > 0) log(Topic::Cache, fmt::format("removed {} old files from {}", removed, folder_.string()));
  }
}

std::string DiskStore::refusal() const {
  try {
    return only_we_can_write(File(folder_, O_PATH | O_DIRECTORY).status()) ? "" : std::string(untrusted);
  } catch (const std::system_error& error) {
    return error.code() == std::errc::no_such_file_or_directory ? "" : error.code().message();
  }
}

std::vector<DiskStore::Listing> DiskStore::list() const {
  std::vector<Listing> files;
  std::error_code error;
  for (fs::directory_iterator it(folder_, error), end; !error && it != end; it.increment(error)) {
    const fs::path& path = it->path();
    const std::optional<Key> key = key_in(path.filename().native());
    struct stat status = {};
    if (!key || ::stat(path.c_str(), &status) != 0 || !S_ISREG(status.st_mode)) continue;
    files.push_back(
        {.path = path,
         .key = *key,
         .is_entry = path.extension() == extension,
         .used = Clock::from_time_t(status.st_mtim.tv_sec) + std::chrono::nanoseconds(status.st_mtim.tv_nsec),
         .bytes = round_up(status.st_size, block_bytes)});
  }
  std::ranges::sort(files, std::greater(), &Listing::used);
  return files;
}

DiskStore::Inspection DiskStore::inspect(const Listing& entry) const {
  try {
    Entry read = read_entry(File(path_of(entry.key), read_flags), entry.key);
    return {.name = std::move(read.name), .fault = std::move(read.fault)};
  } catch (const std::system_error& error) {
    // Another process may have evicted it since it was listed.
    return {.name = {}, .fault = is_absent(error) ? "" : error.code().message()};
  }
}

DiskStore::Removal DiskStore::prune(std::optional<std::chrono::seconds> max_idle) const {
  const Clock::time_point now = Clock::now();
  std::int64_t kept_bytes = 0;
  std::vector<Listing> unwanted;
  for (Listing& file : list()) {
    const auto idle = std::chrono::duration_cast<std::chrono::seconds>(now - file.used);
    const bool too_old = file.is_entry ? max_idle && idle >= *max_idle : idle > abandoned_after;
    if (file.is_entry && !too_old) kept_bytes += file.bytes;
    if (too_old || (file.is_entry && kept_bytes > limit_)) unwanted.push_back(std::move(file));
  }
  return remove(unwanted);
}

DiskStore::Removal DiskStore::remove(const std::vector<Listing>& files) {
  Removal removal;
  for (const Listing& file : files) {
    if (::unlink(file.path.c_str()) == 0) {
      ++removal.files;
      removal.bytes += file.bytes;
    } else if (const int error = errno; error != ENOENT && removal.failure.empty()) {
      removal.failure = fmt::format("cannot delete {}: {}", file.path.string(), std::generic_category().message(error));
    }
  }
  return removal;
}

fs::path DiskStore::path_of(const Key& key) const { return folder_ / to_string(key).append(extension); }

void DiskStore::warn_once(std::string_view message) const {
  if (!warned_.exchange(true)) warn(message);
}

}  // namespace warmfuse::cache
