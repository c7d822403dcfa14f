#include "support/launch.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>
#include <fstream>
#include <limits>

namespace warmfuse {
namespace {

/// These variables belong to others, so a strange value is no error.
std::optional<int> launcher_number(const char* name, int low) {
  return parse_integer(read_variable(name), low, std::numeric_limits<int>::max());
}

bool any_is_set(std::initializer_list<const char*> names) {
  return std::ranges::any_of(names, [](const char* name) { return !read_variable(name).empty(); });
}

Launch launch_from(Launcher launcher, const char* rank, const char* ranks, const char* local_rank,
                   const char* local_ranks) {
  return {.launcher = launcher,
          .rank = launcher_number(rank, 0),
          .ranks = launcher_number(ranks, 1).value_or(1),
          .local_ranks = launcher_number(local_ranks, 1).value_or(1),
          .local_rank = launcher_number(local_rank, 0).value_or(0)};
}

pid_t parent_of(const std::filesystem::path& process) {
  constexpr std::string_view key = "PPid:";
  std::ifstream status(process / "status");
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(key)) return std::stoi(line.substr(key.size()));
  }
  return 0;
}

/// Open MPI 5 leaves no trace of these in a rank's environment, and does not repeat them to its agents on other hosts.
bool has_binding_option(const LauncherProcess& launcher) {
  constexpr auto options = std::to_array<std::string_view>(
      {"bind-to", "map-by", "cpu-list", "cpu-set", "cpus-per-", "rankfile", "hwloc_default_binding_policy",
       "hwloc_base_binding_policy", "hwloc_default_cpu_list", "rmaps_default_mapping_policy",
       "rmaps_base_mapping_policy"});
  return std::ranges::any_of(launcher.arguments, [&](std::string_view argument) {
    argument.remove_prefix(std::min(argument.find_first_not_of('-'), argument.size()));
    return std::ranges::any_of(options, [&](std::string_view option) { return argument.starts_with(option); });
  });
}

/// MPICH names a job only to its own library. But all its agents report to one port, which the system chose at random.
std::string hydra_address() {
  const std::optional<LauncherProcess> agent = launcher_process();
  if (!agent) return {};
  const auto option = std::ranges::find(agent->arguments, "--control-port");
  return agent->arguments.end() - option > 1 ? option[1] : std::string();
}

}  // namespace

std::string_view read_variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

std::optional<std::int64_t> parse_integer(std::string_view text, std::int64_t low, std::int64_t high) {
  std::int64_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size() || value < low || value > high) return std::nullopt;
  return value;
}

Launch read_launch() {
  // Any launcher may start torchrun, which sets this. Its other variables may be a user's, under any launcher.
  if (!any_is_set({"TORCHELASTIC_RUN_ID"})) {
    if (any_is_set({"OMPI_COMM_WORLD_SIZE"})) {
      return launch_from(Launcher::OpenMpi, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
                         "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE");
    }
    // srun can set these too.
    if (any_is_set({"PMI_SIZE"}) && (any_is_set({"MPI_LOCALNRANKS"}) || !any_is_set({"SLURM_STEP_NUM_TASKS"})))
      return launch_from(Launcher::Hydra, "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS");
    // A step of one task may be a shell, in which another launcher runs.
    if (launcher_number("SLURM_STEP_NUM_TASKS", 2))
      return launch_from(Launcher::Slurm, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "");
  }
  if (!any_is_set({"RANK", "WORLD_SIZE"})) return {};
  return launch_from(Launcher::Torchrun, "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE");
}

std::optional<LauncherProcess> launcher_process() {
  constexpr auto names =
      std::to_array<std::string_view>({"orterun", "orted", "prte", "prterun", "prted", "hydra_pmi_proxy"});
  for (pid_t id = getppid(); id > 0;) {
    const std::filesystem::path folder = fmt::format("/proc/{}", id);
    std::error_code ignored;
    LauncherProcess process{.id = id, .program = read_symlink(folder / "exe", ignored), .arguments = {}};
    if (std::ranges::find(names, process.program.filename().native()) != names.end()) {
      std::ifstream line(folder / "cmdline");
      for (std::string argument; std::getline(line, argument, '\0');) process.arguments.push_back(argument);
      return process;
    }
    id = parent_of(folder);
  }
  return std::nullopt;
}

bool is_bound_by_default() {
  if (read_launch().launcher != Launcher::OpenMpi ||
      any_is_set({"OMPI_MCA_hwloc_base_binding_policy", "OMPI_MCA_rmaps_base_mapping_policy",
                  "OMPI_MCA_hwloc_base_cpu_set", "OMPI_MCA_hwloc_base_cpu_list", "OMPI_MCA_rmaps_base_cpus_per_rank",
                  "OMPI_MCA_orte_rankfile", "PRTE_MCA_hwloc_default_binding_policy", "PRTE_MCA_hwloc_default_cpu_list",
                  "PRTE_MCA_rmaps_default_mapping_policy"})) {
    return false;
  }
  if (!any_is_set({"PRTE_LAUNCHED"})) return read_variable("OMPI_MCA_orte_bound_at_launch") == "1";
  const std::optional<LauncherProcess> launcher = launcher_process();
  return launcher && !has_binding_option(*launcher);
}

std::string job_name() {
  const Launch launch = read_launch();
  switch (launch.ranks > 1 ? launch.launcher : Launcher::None) {
    case Launcher::OpenMpi:
      // The first follows mpirun's process id, which repeats from container to container. Version 4 draws the second.
      return fmt::format("mpirun {} {}", read_variable("PMIX_NAMESPACE"),
                         read_variable("OMPI_MCA_orte_precondition_transports"));
    case Launcher::Hydra: return "mpiexec " + hydra_address();
    case Launcher::Slurm:
      return fmt::format("srun {} {}", read_variable("SLURM_JOB_ID"), read_variable("SLURM_STEP_ID"));
    case Launcher::None:
    case Launcher::Torchrun: break;
  }
  return {};
}

}  // namespace warmfuse
