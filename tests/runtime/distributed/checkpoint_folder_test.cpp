// Checkpoints that all ranks write, and of which each reads its part.

#include <fstream>

#include "file_size_limit.h"
#include "shared_folder.h"

namespace warmfuse::test {
namespace {

/// Two tables of several slabs each, of which one is cut by rows and the other by columns.
struct CutTables : nn::Module {
  static Tensor whole(double offset) { return (arange(4096 * 384).to(DType::Float32) + offset).reshape({4096, 384}); }

  explicit CutTables(double offset, const ProcessGroup& group = {})
      : rows(own_part(whole(offset), 0, group).clone()), columns(own_part(whole(offset), 1, group).clone()) {
    dist::mark_sharded(rows, group, 0);
    dist::mark_sharded(columns, group, 1);
    register_parameter("rows", rows);
    register_parameter("columns", columns);
    optimizer.emplace(parameters());
  }
  void expect(double offset, const ProcessGroup& group = {}) const {
    EXPECT_EQ(amax(abs(rows - own_part(whole(offset), 0, group))).item<float>(), 0);
    EXPECT_EQ(amax(abs(columns - own_part(whole(offset), 1, group))).item<float>(), 0);
  }

  Tensor rows;
  Tensor columns;
  std::optional<optim::SGD> optimizer;
};

std::int64_t bytes_read_so_far() {
  std::string label;
  std::int64_t bytes = 0;
  std::ifstream("/proc/thread-self/io") >> label >> bytes;
  return bytes;
}

TEST(FolderCheckpoints, PeersEachWriteAShardBesideOtherExchangesAndAnyJobLoadsThem) {
  const SharedFolder folder;
  for (const char* name : {"run/", "file"}) {
    CutTables tables(1);
    save_checkpoint_in_background(folder / name, tables, *tables.optimizer);
    for (const Tensor& table : tables.parameters()) table.detach().zero_();
    EXPECT_EQ(all_reduce(ones({})).item<int>(), rank_count());
    for (const ProcessGroup& group : {ProcessGroup(), ProcessGroup::self()}) {
      CutTables loaded(0, group);
      load_checkpoint(folder / name, loaded, *loaded.optimizer);
      loaded.expect(1, group);
    }
  }
  const auto is_table = [](const std::filesystem::path& file) { return file_size(file) / (4096 * 384 * 4) == 1; };
  EXPECT_EQ(std::ranges::count_if(files_in(folder / "run"), is_table), 2);
}

TEST(FolderCheckpoints, PeersReadOnlyTheirPartsOfPlainWeights) {
  const SharedFolder folder;
  if (own_rank() == 0)
    save_safetensors(folder / "weights",
                     {.tensors = {{"rows", CutTables::whole(1)}, {"columns", CutTables::whole(1)}}});
  ProcessGroup().barrier();
  CutTables tables(0);
  load_weights(folder / "weights", tables);
  tables.expect(1);
  const std::int64_t before = bytes_read_so_far();
  load_weights(folder / "weights", tables);
  EXPECT_LT(bytes_read_so_far() - before, 2 * tables.rows.numel() * 4 + 10'000);
}

TEST(FolderCheckpoints, PeersAllHearOfWhatFailsOnOne) {
  const SharedFolder folder;
  CutTables saved(1);
  save_checkpoint(folder / "run/", saved, *saved.optimizer);
  const std::size_t files = files_in(folder / "run").size();
  CutTables tables(2);
  {
    std::optional<FileSizeLimit> limit;
    if (own_rank() == 1) limit.emplace(1'000'000);
    save_checkpoint_in_background(folder / "run", tables, *tables.optimizer);
    expect_error(wait_for_checkpoint, "on rank 1: File too large");
  }
  expect_error([&] { save_checkpoint(folder / std::to_string(own_rank()) / "", tables, *tables.optimizer); },
               "all ranks must name one folder");
  ProcessGroup().barrier();
  EXPECT_EQ(files_in(folder / "run").size(), files);
  EXPECT_EQ(files_in(folder / "").size(), 1U);
  load_checkpoint(folder / "run", tables);
  tables.expect(1);

  ProcessGroup().barrier();
  for (const std::filesystem::path& file : files_in(folder / "run")) {
    if (own_rank() != 0 || file_size(file) < 1'000'000) continue;
    std::string bytes = read_bytes(file);
    if (bytes.find(R"("model.rows")") == std::string::npos) continue;
    bytes[bytes.size() - 1000] ^= 1;  // Among the last rank's rows.
    write_bytes(file, bytes);
  }
  ProcessGroup().barrier();
  CutTables untouched(3);
  expect_error([&] { load_checkpoint(folder / "run", untouched); }, "with tensor 'model.rows'");
  untouched.expect(3);
}

TEST(FolderCheckpoints, PeersRefuseToMixTwoSaves) {
  const SharedFolder folder;
  dist::ColumnParallelLinear model(2, 4);
  for (const char* name : {"0/", "1/"}) save_checkpoint(folder / name, model, optim::SGD(model.parameters()));
  // One name leads each rank to another folder, as if that had been replaced in between.
  const std::filesystem::path home = std::filesystem::current_path();
  std::filesystem::current_path(folder / (own_rank() == 0 ? "0" : "1"));
  expect_error([&] { load_checkpoint("/proc/self/cwd", model); }, "the ranks have found different checkpoints");
  std::filesystem::current_path(home);
}

}  // namespace
}  // namespace warmfuse::test
