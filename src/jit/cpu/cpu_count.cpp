#include "jit/cpu/cpu_count.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <limits>
#include <locale>
#include <sstream>
#include <string>
#include <thread>

#include "support/launch.h"
#include "support/settings.h"

namespace warmfuse::exec::cpu {
namespace {

namespace fs = std::filesystem;

constexpr int unlimited = std::numeric_limits<int>::max();

enum class Version : std::uint8_t { One, Two };

std::ifstream open_text(const fs::path& path) {
  std::ifstream file(path);
  file.imbue(std::locale::classic());
  return file;
}

bool lists_cpu(const std::string& controllers) { return ("," + controllers + ",").find(",cpu,") != std::string::npos; }

/// This process's group in the hierarchy that controls processor time. A line reads "id:controllers:group".
fs::path own_group(const fs::path& root, Version version) {
  std::ifstream file = open_text(root / "proc/self/cgroup");
  std::string id;
  std::string controllers;
  std::string group;
  while (std::getline(file, id, ':') && std::getline(file, controllers, ':') && std::getline(file, group)) {
    if (version == Version::Two ? controllers.empty() : lists_cpu(controllers)) return group;
  }
  return {};
}

int limit_of(const fs::path& group, Version version) {
  std::int64_t quota = 0;  // No limit is written "max" in version 2, which leaves 0 here, and -1 in version 1.
  std::int64_t period = 0;
  if (version == Version::Two) {
    open_text(group / "cpu.max") >> quota >> period;
  } else {
    open_text(group / "cpu.cfs_quota_us") >> quota;
    open_text(group / "cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return unlimited;
  return static_cast<int>(std::min<std::int64_t>((quota - 1) / period + 1, unlimited));
}

/// The tightest limit from the mounted folder down to `group`, which is relative to it.
int limit_along(fs::path folder, const fs::path& group, Version version) {
  int limit = limit_of(folder, version);
  for (const fs::path& part : group) {
    if (part == "..") break;  // The group lies outside what is mounted.
    folder /= part;
    limit = std::min(limit, limit_of(folder, version));
  }
  return limit;
}

int cpus_in_affinity_mask() {
  cpu_set_t mask;
  if (sched_getaffinity(0, sizeof mask, &mask) == 0) return CPU_COUNT(&mask);
  return static_cast<int>(std::thread::hardware_concurrency());
}

/// This rank's share of what the launcher may use. Left to itself, mpirun binds each of two ranks to one core however
/// many there are; such a binding is undone if it is narrower than the share.
int share_of_host(int own, int limit) {
  cpu_set_t host;
  const std::optional<LauncherProcess> launcher = launcher_process();  // A script between them is bound too.
  if (sched_getaffinity(launcher ? launcher->id : getppid(), sizeof host, &host) != 0) CPU_ZERO(&host);
  const int share = std::max(1, std::min(std::max(CPU_COUNT(&host), own), limit) / settings().local_ranks);
  const bool widened = share > own && settings().bound_by_default && sched_setaffinity(0, sizeof host, &host) == 0;
  return widened ? share : std::min(share, own);
}

}  // namespace

std::optional<int> cgroup_cpu_limit(const fs::path& root) {
  int limit = unlimited;
  std::ifstream mounts = open_text(root / "proc/self/mountinfo");
  // A line reads "id parent device mounted-group mount-point ... - type source options".
  for (std::string line; std::getline(mounts, line);) {
    const std::size_t dash = line.find(" - ");
    if (dash == std::string::npos) continue;
    std::string skipped;
    std::string type;
    std::string options;
    std::istringstream(line.substr(dash)) >> skipped >> type >> skipped >> options;
    if (type != "cgroup2" && (type != "cgroup" || !lists_cpu(options))) continue;

    std::string mounted_group;
    std::string mount_point;
    std::istringstream(line) >> skipped >> skipped >> skipped >> mounted_group >> mount_point;
    const Version version = type == "cgroup2" ? Version::Two : Version::One;
    const fs::path group = own_group(root, version).lexically_relative(mounted_group);
    limit = std::min(limit, limit_along(root / fs::path(mount_point).relative_path(), group, version));
  }
  return limit == unlimited ? std::nullopt : std::optional(limit);
}

int available_cpus() {
  const int own = std::max(cpus_in_affinity_mask(), 1);
  const int limit = cgroup_cpu_limit().value_or(unlimited);
  return settings().local_ranks > 1 || settings().bound_by_default ? share_of_host(own, limit) : std::min(own, limit);
}

}  // namespace warmfuse::exec::cpu
