#include "runtime/io/folder.h"

#include <fcntl.h>

#include <chrono>
#include <random>
#include <set>
#include <thread>

#include "runtime/io/safetensors_reader.h"
#include "support/error.h"
#include "support/settings.h"

namespace warmfuse::checkpoints {
namespace {

namespace fs = std::filesystem;
using safetensors::folder_index;

constexpr std::string_view folder_lock = ".lock";

/// Whether a save has given that name. The folder may hold files of the user's too.
bool is_of_a_save(std::string name) {
  if (name.starts_with(folder_index)) return PendingFile::is_temporary_suffix(name.substr(folder_index.size()));
  const std::string pattern = SaveSite().shard_name(0);
  for (std::size_t i = 0; i < std::min(name.size(), pattern.size()); ++i) {
    if (pattern[i] == '0' && std::string_view("123456789abcdef").find(name[i]) != std::string_view::npos) name[i] = '0';
  }
  return name == pattern;
}

void sync_folder(const fs::path& folder) { File(folder, O_RDONLY | O_DIRECTORY).sync(); }

/// The status of the index whose owner and permissions a new save takes. Throws if that may not be written.
std::optional<struct stat> replaced_index(const fs::path& index) {
  if (!is_regular_file(symlink_status(index))) return std::nullopt;
  return File(index, O_WRONLY).status();
}

}  // namespace

fs::path SaveSite::folder(const fs::path& path) const { return is_new ? fs::path(path) += ".warmfuse-tmp" : path; }

std::string SaveSite::shard_name(int member) const {
  return fmt::format("shard-{:016x}-{:05}.safetensors", save, member);
}

PendingFolder::PendingFolder(fs::path path, int members) : path_(std::move(path)) {
  const std::chrono::seconds timeout(settings().timeout_seconds);
  for (const auto start = std::chrono::steady_clock::now(); !try_lock();) {
    if (std::chrono::steady_clock::now() - start > timeout)
      fail("another process has been saving to this folder for {} s (WARMFUSE_TIMEOUT_S)", timeout.count());
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  try {
    const fs::path folder = site_.folder(path_);
    if (site_.is_new) fs::remove(folder / folder_index);
    const std::optional<struct stat> old = replaced_index(folder / folder_index);
    remove_unlisted();
    std::random_device entropy;
    site_.save = std::uniform_int_distribution<std::uint64_t>()(entropy);
    for (int member = 0; member < members; ++member) {
      const File shard(folder / site_.shard_name(member), O_WRONLY | O_CREAT | O_EXCL,
                       old ? S_IRUSR | S_IWUSR : DEFFILEMODE);
      if (old) shard.take_access_of(*old);
    }
  } catch (...) {
    release();
    throw;
  }
}

// Whoever has the lock may rename or remove a new folder at any time.
bool PendingFolder::try_lock() {
  site_.is_new = !exists(path_);
  const fs::path folder = site_.folder(path_);
  if (site_.is_new && ::mkdir(folder.c_str(), ACCESSPERMS) != 0 && errno != EEXIST)
    throw std::system_error(errno, std::generic_category());
  try {
    lock_.emplace(folder / folder_lock, O_RDWR | O_CREAT, DEFFILEMODE);
  } catch (const std::system_error& error) {
    if (site_.is_new && error.code() == std::errc::no_such_file_or_directory) return false;
    throw;
  }
  struct stat named = {};
  if (!lock_->try_lock() || ::stat((folder / folder_lock).c_str(), &named) != 0 ||
      named.st_ino != lock_->status().st_ino) {
    return false;
  }
  if (!site_.is_new || !exists(path_)) return true;
  release();
  return false;
}

void PendingFolder::publish(const safetensors::Index& index) {
  const fs::path folder = site_.folder(path_);
  const std::string text = make_index(index);
  // On a file system without locks, another save may have removed one.
  for (const auto& [name, shard] : index.shard_of) {
    if (!exists(folder / shard)) fail("the shard {} has gone; is another process saving to this folder?", shard);
  }
  sync_folder(folder);
  // A link is replaced itself. It leads to the index of another folder, which lacks these shards.
  const fs::path name = folder / folder_index;
  PendingFile file = is_symlink(name) ? PendingFile(name, DEFFILEMODE) : PendingFile(name);
  file.write(std::as_bytes(std::span(text)));
  file.publish_durably();
  if (site_.is_new) {
    fs::rename(folder, path_);
    site_.is_new = false;
    sync_folder(path_.parent_path());
  }
  remove_unlisted();
}

void PendingFolder::release() noexcept {
  const fs::path folder = site_.folder(path_);
  std::error_code ignored;
  if (site_.is_new) fs::remove(folder / folder_index, ignored);
  remove_unlisted();
  if (site_.is_new) fs::remove(folder / folder_lock, ignored);
  lock_->unlock();
  lock_.reset();
  if (site_.is_new) fs::remove(folder, ignored);
}

void PendingFolder::remove_unlisted() const noexcept {
  const fs::path folder = site_.folder(path_);
  try {
    std::set<std::string> listed;
    if (exists(folder / folder_index)) {
      const safetensors::Index index = safetensors::Source(folder / folder_index).as_index().value();
      for (const auto& [name, shard] : index.shard_of) listed.insert(shard);
    }
    for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
      const std::string name = entry.path().filename();
      if (std::error_code ignored; is_of_a_save(name) && !listed.contains(name)) fs::remove(entry.path(), ignored);
    }
  } catch (const std::exception&) {
    return;  // What an unreadable index lists is not known. All stays until a save has replaced it.
  }
}

}  // namespace warmfuse::checkpoints
