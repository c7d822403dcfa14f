// Whole jobs, each under an mpirun of its own.

#include <gmock/gmock.h>

#include <csignal>
#include <thread>

#include "child_process.h"
#include "command.h"
#include "split_blocks.h"

namespace warmfuse::test {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

/// Not a test: the ranks of the jobs below run it. Rank 1 goes wrong after a checkpoint, as WARMFUSE_TEST_FAULT says.
TEST(FaultyJob, DISABLED_Rank) {
  const std::string fault = own_rank() == 1 ? std::getenv("WARMFUSE_TEST_FAULT") : "";
  nn::Linear model(3, 2);
  const dist::DataParallel parallel(model);
  optim::SGD optimizer(model.parameters());
  all_reduce(zeros({4}));  // Compiled before time matters.
  for (int step = 1; step <= 2; ++step) {
    model(ones({1, 3})).sum().backward();
    optimizer.step();
    if (own_rank() == 0) save_checkpoint("checkpoint", model, optimizer, {{"step", std::to_string(step)}});
    ProcessGroup().barrier();
    if (fault == "dies") std::raise(SIGKILL);
    if (fault == "stalls") sleep(100);
    if (fault == "leaves") return;
    all_reduce(zeros({fault == "disagrees" ? 5 : 4}));
  }
}

/// Nor is this. Each rank waits for the other to send.
TEST(FaultyJob, DISABLED_Deadlocks) { recv(zeros({4}), 1 - own_rank()); }

/// Nor this. Only rank 0 reads a sharded weight.
TEST(FaultyJob, DISABLED_ReadsAlone) {
  const dist::ShardScope scope({}, 0);
  const nn::Linear model(3, 2);
  if (own_rank() == 0) model.weight.to_vector<float>();
  if (std::getenv("WARMFUSE_TEST_FAULT") == std::string("goes-on")) ProcessGroup().barrier();
}

/// Nor this. Nothing is wrong, though each wait is long enough for a rank to ask where the other is.
TEST(FaultyJob, DISABLED_OnlyWaits) {
  const std::array groups = {ProcessGroup(), ProcessGroup().split(0)};
  const auto pause = [] { std::this_thread::sleep_for(std::chrono::milliseconds(1300)); };
  // The ranks are in different groups' collectives, and each has a thread that is yet to come to the other's.
  std::jthread([&] { groups[0].barrier(); }).join();
  std::jthread late([&] {
    pause();
    groups[1 - own_rank()].barrier();
  });
  groups[own_rank()].barrier();
  late.join();
  if (own_rank() == 1) pause();  // It never reads this question before the job's end.
}

/// Nor this. A rank ends a worker of its own, as Python's multiprocessing does.
TEST(FaultyJob, DISABLED_EndsAWorker) {
  ProcessGroup().barrier();
  EXPECT_FALSE(passes_in_child([] { std::raise(SIGTERM); }));
}

/// Nor this. Rank 1 is slow.
TEST(FaultyJob, DISABLED_Straggles) {
  const Tensor x = all_reduce(zeros({4}));  // Compiled before time matters.
  ProcessGroup().barrier();
  const Profiler profiler("trace.json");
  for (int i = 0; i < 3; ++i) {
    if (own_rank() == 1) usleep(200'000);
    all_reduce(x);
  }
}

/// Nor this. Only NCCL knows that the exchange has failed.
TEST(FaultyJob, DISABLED_OnGpus) {
  all_reduce(zeros({4}));
  sleep(100);
}

/// Nor this. Rank 1 catches a bad index before its third update.
TEST(FaultyJob, DISABLED_Catches) {
  const std::string way = std::getenv("WARMFUSE_TEST_FAULT");
  const SplitBlocks model(way == "shards" ? ProcessGroup() : ProcessGroup::self());
  optim::SGD optimizer(model.parameters());
  std::optional<dist::DataParallel> parallel;
  if (way == "eager" || way == "compiled") parallel.emplace(model);
  dist::Pipeline tied([&](const Tensors& batch) {
    const dist::ChunkScope first(0);
    const Tensor hidden = model.blocks[0].norm(batch[0]);
    const dist::ChunkScope last(1);
    return model.blocks[0].norm(hidden).sum();
  });
  std::function<Tensor(const Tensor&)> step = [&](const Tensor& label) {
    optimizer.zero_grad();
    const Tensor x = ones({1, 6});
    const Tensor loss = way == "tied" ? tied.run({x}) : model.loss(x, x);
    if (way != "tied") loss.backward();
    Tensor metric = cross_entropy(x * loss.detach(), label);
    optimizer.step();
    return metric;
  };
  if (way == "compiled") step = jit(step, {.capture = Capture::Once});
  for (int i = 0; i < 4; ++i) {
    if (i == 2 && own_rank() == 1) {
      expect_error([&] { step(tensor({7})); }, "cross_entropy");
    } else {
      step(tensor({1}));
    }
  }
}

/// Nor this. Each rank uses another of two sharded weights that look alike.
TEST(FaultyJob, DISABLED_GathersAnother) {
  const SplitBlocks model(ProcessGroup::self());
  const dist::DataParallel parallel(model, {.sharding = dist::Sharding::Parameters, .min_sharded_elements = 0});
  model.blocks[own_rank()].up(ones({1, 6}));
}

/// Nor this. Only rank 0 saves a model that is cut.
TEST(FaultyJob, DISABLED_SavesAlone) {
  const bool pipelined = std::getenv("WARMFUSE_TEST_FAULT") == std::string("pipeline");
  const SplitBlocks model(pipelined ? ProcessGroup::self() : ProcessGroup());
  optim::SGD optimizer(model.parameters());
  if (pipelined) {
    dist::Pipeline pipeline([&](const Tensors& batch) { return model.loss(batch[0], batch[0]); });
    pipeline.step(optimizer, {ones({1, 6})});
  }
  if (own_rank() == 0) save_checkpoint("checkpoint", model, optimizer);
}

/// Nor this. The test's own seed hides the job's, so that is the one that the process had at its start.
const RandomState unseeded = get_rng_state();
TEST(FaultyJob, DISABLED_Unseeded) {
  set_rng_state(unseeded);
  const auto is_shared = [] {
    const Tensor all = all_gather(rand({1, 8}));
    return static_cast<bool>(all_close(all[0], all[1], 0));
  };
  EXPECT_TRUE(is_shared());
  {
    const nn::Linear model(1, 1);
    const dist::DataParallel parallel(model);
    EXPECT_FALSE(is_shared());
  }
  EXPECT_TRUE(is_shared());
  if (own_rank() == 0) write_bytes(std::filesystem::absolute("seed"), std::to_string(unseeded.seed));
}

class Job : public Command {
 protected:
  Job() : Command("warmfuse-train-gpt") { write_bytes(folder / "text", std::string(1000, 'a')); }

  static std::string mpirun(int ranks) {
    const char* const path = std::getenv("WARMFUSE_TEST_MPIRUN");
    return std::string(path != nullptr ? path : "mpirun") + " -n " + std::to_string(ranks);
  }

  std::string run_ranks(const std::string& test, const std::string& fault, int status) {
    environment = "WARMFUSE_TEST_FAULT=" + fault + " OMPI_MCA_odls_base_sigkill_timeout=0 " + mpirun(2);
    return run_disabled(test, status);
  }

  std::string run_disabled(const std::string& test, int status) const {
    return run_program("distributed_tests", "--gtest_also_run_disabled_tests --gtest_filter=*DISABLED_" + test, status);
  }

  void expect_a_seed_for_each_job() {
    run_ranks("Unseeded", "", 0);
    const std::string first = read_bytes(folder / "seed");
    run_ranks("Unseeded", "", 0);
    EXPECT_NE(read_bytes(folder / "seed"), first);
  }

  std::string run_with_library(const std::string& library) {
    environment = "WARMFUSE_MPI_LIBRARY=" + library + " OMPI_MCA_odls_base_sigkill_timeout=0 " + mpirun(2);
    return run("text", 1);
  }

  void expect_to_end(const std::string& fault, int status, int timeout, const std::string& message) {
    // mpirun pauses between the signals by which it ends a rank, which only that rank's last words need.
    environment = "WARMFUSE_TEST_FAULT=" + fault + " WARMFUSE_TIMEOUT_S=" + std::to_string(timeout) +
                  (fault == "dies" ? " " : " OMPI_MCA_odls_base_sigkill_timeout=0 ") + mpirun(2);
    const std::string output =
        run_program("distributed_tests", "--gtest_also_run_disabled_tests --gtest_filter=*DISABLED_Rank", status);
    EXPECT_THAT(output, HasSubstr(message));
    EXPECT_EQ(output.find("(WARMFUSE_TIMEOUT_S)") != std::string::npos, fault == "stalls");  // The others end at once.
    nn::Linear model(3, 2);
    optim::SGD optimizer(model.parameters());
    EXPECT_EQ(load_checkpoint(folder / "checkpoint", model, optimizer).at("step"), "1");
  }
};

TEST_F(Job, EndsWhenRanksDisagree) {
  expect_to_end("disagrees", 1, 60, "among ranks 0, 1, and rank");
  const std::string output = read_bytes(folder / "output");
  EXPECT_THAT(output, HasSubstr("in all_reduce of f32[4]"));
  EXPECT_THAT(output, HasSubstr("in all_reduce of f32[5]"));
}

TEST_F(Job, EndsWhenARankStalls) {
  expect_to_end("stalls", 1, 5, "rank 0 ends the job: it has waited 5 s (WARMFUSE_TIMEOUT_S) in all_reduce of f32[4]");
  EXPECT_THAT(read_bytes(folder / "output"), HasSubstr("There is no answer from rank 1 on "));
}

TEST_F(Job, SaysWhereRanksAreThatWaitForEachOther) {
  environment = "WARMFUSE_TIMEOUT_S=5 OMPI_MCA_odls_base_sigkill_timeout=0 " + mpirun(2);
  EXPECT_THAT(run_disabled("Deadlocks", 1),
              ::testing::ContainsRegex("All ranks are waiting: rank . on .* in recv of rank"));
}

TEST_F(Job, EndsLongBeforeItsTimeLimitWhenOneRankReadsAShardedTensor) {
  for (const auto& [way, place] : {std::pair("goes-on", "in barrier among"), std::pair("exits", "in exit among")}) {
    EXPECT_THAT(run_ranks("ReadsAlone", way, 1),
                ::testing::AllOf(HasSubstr("two ranks wait for each other"), HasSubstr("in all_gather of f32[1, 3]"),
                                 HasSubstr(place), Not(HasSubstr("WARMFUSE_TIMEOUT_S"))));
  }
}

TEST_F(Job, AWorkerThatARankEndsSaysNothing) {
  EXPECT_THAT(run_ranks("EndsAWorker", "", 0), Not(HasSubstr("was ended")));
}

TEST_F(Job, EndsWhenARankDies) {
  expect_to_end("dies", 128 + SIGKILL, 60, "rank 0 was ended while waiting in all_reduce of f32[4]");
}

TEST_F(Job, EndsWhenARankLeavesEarly) {
  expect_to_end("leaves", 1, 60, "in all_reduce of f32[4]");
  EXPECT_THAT(read_bytes(folder / "output"), HasSubstr("in exit"));
}

TEST_F(Job, EndsWhenOneRankHasSkippedAnUpdate) {
  for (const char* way : {"eager", "compiled", "shards", "tied"}) {
    EXPECT_THAT(run_ranks("Catches", way, 1),
                HasSubstr("rank 0 has updated its parameters since their last exchange, and rank 1 has not"));
  }
}

TEST_F(Job, EndsWhenRanksUseDifferentShardedParameters) {
  const std::string output = run_ranks("GathersAnother", "", 1);
  EXPECT_THAT(output, HasSubstr("all_gather of f32[8, 6] (0.up.weight)"));
  EXPECT_THAT(output, HasSubstr("all_gather of f32[8, 6] (1.up.weight)"));
}

TEST_F(Job, EndsWhenOneRankSavesAModelThatIsCut) {
  for (const char* kind : {"shards", "pipeline"}) {
    EXPECT_THAT(run_ranks("SavesAlone", kind, 1), HasSubstr("save_checkpoint (every rank must call it"));
    EXPECT_FALSE(std::filesystem::exists(folder / "checkpoint"));
  }
}

TEST_F(Job, WithoutASeedItsRanksShareOneAndTheNextJobHasAnother) { expect_a_seed_for_each_job(); }

TEST_F(Job, ItsProfileNamesTheStraggler) {
  run_ranks("Straggles", "", 0);
  environment.clear();
  EXPECT_THAT(run_program("warmfuse", "profile trace.json trace.rank1.json"),
              ::testing::AllOf(HasSubstr("The straggler is rank 1"), HasSubstr("6  all_reduce of f32[4]")));
}

TEST_F(Job, SaysWhatToRunUnderALauncherWithoutMpi) {
  environment = "TORCHELASTIC_RUN_ID=none RANK=1 WORLD_SIZE=3";
  EXPECT_THAT(run("text", 1), HasSubstr("Start them with 'mpirun -n 3 PROGRAM'"));
  environment = "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=3";
  EXPECT_THAT(run("text", 1), HasSubstr("Use 'srun --mpi=pmix'"));
}

TEST_F(Job, RefusesALibraryThatIsNoMpi) {
  EXPECT_THAT(run_with_library("./absent.so"), HasSubstr("cannot join the other ranks: ./absent.so"));
  EXPECT_THAT(run_with_library("libc.so.6"), HasSubstr("WARMFUSE_MPI_LIBRARY: libc.so.6 is no library of MPI"));
}

/// The launcher is MPICH's.
class MpichJob : public Job {};

TEST_F(MpichJob, WithoutASeedItsRanksShareOneAndTheNextJobHasAnother) { expect_a_seed_for_each_job(); }

TEST_F(MpichJob, LongWaitsPassInSilence) { EXPECT_THAT(run_ranks("OnlyWaits", "", 0), Not(HasSubstr("WARN"))); }

TEST_F(MpichJob, RefusesTheLibraryOfOpenMpi) {
  EXPECT_THAT(run_with_library("libmpi.so.40"),
              HasSubstr("does not match the launcher: MPICH's mpiexec has started this job"));
}

#ifdef WARMFUSE_SIMULATOR_DIR
TEST_F(Job, EndsWhenNcclReportsAFailure) {
  environment =
      "WARMFUSE_DEVICE=cuda WARMFUSE_SIMULATOR_NCCL_FAILS=1 WARMFUSE_DISK_CACHE_MB=0 "
      "LD_LIBRARY_PATH='" WARMFUSE_SIMULATOR_DIR "' OMPI_MCA_odls_base_sigkill_timeout=0 " +
      mpirun(2);
  EXPECT_THAT(run_program("distributed_tests", "--gtest_also_run_disabled_tests --gtest_filter=*DISABLED_OnGpus", 1),
              HasSubstr("NCCL failed in all_reduce of f32[4] on a GPU among ranks 0, 1"));
}
#endif

TEST_F(Job, ARankIsBoundToOneCoreOnlyOnRequest) {
  const auto threads = [&](const std::string& launcher) {
    environment = "env -u WARMFUSE_NUM_THREADS " + launcher;
    const std::string output = run_program("warmfuse", "info");
    return std::stoi(output.substr(output.find_first_of("0123456789", output.find("threads"))));
  };
  EXPECT_EQ(threads(mpirun(1)), threads(""));
  EXPECT_EQ(threads(mpirun(1) + " timeout 100"), threads(""));  // With a process between them.
  EXPECT_EQ(threads(mpirun(1) + " --bind-to hwthread"), 1);
}

TEST_F(Job, TheDemoTrainsAsOneProcessDoesAndSharesTheDiskCache) {
  write_bytes(folder / "text",
              std::string(40, 'a') + "the quick brown fox jumps over the lazy dog" + std::string(40, 'b'));
  const std::string options = "text --steps 10 --batch 5 --length 8 --width 16 --heads 2 --layers 1 --sample 5 --save ";
  const std::string alone = run(options + "alone");
  environment = mpirun(2);
  const std::string together = run(options + "together");
  EXPECT_THAT(together, HasSubstr("on 2 ranks"));
  const auto loss_in = [](const std::string& output) { return std::stod(output.substr(output.rfind(' '))); };
  EXPECT_NEAR(loss_in(together), loss_in(alone), 1.5e-4);  // It is printed to four places.
  const auto weight = [&](const char* file) { return load_safetensors(folder / file).at("model.token.weight"); };
  expect_close(weight("together"), weight("alone"));
  EXPECT_THAT(run(options + "again"), HasSubstr("; 0 kernels compiled"));
}

TEST_F(Job, TheDemoTrainsShardedAndResumesInOneProcess) {
  write_bytes(folder / "text",
              std::string(40, 'a') + "the quick brown fox jumps over the lazy dog" + std::string(40, 'b'));
  // At this width the feed-forward weights are large enough to be sharded.
  const std::string options = "text --steps 6 --batch 5 --length 8 --width 64 --heads 2 --layers 1 --sample 5 ";
  const std::string alone = run(options);
  environment = mpirun(2);
  run(options + "--shard --stop-at 4 --save half");
  environment = "";
  const std::string resumed = run(options + "--resume half");
  const auto loss_in = [](const std::string& output) { return std::stod(output.substr(output.rfind(' '))); };
  EXPECT_NEAR(loss_in(resumed), loss_in(alone), 1.5e-4);
}

}  // namespace
}  // namespace warmfuse::test
