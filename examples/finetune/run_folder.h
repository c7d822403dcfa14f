#pragma once

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <chrono>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <functional>
#include <iostream>
#include <string>
#include <string_view>
#include <system_error>
#include <thread>
#include <utility>

#include "files.h"
#include "stop_signal.h"
#include "terminal.h"

// The folder of one run. Each save adds a folder to it, `step-N` or at the end `final`. That appears whole or not at
// all, and is never written again.
namespace examples {

/// Waits until a file, or a folder's list of names, is on the disk.
inline void sync_to_disk(const std::filesystem::path& path) {
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  const int error = file >= 0 && fsync(file) == 0 ? 0 : errno;
  if (file >= 0) close(file);
  if (error != 0 && error != EINVAL) fail("cannot write {}: {}", path.string(), std::strerror(error));
}

inline void write_file(const std::filesystem::path& path, std::string_view bytes) {
  std::ofstream file(path, std::ios::binary);
  file << bytes;
  file.close();
  if (!file) fail("cannot write {}: {}", path.string(), std::strerror(errno));
  sync_to_disk(path);
}

/// Throws unless a new run may start in `path`. It changes nothing.
inline void check_new_run(const std::filesystem::path& path, const std::filesystem::path& model) {
  if (path.empty()) fail("--out is empty; name a new folder");
  const std::filesystem::path place = weakly_canonical(absolute(path));
  const std::filesystem::path source = canonical(model);
  if (std::ranges::mismatch(source, place).in1 == source.end())
    fail("cannot save to {}: that would change the model's folder; name a new one outside it", path.string());
  if (exists(place) && !(is_directory(place) && is_empty(place)))
    fail("cannot save to {}: it is not an empty folder; name a new one, or use `resume` to go on", path.string());
}

/// The save from which a run goes on.
inline std::filesystem::path latest_save(const std::filesystem::path& run) {
  if (!is_directory(run)) fail("cannot resume {}: there is no such folder", run.string());
  if (exists(run / "final"))
    fail("cannot resume {}: it has finished; to train further, start from {}", run.string(), (run / "final").string());
  if (exists(run / "recipe.json"))
    fail("cannot resume {}: it is one save; name the folder that holds it", run.string());
  std::pair<std::int64_t, std::filesystem::path> latest;
  for (const std::filesystem::path& path : std::filesystem::directory_iterator(run)) {
    const std::string name = path.filename();
    std::int64_t step = 0;
    if (name.starts_with("step-")) std::from_chars(&name[name.find('-') + 1], name.data() + name.size(), step);
    if (step > latest.first && name == fmt::format("step-{}", step)) latest = {step, path};
  }
  if (latest.first == 0)
    fail("cannot resume {}: it has no save, which is a folder step-N; start again with `train`", run.string());
  return latest.second;
}

class RunFolder {
 public:
  /// Makes the folder if need be, and keeps other runs out of it.
  explicit RunFolder(std::filesystem::path path) : path_(std::move(path)) {
    std::error_code error;
    create_directories(path_, error);
    if (error || access(path_.c_str(), R_OK | W_OK | X_OK) != 0)
      fail("cannot save to {}: {}", path_.string(), error ? error.message() : std::strerror(errno));
    lock_ = open(path_.c_str(), O_RDONLY | O_CLOEXEC);
    if (flock(lock_, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) return;
    close(lock_);
    fail("cannot save to {}: another run is using it", path_.string());
  }
  RunFolder(const RunFolder&) = delete;
  RunFolder& operator=(const RunFolder&) = delete;
  ~RunFolder() { close(lock_); }

  const std::filesystem::path& path() const { return path_; }

  /// A run checks this before it trains, and not after.
  void check_room(std::int64_t saves, double bytes_each) const {
    const double bytes = static_cast<double>(saves) * bytes_each;
    const auto room = static_cast<double>(space(path_).available);
    if (room >= bytes) return;
    fail("cannot save to {}: this run's saves need {:.0f} MB, and {:.0f} MB are free{}", path_.string(), bytes / 1e6,
         room / 1e6, saves > 1 ? "; with --save-every 0 it saves only once" : "");
  }

  using Fill = std::function<void(const std::filesystem::path&)>;

  /// Has `fill` write into a new folder, which only then gets its name. If the disk has filled up since the start, this
  /// keeps trying for about an hour, as the training would otherwise be lost.
  std::filesystem::path add(const std::string& name, const Fill& fill) const {
    for (int tries = 0;; ++tries) {
      try {
        return add_once(name, fill);
      } catch (const std::exception& error) {
        const auto tells_of = [&](int code) { return std::strstr(error.what(), std::strerror(code)) != nullptr; };
        if (!(tells_of(ENOSPC) || tells_of(EDQUOT)) || tries == 85 || stop_signal == SIGTERM) throw;
        if (tries == 0) std::cerr << printable(error.what()) << "\nfree some room; the run keeps trying for an hour\n";
      }
      std::this_thread::sleep_for(std::chrono::seconds(tries + 1));
    }
  }

 private:
  std::filesystem::path add_once(const std::string& name, const Fill& fill) const {
    std::filesystem::path draft;
    for (int i = 1; draft.empty() || !create_directory(draft); ++i) draft = path_ / fmt::format("unfinished-{}", i);
    try {
      fill(draft);
    } catch (...) {
      std::error_code ignored;
      remove_all(draft, ignored);
      throw;
    }
    // This replaces no file, and no folder that holds any. If it fails, its error says where the save is.
    std::filesystem::rename(draft, path_ / name);
    sync_to_disk(path_);
    return path_ / name;
  }

  std::filesystem::path path_;
  int lock_ = -1;
};

}  // namespace examples
