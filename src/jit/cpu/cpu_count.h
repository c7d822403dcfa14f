#pragma once

#include <filesystem>
#include <optional>

namespace warmfuse::exec::cpu {

/// The processors' worth of time, rounded up, that the tightest cgroup (v1 or v2) around this process allows.
/// `root` is the folder that holds `proc` and `sys`.
std::optional<int> cgroup_cpu_limit(const std::filesystem::path& root = "/");

/// How many threads can run at once, given the affinity mask, the cgroup limit and the job's other ranks on this host.
/// At least 1.
int available_cpus();

}  // namespace warmfuse::exec::cpu
