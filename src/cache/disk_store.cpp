#include "cache/disk_store.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <ctime>
#include <span>
#include <system_error>
#include <utility>
#include <vector>

#include "support/file.h"
#include "support/log.h"

namespace warmfuse::cache {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view extension = ".wfc";
constexpr std::array<char, 8> file_magic = {'w', 'a', 'r', 'm', 'f', 'u', 's', 'e'};
constexpr std::uint64_t format_version = 1;

// A hit renews an entry's age only this often, so that a warm start writes nothing.
constexpr std::time_t renewal_seconds = 3600;
// No live writer keeps a temporary file for this long.
constexpr std::time_t abandoned_seconds = 3600;

/// The start of an entry's file. The payload follows.
struct Header {
  std::array<char, 8> magic = file_magic;
  std::uint64_t version = format_version;
  Key key;
  std::uint64_t size = 0;
  Key checksum;
};
static_assert(std::has_unique_object_representations_v<Header>);

struct Listing {
  fs::path path;
  std::pair<std::time_t, std::int64_t> modified;  ///< Seconds and nanoseconds.
  std::int64_t bytes;
};

/// Most entries are smaller than a disk block, so the limit counts whole blocks.
std::int64_t footprint(std::int64_t file_size) {
  constexpr std::int64_t block = 4096;
  return (file_size + block - 1) / block * block;
}

bool only_we_can_write(const struct stat& status) {
  return (status.st_uid == geteuid() || status.st_uid == 0) && (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
}

/// Whether `name` is that of an entry, or of the temporary file of one.
bool is_ours(std::string_view name) {
  constexpr std::size_t key_digits = 32;
  if (name.find_first_not_of("0123456789abcdef") != key_digits) return false;
  name.remove_prefix(key_digits);
  return name == extension || (name.starts_with(extension) && name.ends_with(".tmp"));
}

void make_private_folders(const fs::path& folder) {
  fs::path prefix;
  for (const fs::path& part : folder) {
    prefix /= part;
    if (fs::exists(prefix)) continue;
    if (::mkdir(prefix.c_str(), S_IRWXU) != 0 && errno != EEXIST) {
      throw std::system_error(errno, std::generic_category());
    }
  }
}

std::nullopt_t reject(const fs::path& path, std::string_view reason) {
  log(Topic::Cache, fmt::format("ignoring the disk entry {}: {}", path.string(), reason));
  return std::nullopt;
}

std::optional<std::string> read_entry(const fs::path& path, const Key& key) {
  const File file(path, O_RDONLY | O_NONBLOCK);  // Opening a pipe would otherwise wait for a writer.
  const struct stat status = file.status();
  if (!S_ISREG(status.st_mode)) return reject(path, "it is not a file");
  if (!only_we_can_write(status)) return reject(path, "another user owns it or can write it");

  Header header;
  if (std::cmp_less(status.st_size, sizeof header)) return reject(path, "it is cut short");
  file.read(0, std::as_writable_bytes(std::span(&header, 1)));
  if (header.magic != file_magic || header.version != format_version) return reject(path, "its format is unknown");
  if (header.key != key) return reject(path, "it holds another key");
  if (header.size != status.st_size - sizeof header) return reject(path, "its size is wrong");

  std::string payload(header.size, '\0');
  file.read(sizeof header, std::as_writable_bytes(std::span(payload)));
  if (hash_bytes(payload) != header.checksum) return reject(path, "its checksum is wrong");
  if (status.st_mtime < std::time(nullptr) - renewal_seconds) file.touch();
  return payload;
}

// There is no fsync: the checksum catches what a power cut leaves.
void write_entry(const fs::path& path, const Key& key, std::string_view payload) {
  const Header header = {.key = key, .size = payload.size(), .checksum = hash_bytes(payload)};
  try {
    PendingFile file(path, S_IRUSR | S_IWUSR);
    file.write(std::as_bytes(std::span(&header, 1)));
    file.write(std::as_bytes(std::span(payload)));
    file.publish();
  } catch (const std::system_error& error) {
    if (error.code() != std::errc::no_such_file_or_directory) throw;
    log(Topic::Cache, fmt::format("dropping the disk entry {}: the cache was cleared meanwhile", path.string()));
  }
}

std::vector<Listing> list_our_files(const fs::path& folder) {
  std::vector<Listing> files;
  std::error_code error;
  for (fs::directory_iterator it(folder, error), end; !error && it != end; it.increment(error)) {
    const fs::path& path = it->path();
    struct stat status = {};
    if (!is_ours(path.filename().native()) || ::lstat(path.c_str(), &status) != 0 || !S_ISREG(status.st_mode)) continue;
    files.push_back({.path = path,
                     .modified = {status.st_mtim.tv_sec, status.st_mtim.tv_nsec},
                     .bytes = footprint(status.st_size)});
  }
  return files;
}

}  // namespace

DiskStore::DiskStore(fs::path folder, std::int64_t limit) : folder_(std::move(folder)), limit_(limit) {
  std::error_code error;
  if (!folder_.empty()) folder_ = fs::absolute(folder_, error);  // The process may change its directory later.
}

std::optional<std::string> DiskStore::load(const Key& key) const {
  if (!folder_is_trusted()) return std::nullopt;
  const fs::path path = path_of(key);
  if (std::error_code error; !fs::exists(path, error)) return std::nullopt;
  try {
    return read_entry(path, key);
  } catch (const std::system_error& error) {
    return reject(path, error.code().message());
  }
}

void DiskStore::store(const Key& key, std::string_view bytes) const {
  if (folder_.empty()) return;
  try {
    make_private_folders(folder_);  // Each time, since the cache may be cleared at any moment.
    if (!folder_is_trusted()) return;
    write_entry(path_of(key), key, bytes);
  } catch (const std::system_error& error) {
    warn_once(fmt::format("cannot write to the cache folder {}: {}; set WARMFUSE_CACHE_DIR to keep compiled kernels",
                          folder_.string(), error.code().message()));
    return;
  }
  // Listing the folder is slow, so few stores do it. Keys are uniform, so they can draw the lots, and short-lived
  // processes take their turn with no shared counter.
  const auto interval = static_cast<std::uint64_t>(std::max<std::int64_t>(limit_ / 16, 1));
  if (std::cmp_less(key.low % interval, footprint(std::ssize(bytes) + std::int64_t{sizeof(Header)}))) prune();
}

void DiskStore::prune() const {
  if (!folder_is_trusted()) return;
  std::vector<Listing> files = list_our_files(folder_);
  std::ranges::sort(files, std::greater(), &Listing::modified);
  const std::time_t abandoned_before = std::time(nullptr) - abandoned_seconds;
  std::int64_t total = 0;
  int removed = 0;
  for (const Listing& file : files) {
    const bool is_entry = file.path.extension() == extension;
    if (is_entry) total += file.bytes;
    const bool unwanted = is_entry ? total > limit_ : file.modified.first < abandoned_before;
    if (unwanted && ::unlink(file.path.c_str()) == 0) ++removed;
  }
  if (removed > 0) log(Topic::Cache, fmt::format("removed {} old files from {}", removed, folder_.string()));
}

fs::path DiskStore::path_of(const Key& key) const { return folder_ / to_string(key).append(extension); }

bool DiskStore::folder_is_trusted() const {
  struct stat status = {};
  if (::stat(folder_.c_str(), &status) != 0) return false;
  if (only_we_can_write(status)) return true;
  warn_once(
      fmt::format("not using the cache folder {}: another user owns it or can write to it; make it private "
                  "(chmod 700) or set WARMFUSE_CACHE_DIR",
                  folder_.string()));
  return false;
}

void DiskStore::warn_once(std::string_view message) const {
  if (!warned_.exchange(true)) warn(message);
}

}  // namespace warmfuse::cache
