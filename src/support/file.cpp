#include "support/file.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <system_error>
#include <utility>

namespace warmfuse {
namespace {

/// Repeats a system call that a signal interrupts, and throws if it fails.
template <class Call>
auto checked(const Call& call) {
  while (true) {
    const auto result = call();
    if (result >= 0) return result;
    if (errno != EINTR) throw std::system_error(errno, std::generic_category());
  }
}

/// The system would end the process with SIGXFSZ for a write past `ulimit -f`.
void check_size_limit(std::int64_t offset, std::size_t bytes) {
  rlimit limit = {};
  if (offset >= 0 && getrlimit(RLIMIT_FSIZE, &limit) == 0 && offset + bytes > limit.rlim_cur) {
    throw std::system_error(EFBIG, std::generic_category());
  }
}

const std::filesystem::file_time_type process_start = std::filesystem::file_time_type::clock::now();

std::string temporary_stem(const std::filesystem::path& path) {
  constexpr std::size_t longest = 220;  // Leaves room for the suffix in the 255 bytes of a name.
  return path.filename().string().substr(0, longest);
}

// Thread ids repeat between containers that share a folder, so the time goes in too.
std::filesystem::path temporary_name(std::filesystem::path path) {
  path.replace_filename(temporary_stem(path));
  return path += fmt::format(".{:x}-{:x}.tmp", gettid(), std::chrono::system_clock::now().time_since_epoch().count());
}

}  // namespace

std::filesystem::path writable_target(std::filesystem::path path) {
  // The system follows the links first, so that its rules hold: on loops, and on others' links in a shared folder.
  if (::faccessat(AT_FDCWD, path.c_str(), W_OK, AT_EACCESS) != 0 && errno != ENOENT) {
    throw std::system_error(errno, std::generic_category());
  }
  while (is_symlink(path)) path = path.parent_path() / read_symlink(path);
  return path;
}

File::File(const std::filesystem::path& path, int flags, mode_t mode)
    : descriptor_(checked([&] { return ::open(path.c_str(), flags | O_CLOEXEC, mode); })) {}

File::File(const File& folder, const std::filesystem::path& name, int flags)
    : descriptor_(checked([&] { return ::openat(folder.descriptor_, name.c_str(), flags | O_CLOEXEC); })) {}

File::~File() { ::close(descriptor_); }

struct stat File::status() const {
  struct stat result = {};
  checked([&] { return ::fstat(descriptor_, &result); });
  return result;
}

void File::read(std::int64_t offset, std::span<std::byte> bytes) const {
  while (!bytes.empty()) {
    const auto count = checked([&] { return ::pread(descriptor_, bytes.data(), bytes.size(), offset); });
    if (count == 0) throw std::system_error(ENODATA, std::generic_category());
    bytes = bytes.subspan(static_cast<std::size_t>(count));
    offset += count;
  }
}

void File::write(std::span<const std::byte> bytes) const {
  check_size_limit(::lseek(descriptor_, 0, SEEK_END), bytes.size());
  while (!bytes.empty()) {
    const auto count = checked([&] { return ::write(descriptor_, bytes.data(), bytes.size()); });
    bytes = bytes.subspan(static_cast<std::size_t>(count));
  }
}

void File::write_at(std::int64_t offset, std::span<const std::byte> bytes) const {
  check_size_limit(offset, bytes.size());
  while (!bytes.empty()) {
    const auto count = checked([&] { return ::pwrite(descriptor_, bytes.data(), bytes.size(), offset); });
    bytes = bytes.subspan(static_cast<std::size_t>(count));
    offset += count;
  }
}

void File::resize(std::int64_t bytes) const {
  checked([&] { return ::ftruncate(descriptor_, bytes); });
}

// On a file system that has no locks, nobody holds one.
bool File::try_lock() const noexcept { return ::flock(descriptor_, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK; }

void File::unlock() const noexcept { ::flock(descriptor_, LOCK_UN); }

void File::sync() const {
  // EINVAL is how a file system says that it has no such notion.
  checked([&] { return ::fsync(descriptor_) == 0 || errno == EINVAL ? 0 : -1; });
}

void File::touch() const noexcept { ::futimens(descriptor_, nullptr); }

void File::take_access_of(const struct stat& other) const noexcept {
  const bool has_group = ::fchown(descriptor_, other.st_uid, other.st_gid) == 0 ||
                         ::fchown(descriptor_, static_cast<uid_t>(-1), other.st_gid) == 0;
  // Another group gets no more than everyone had.
  const mode_t group = has_group ? S_IRWXG : (other.st_mode & S_IRWXO) << 3;
  ::fchmod(descriptor_, other.st_mode & (S_IRWXU | group | S_IRWXO));
}

// The successor of a private file must at no time be open to others.
PendingFile::PendingFile(const std::filesystem::path& path)
    : PendingFile(writable_target(path), exists(path) ? S_IRUSR | S_IWUSR : DEFFILEMODE) {
  if (struct stat old = {}; ::stat(path_.c_str(), &old) == 0) file_.take_access_of(old);
}

PendingFile::PendingFile(std::filesystem::path path, mode_t mode)
    : path_(std::move(path)), temporary_(temporary_name(path_)), file_(temporary_, O_WRONLY | O_CREAT | O_EXCL, mode) {}

PendingFile::~PendingFile() {
  if (!published_) ::unlink(temporary_.c_str());
}

void PendingFile::remove_abandoned() const noexcept {
  const std::string stem = temporary_stem(path_);
  std::error_code ignored;
  std::filesystem::directory_iterator entry(path_.has_parent_path() ? path_.parent_path() : ".", ignored);
  for (; entry != std::filesystem::directory_iterator(); entry.increment(ignored)) {
    const std::string name = entry->path().filename();
    if (name == temporary_.filename() || !name.starts_with(stem)) continue;
    // A user's own "run.1-2.tmp" is too short to hold a time.
    const std::string_view suffix = std::string_view(name).substr(stem.size());
    if (!is_temporary_suffix(suffix) || suffix.size() - suffix.find('-') != sizeof "0123456789abcdef.tmp") continue;
    if (entry->last_write_time(ignored) < process_start) ::unlink(entry->path().c_str());
  }
}

void PendingFile::publish() {
  std::filesystem::rename(temporary_, path_);
  published_ = true;
}

void PendingFile::publish_durably() {
  const File folder(path_.has_parent_path() ? path_.parent_path() : ".", O_RDONLY | O_DIRECTORY);
  file_.sync();
  publish();
  folder.sync();
}

bool PendingFile::is_temporary_suffix(std::string_view suffix) {
  const std::size_t end = suffix.find_first_not_of("0123456789abcdef-", 1);
  return suffix.starts_with('.') && end != std::string_view::npos && suffix.substr(end) == ".tmp" &&
         suffix.find('-') < end;
}

}  // namespace warmfuse
