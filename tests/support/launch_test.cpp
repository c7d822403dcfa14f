#include "support/launch.h"

#include <gtest/gtest.h>

#include <cstdlib>
#include <map>
#include <tuple>

#include "child_process.h"

namespace warmfuse {
namespace {

using LaunchVariables = std::map<std::string, std::string>;

const LaunchVariables of_open_mpi = {{"OMPI_COMM_WORLD_RANK", "5"},
                                     {"OMPI_COMM_WORLD_SIZE", "8"},
                                     {"OMPI_COMM_WORLD_LOCAL_RANK", "1"},
                                     {"OMPI_COMM_WORLD_LOCAL_SIZE", "4"}};
const LaunchVariables of_hydra = {
    {"PMI_RANK", "4"}, {"PMI_SIZE", "6"}, {"MPI_LOCALRANKID", "1"}, {"MPI_LOCALNRANKS", "3"}};
const LaunchVariables of_srun = {{"SLURM_PROCID", "1"}, {"SLURM_STEP_NUM_TASKS", "2"}, {"SLURM_LOCALID", "0"}};
const LaunchVariables of_torch = {{"RANK", "7"}, {"WORLD_SIZE", "10"}, {"LOCAL_RANK", "2"}, {"LOCAL_WORLD_SIZE", "5"}};
const LaunchVariables of_torchrun = {{"TORCHELASTIC_RUN_ID", "none"}};

void set_only(const std::vector<LaunchVariables>& sets) {
  clearenv();
  for (const LaunchVariables& variables : sets) {
    for (const auto& [name, value] : variables) setenv(name.c_str(), value.c_str(), 1);
  }
}

auto launch_under(const std::vector<LaunchVariables>& sets) {
  set_only(sets);
  const Launch launch = read_launch();
  return std::tuple(launch.launcher, launch.rank.value_or(-1), launch.ranks, launch.local_rank, launch.local_ranks);
}

TEST(Launch, AllOfItIsTheInnermostLaunchers) {
  EXPECT_TRUE(passes_in_child([] {
    EXPECT_EQ(launch_under({}), std::tuple(Launcher::None, -1, 1, 0, 1));
    EXPECT_EQ(launch_under({of_srun, of_open_mpi, of_torch}), std::tuple(Launcher::OpenMpi, 5, 8, 1, 4));
    EXPECT_EQ(launch_under({of_srun, of_hydra, of_torch}), std::tuple(Launcher::Hydra, 4, 6, 1, 3));
    EXPECT_EQ(launch_under({of_srun, {{"PMI_RANK", "1"}, {"PMI_SIZE", "2"}}}), std::tuple(Launcher::Slurm, 1, 2, 0, 1));
    const std::tuple torch(Launcher::Torchrun, 7, 10, 2, 5);
    EXPECT_EQ(launch_under({of_srun, of_open_mpi, of_torch, of_torchrun}), torch);
    EXPECT_EQ(launch_under({of_torch}), torch);
    // A step of one task, in which the user starts several processes.
    const LaunchVariables of_shell = {{"SLURM_PROCID", "0"}, {"SLURM_STEP_NUM_TASKS", "1"}};
    EXPECT_EQ(launch_under({of_shell, of_torch}), torch);
    EXPECT_EQ(launch_under({of_shell, {{"PMI_RANK", "0"}, {"PMI_SIZE", "1"}}, of_torch}), torch);
  }));
}

TEST(Launch, EachStepOfSrunIsAJobOfItsOwn) {
  EXPECT_TRUE(passes_in_child([] {
    const auto name = [](const char* step, const char* rank) {
      set_only({of_srun, {{"SLURM_JOB_ID", "12"}, {"SLURM_STEP_ID", step}, {"SLURM_PROCID", rank}}});
      return job_name();
    };
    EXPECT_EQ(name("0", "0"), name("0", "1"));
    EXPECT_NE(name("0", "0"), name("1", "0"));
  }));
}

}  // namespace
}  // namespace warmfuse
