#pragma once

#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <string>
#include <system_error>

#include "files.h"

namespace examples {

/// Throws if a save to `path` would fail, or would replace `input`. A run checks that first, and not after its
/// training.
inline void check_can_save(const std::filesystem::path& path, const std::filesystem::path& input) {
  const auto refuse = [&](const std::string& cause) { fail("cannot save to {}: {}", path.string(), cause); };
  if (!path.has_filename() || (exists(path) && !is_regular_file(path))) refuse("name a file");
  if (std::error_code ignored; equivalent(path, input, ignored)) refuse("that would replace the text");
  if (exists(path) && access(path.c_str(), W_OK) != 0) refuse(std::strerror(errno));

  std::filesystem::path target = path;
  while (is_symlink(target)) target = target.parent_path() / read_symlink(target);
  const std::filesystem::path folder = target.parent_path();
  if (!folder.empty() && !is_directory(folder)) refuse("there is no folder " + folder.string());
  // Only making a file shows that a folder takes one.
  std::string trial = folder / "warmfuse-XXXXXX";
  const int file = mkstemp(trial.data());
  if (file < 0) refuse(std::strerror(errno));
  close(file);
  std::filesystem::remove(trial);
}

}  // namespace examples
