#pragma once

#include <sys/types.h>

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// What the program that started this process, as one of several, has told it.
namespace warmfuse {

enum class Launcher : std::uint8_t {
  None,
  OpenMpi,
  Hydra,     ///< MPICH's.
  Slurm,     ///< srun.
  Torchrun,  ///< Or any other that sets only RANK and WORLD_SIZE.
};

struct Launch {
  Launcher launcher = Launcher::None;
  std::optional<int> rank;
  int ranks = 1;
  int local_ranks = 1;
  int local_rank = 0;
};

/// Where one launcher has started another, all of it is the inner one's.
Launch read_launch();

struct LauncherProcess {
  pid_t id = 0;
  std::filesystem::path program;
  std::vector<std::string> arguments;
};

/// The nearest ancestor that is mpirun, or its agent on this host.
std::optional<LauncherProcess> launcher_process();

/// Whether Open MPI has bound this process to processors without being asked to.
bool is_bound_by_default();

/// Text that the launcher gives all ranks of an MPI job, and no other job. Empty for a process by itself.
std::string job_name();

/// WARMFUSE_MPI_LIBRARY; empty when unset.
std::string_view chosen_mpi_library();

/// The variable's value, or empty.
std::string_view read_variable(const char* name);
/// Empty unless all of `text` is a number from `low` to `high`.
std::optional<std::int64_t> parse_integer(std::string_view text, std::int64_t low, std::int64_t high);

}  // namespace warmfuse
