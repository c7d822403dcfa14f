// Safetensors files, checkpoints, and folders of shards.

#include <array>
#include <cstring>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "fuzz/checks.h"
#include "fuzz/mutations.h"
#include "fuzz/readers.h"
#include "kept_model.h"
#include "locations.h"
#include "runtime/io/format.h"
#include "runtime/io/safetensors.h"
#include "runtime/io/safetensors_reader.h"
#include "temporary_folder.h"

namespace warmfuse::fuzz {
namespace {

Inputs tensor_files() {
  TensorFile file = {.tensors = {{"none", zeros({2, 0})}, {"one", tensor({1.5}, {})}}, .metadata = {{"k", "\"ü\""}}};
  using enum DType;
  for (const DType dtype : {Bool, UInt8, Int32, Int64, Float16, BFloat16, Float32})
    file.tensors.emplace_back(name_of(dtype), eye(1, 2, dtype));
  const std::string bytes = written_by([&](const std::filesystem::path& path) { save_safetensors(path, file); });
  return {bytes, unframed(bytes)};
}

bool read_tensor_file(std::string_view input) {
  const std::string bytes = framed(input);
  const std::string path = file_of(bytes);
  return accepts(path, [&] {
    const TensorFile file = load_safetensors(path);
    std::uint64_t length = 0;
    std::memcpy(&length, bytes.data(), sizeof length);
    const auto header = nlohmann::json::parse(bytes.substr(sizeof length, length));
    std::string_view data = std::string_view(bytes).substr(sizeof length + length);
    std::set<std::string> names;
    for (const auto& [name, tensor] : file.tensors) {
      require(names.insert(name).second, "a name comes twice");
      const auto [begin, end] = header.at(name).at("data_offsets").get<std::array<std::size_t, 2>>();
      const std::string elements = elements_of(tensor);
      const bool is_widened = elements.size() > end - begin;
      require(is_widened || data.starts_with(elements), "a tensor is not the file's data");
      data.remove_prefix(end - begin);
    }
    require(data.empty(), "some of the file's data is in no tensor");
  });
}

// Checkpoints. Those of each format hold the same run.

struct Trainee {
  KeptModel model;
  optim::SGD optimizer{model.parameters(), {.momentum = 0.5}};

  std::string state() const {
    std::string bytes;
    for (const NamedTensors& part : {model.state_dict(), optimizer.state_dict()}) {
      for (const auto& [name, tensor] : part) bytes += elements_of(tensor);
    }
    const RandomState random = get_rng_state();
    return bytes + std::to_string(random.seed) + ' ' + std::to_string(random.counter);
  }
};

std::filesystem::path kept(const std::string& name) { return test::source_path("tests/checkpoints/" + name); }

/// Without the checksum, changes reach the checks that lie behind it.
std::string unsealed(std::string_view input, const char* metadata) {
  nlohmann::json header = nlohmann::json::parse(take_line(input));
  header.at(metadata).erase(checkpoints::checksum_key);
  return header.dump().append("\n").append(input);
}

bool restores(const std::filesystem::path& path) {
  static auto* const trainee = new Trainee;
  static const std::string saved = [] {
    load_checkpoint(kept("version_2_sgd.safetensors"), trainee->model, trainee->optimizer);
    return trainee->state();
  }();
  const std::string before = trainee->state();
  if (!accepts(path.string(), [&] { load_checkpoint(path, trainee->model, trainee->optimizer); })) {
    require(trainee->state() == before, "a refused checkpoint was loaded in part");
    return false;
  }
  const bool is_sealed = safetensors::load_metadata("fuzz", path).contains(checkpoints::checksum_key);
  require(!is_sealed || trainee->state() == saved, "a checksum let a change through");
  return true;
}

Inputs checkpoint_files() {
  Inputs files;
  for (const char* const name : {"version_1_sgd.safetensors", "version_2_sgd.safetensors"}) {
    files.push_back(unframed(read_bytes(kept(name))));
    files.push_back(unsealed(files.back(), "__metadata__"));
  }
  return files;
}

bool read_checkpoint(std::string_view input) { return restores(file_of(framed(input))); }

// An input is a folder's index, in one line, and then its shard.

constexpr const char* kept_shard = "shard-94ce824bcc919428-00000.safetensors";

Inputs checkpoint_folders() {
  const std::filesystem::path folder = kept("version_3_sgd");
  const std::string sealed = nlohmann::json::parse(read_bytes(folder / safetensors::folder_index)).dump() + '\n' +
                             unframed(read_bytes(folder / kept_shard));
  return {sealed, unsealed(sealed, "metadata")};
}

bool read_checkpoint_folder(std::string_view input) {
  const std::filesystem::path folder = scratch_folder() / "checkpoint";
  write_bytes(folder / safetensors::folder_index, take_line(input));
  write_bytes(folder / kept_shard, framed(input));
  return restores(folder);
}

}  // namespace

std::vector<Reader> tensor_readers() {
  return {
      {.name = "safetensors", .seeds = tensor_files, .read = read_tensor_file, .mutate = mutated_json},
      {.name = "checkpoint", .seeds = checkpoint_files, .read = read_checkpoint, .mutate = mutated_json, .rounds = 400},
      {.name = "checkpoint_folder",
       .seeds = checkpoint_folders,
       .read = read_checkpoint_folder,
       .mutate = mutated_json,
       .rounds = 200}};
}

}  // namespace warmfuse::fuzz
