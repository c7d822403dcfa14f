// Checkpoints as folders, saves in the background, and plain weights, all in one process.

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <thread>

#include "file_size_limit.h"
#include "runtime/io/box.h"
#include "runtime/io/safetensors.h"
#include "temporary_folder.h"
#include "testing.h"
#include "warmfuse/warmfuse.h"

namespace warmfuse {
namespace {

namespace fs = std::filesystem;

struct SavedRun {
  /// Every weight and every momentum is then `value`.
  void set(double value) {
    const GradMode guard = no_grad();
    for (const Tensor& parameter : model.parameters()) parameter.fill_(value);
    for (const auto& [name, tensor] : optimizer.state_dict()) {
      if (name.ends_with("momentum_buffer")) tensor.fill_(value);
    }
  }
  void expect(double value) const {
    test::expect_close(model.weight, full({300, 300}, value), 0);
    test::expect_close(TensorFile{.tensors = optimizer.state_dict()}.at("state.0.momentum_buffer"), model.weight, 0);
  }
  void save(const fs::path& path, int value) {
    set(value);
    save_checkpoint(path, model, optimizer, {{"value", std::to_string(value)}});
  }
  /// Returns the value that the checkpoint has throughout.
  int load(const fs::path& path) {
    const int value = std::stoi(load_checkpoint(path, model, optimizer).at("value"));
    expect(value);
    return value;
  }

  nn::Linear model{300, 300};
  optim::SGD optimizer{model.parameters(), {.momentum = 0.5}};
};

class CheckpointFolder : public ::testing::Test {
 protected:
  fs::path shard() const {
    for (const fs::path& file : files_in(path)) {
      if (file.filename().string().starts_with("shard-")) return file;
    }
    return {};
  }
  /// The lock, the index and one shard.
  void expect_no_litter() const {
    EXPECT_EQ(files_in(folder.path()).size(), 1U);
    EXPECT_EQ(files_in(path).size(), 3U);
  }

  TemporaryFolder folder;
  fs::path path = folder / "run";
  SavedRun run;
};

TEST_F(CheckpointFolder, HasTheTensorsOfTheSingleFileAndMayBeMoved) {
  run.save(path / "", 1);
  run.save(path, 2);
  expect_no_litter();
  write_bytes(path / "shard-notes.safetensors", "the user's");
  run.save(path, 3);
  EXPECT_EQ(read_bytes(path / "shard-notes.safetensors"), "the user's");
  fs::rename(path, folder / "moved");
  run.save(path, 3);
  ASSERT_TRUE(is_regular_file(path));
  const TensorFile shards = load_safetensors(folder / "moved");
  for (const auto& [name, tensor] : load_safetensors(path).tensors) test::expect_close(shards.at(name), tensor, 0);
  EXPECT_EQ(SavedRun().load(folder / "moved"), 3);
  test::expect_error([&] { run.save(path / "", 4); }, "Not a directory");
  EXPECT_EQ(run.load(path), 3);
}

TEST_F(CheckpointFolder, ASaveToACopyMadeOfLinksLeavesTheOriginal) {
  run.save(path / "", 1);
  fs::create_directory(folder / "links");
  for (const fs::path& file : files_in(path)) fs::create_symlink(file, folder / "links" / file.filename());
  EXPECT_EQ(run.load(folder / "links"), 1);
  run.save(folder / "links", 2);
  EXPECT_EQ(run.load(path), 1);
  EXPECT_EQ(run.load(folder / "links"), 2);
}

TEST_F(CheckpointFolder, PrivateFilesHavePrivateSuccessors) {
  run.save(path / "", 1);
  const fs::perms own = fs::perms::owner_read | fs::perms::owner_write;
  for (const fs::path& file : files_in(path)) fs::permissions(file, own);
  run.save(path, 2);
  for (const fs::path& file : files_in(path)) EXPECT_EQ(fs::status(file).permissions(), own) << file;
}

TEST_F(CheckpointFolder, DamageIsRefusedAndChangesNothing) {
  run.save(path / "", 1);
  const std::string earlier = read_bytes(shard());
  run.save(path, 2);
  run.set(7);
  const fs::path file = shard();
  const fs::path index = path / "checkpoint.safetensors.index.json";
  const auto expect_refused = [&](const fs::path& damaged, const std::function<void(std::string&)>& damage,
                                  std::string_view cause) {
    const std::string sound = read_bytes(damaged);
    std::string bytes = sound;
    damage(bytes);
    write_bytes(damaged, bytes);
    if (bytes.empty()) fs::remove(damaged);
    test::expect_error([&] { run.load(path); }, cause);
    run.expect(7);
    write_bytes(damaged, sound);
  };
  for (const std::size_t from_end : {1, 300'000, 700'000})
    expect_refused(file, [&](std::string& bytes) { bytes[bytes.size() - from_end] ^= 1; }, "it is damaged: bytes");
  expect_refused(file, [&](std::string& bytes) { bytes = earlier; }, "it is damaged: bytes");
  expect_refused(file, [](std::string& bytes) { bytes.pop_back(); }, "cut short");
  expect_refused(file, [](std::string& bytes) { bytes.replace(bytes.find("F32"), 3, "I32"); }, "their checksum");
  expect_refused(file, [](std::string& bytes) { bytes.clear(); }, file.filename().string() + ": No such file");
  expect_refused(index, [](std::string& text) { text[text.find(R"("value": "2")") + 10] = '3'; }, "their checksum");
  expect_refused(index, [](std::string& text) { text.resize(text.size() / 2); }, "cut short");
  expect_refused(index, [](std::string& text) { text.clear(); }, "a folder, with no checkpoint");
  EXPECT_EQ(run.load(path), 2);
}

TEST_F(CheckpointFolder, AFullDiskLeavesWhatWasThere) {
  const auto fail_to_save = [&] {
    run.set(2);
    const test::FileSizeLimit limit(400'000);
    test::expect_error([&] { save_checkpoint(path / "", run.model, run.optimizer); }, "File too large");
  };
  fail_to_save();
  EXPECT_TRUE(files_in(folder.path()).empty());
  run.save(path / "", 1);
  fail_to_save();
  expect_no_litter();
  EXPECT_EQ(run.load(path), 1);
}

TEST_F(CheckpointFolder, IsWholeWheneverItsWritersAreKilledOnCpu) {
  run.set(1);
  SavedRun other;
  other.set(2);
  for (int round = 0; round < 12; ++round) {
    std::vector<pid_t> writers;
    for (const SavedRun* const each : {&run, &other}) {
      if (writers.emplace_back(fork()) != 0) continue;
      try {
        while (true) save_checkpoint(path / "", each->model, each->optimizer, {{"value", each == &run ? "1" : "2"}});
      } catch (...) {
        _exit(1);
      }
    }
    std::this_thread::sleep_for(std::chrono::microseconds(300 * round * round));
    for (const pid_t writer : writers) kill(writer, SIGKILL);
    for (const pid_t writer : writers) {
      int status = 0;
      waitpid(writer, &status, 0);
      EXPECT_TRUE(WIFSIGNALED(status));
    }
    if (!exists(path)) continue;
    SavedRun().load(path);
    EXPECT_LE(files_in(path).size(), 5U);
  }
  run.save(path / "", 3);
  EXPECT_EQ(files_in(path).size(), 3U);
}

TEST_F(CheckpointFolder, MayBeReadWhileItIsReplaced) {
  run.save(path / "", 1);
  for (int round = 0; round < 20; ++round) {
    save_checkpoint_in_background(path, run.model, run.optimizer, {{"round", std::to_string(round)}});
    while (safetensors::load_metadata("test", path)["round"] != std::to_string(round)) std::this_thread::yield();
  }
  wait_for_checkpoint();
  expect_no_litter();
}

TEST_F(CheckpointFolder, ASingleFileRemovesWhatAKilledProcessLeft) {
  const auto long_ago = fs::file_time_type::clock::now() - std::chrono::hours(100);
  for (const char* name : {"run.1f-18c0ffee18c0ffee.tmp", "run.1-2.tmp", "run2.1f-18c0ffee18c0ffee.tmp"}) {
    write_bytes(folder / name, "old");
    last_write_time(folder / name, long_ago);
  }
  write_bytes(folder / "run.2f-18c0ffee18c0ffee.tmp", "another rank's, under way");
  run.save(path, 1);
  EXPECT_FALSE(exists(folder / "run.1f-18c0ffee18c0ffee.tmp"));
  EXPECT_EQ(files_in(folder.path()).size(), 4U);
}

TEST_F(CheckpointFolder, ASaveInTheBackgroundHasTheValuesOfItsStart) {
  for (const fs::path& target : {path / "", folder / "file"}) {
    run.set(1);
    save_checkpoint_in_background(target, run.model, run.optimizer, {{"value", "1"}});
    run.set(2);
    EXPECT_EQ(run.load(target), 1);
  }
}

TEST_F(CheckpointFolder, AFailureInTheBackgroundIsHeardOnceOnCpu) {
  const auto start = [&] { save_checkpoint_in_background(folder / "absent/run", run.model, run.optimizer); };
  using Action = std::function<void()>;
  for (const Action& next : {Action(wait_for_checkpoint), Action([&] { run.save(path, 1); }), Action(start)}) {
    start();
    test::expect_error(next, "absent/run: No such file");
    wait_for_checkpoint();
  }
  const auto start_and_exit = [&] {
    start();
    std::exit(0);
  };
  EXPECT_EXIT(start_and_exit(), ::testing::ExitedWithCode(1), "absent/run: No such file");
}

struct TiedPair : nn::Module {
  TiedPair() {
    register_parameter("a", a);
    register_parameter("tied", a);
    register_parameter("b", b);
  }
  Tensor a = zeros({2});
  Tensor b = zeros({3});
};

TEST(PlainWeights, LoadByNameOrChangeNothing) {
  const TemporaryFolder folder;
  const fs::path path = folder / "weights";
  TiedPair model;
  save_safetensors(path, {.tensors = {{"tied", ones({2}, DType::BFloat16)}, {"b", ones({4})}}});
  test::expect_error([&] { load_weights(path, model, false); }, "\"b\" is f32[4], and must be f32[3]");
  save_safetensors(path, {.tensors = {{"tied", ones({2}, DType::BFloat16)}, {"c", ones({4})}}});
  test::expect_error([&] { load_weights(path, model); }, "unexpected tensor \"c\"");
  test::expect_values(model.a, {0, 0}, 0);
  const nn::IncompatibleKeys left_out = load_weights(path, model, false);
  EXPECT_EQ(left_out.missing_keys, std::vector<std::string>{"b"});
  EXPECT_EQ(left_out.unexpected_keys, std::vector<std::string>{"c"});
  test::expect_values(model.a, {1, 1}, 0);
  save_checkpoint(path, model, optim::SGD(model.parameters()));
  test::expect_error([&] { load_weights(path, model, false); }, "use load_checkpoint");
}

TEST(Slabs, CoverATensorInOrderAndAreSmall) {
  for (const Shape& shape : {Shape{}, Shape{3, 0}, Shape{5'000'000}, Shape{7, 400'000}, Shape{2, 3, 1'500'000, 2}}) {
    std::int64_t next = 0;
    for (const safetensors::Box& slab : safetensors::slabs_of(DType::Float32, shape)) {
      EXPECT_LE(slab.shape.numel() * 4, safetensors::slab_bytes);
      for_each_run(shape, slab, [&](std::int64_t first, std::int64_t count) {
        EXPECT_EQ(std::pair(first, count), std::pair(next, slab.shape.numel()));
        next += count;
      });
    }
    EXPECT_EQ(next, shape.numel());
  }
}

}  // namespace
}  // namespace warmfuse
