#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "tools/profile/report.h"
#include "warmfuse/device.h"

// Each prints its report, or throws an Error.
namespace warmfuse::tools {

void info();

/// Holds what `device` computes to the oracle. Returns whether all agrees.
bool selftest(Device device);

// An empty `folder` is that of the settings.
void cache_stats(const std::filesystem::path& folder);
void cache_list(const std::filesystem::path& folder);
/// Returns whether all that is left would be loaded.
bool cache_verify(const std::filesystem::path& folder, bool remove);
void cache_prune(const std::filesystem::path& folder, std::optional<double> megabytes, std::optional<double> days);
void cache_clear(const std::filesystem::path& folder);

struct ProfileOptions {
  std::vector<std::filesystem::path> traces;
  std::filesystem::path html;
  /// Rows per table; 0 for all.
  std::size_t top = 12;
  /// Leaves out what began in the first so many seconds.
  double from = 0;
  ReportOptions report;
};
void profile(const ProfileOptions& options);

/// Its other fields are as for `profile`.
struct DiffOptions {
  std::array<std::filesystem::path, 2> traces;
  /// The function or span that counts as a step; empty for the function that takes longest.
  std::string per;
  std::size_t top = 12;
  double from = 0;
  ModuleOptions modules;
};
void diff(const DiffOptions& options);

/// The whole command, from its arguments to its exit status.
int run_command(int argc, const char* const* argv);

}  // namespace warmfuse::tools
