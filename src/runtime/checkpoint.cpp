#include "warmfuse/checkpoint.h"

#include <algorithm>
#include <charconv>
#include <utility>

#include "cache/key.h"
#include "runtime/safetensors.h"
#include "support/error.h"
#include "support/text.h"
#include "warmfuse/random.h"

namespace warmfuse {
namespace {

using safetensors::Metadata;

constexpr std::uint64_t format_version = 1;

constexpr const char* model_prefix = "model.";
constexpr const char* optimizer_prefix = "optimizer.";

constexpr const char* reserved_prefix = "warmfuse.";
constexpr const char* version_key = "warmfuse.checkpoint_version";
constexpr const char* seed_key = "warmfuse.random_seed";
constexpr const char* counter_key = "warmfuse.random_counter";
constexpr const char* checksum_key = "warmfuse.checksum";

struct Checkpoint {
  NamedTensors model;
  NamedTensors optimizer;
  RandomState random;
  Metadata metadata;
};

/// Safetensors itself would not notice a changed element. This covers the content, whatever its order in the file.
/// It is part of the format, and so are the ways in which it feeds the Hasher.
std::string checksum_of(const TensorFile& file) {
  cache::Hasher hasher;
  for (const auto& [key, value] : file.metadata) {
    if (key != checksum_key) hasher.add(key).add(value);
  }
  std::string bytes;
  for (const auto& [name, tensor] : std::map<std::string, Tensor>(file.tensors.begin(), file.tensors.end())) {
    bytes.resize(tensor.numel() * size_of(tensor.dtype()));
    tensor.read(tensor.dtype(), std::as_writable_bytes(std::span(bytes)));
    hasher.add(name).add(name_of(tensor.dtype())).add_all(tensor.shape()).add(bytes);
  }
  return cache::to_string(hasher.finish());
}

std::uint64_t number_at(const Metadata& metadata, const char* key) {
  const auto found = metadata.find(key);
  if (found == metadata.end()) fail("not a checkpoint: its metadata has no {}", key);
  const std::string& text = found->second;
  std::uint64_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size())
    fail("{} is '{}', not a whole number", key, excerpt(text));
  return value;
}

void check_version(const Metadata& metadata) {
  const std::uint64_t version = number_at(metadata, version_key);
  if (version == format_version) return;
  fail("the checkpoint has format version {}, and this warmfuse reads version {}{}", version, format_version,
       version > format_version ? "; open it with a later warmfuse" : "");
}

Checkpoint unpack(const TensorFile& file) {
  const auto checksum = file.metadata.find(checksum_key);
  if (checksum != file.metadata.end() && checksum->second != checksum_of(file)) {
    fail("the contents do not match their checksum; if they were edited on purpose, remove {} from the metadata",
         checksum_key);
  }

  Checkpoint result;
  result.random = {.seed = number_at(file.metadata, seed_key), .counter = number_at(file.metadata, counter_key)};
  result.metadata = file.metadata;
  std::erase_if(result.metadata, [](const auto& item) { return item.first.starts_with(reserved_prefix); });
  for (const auto& [name, tensor] : file.tensors) {
    const bool of_model = name.starts_with(model_prefix);
    if (!of_model && !name.starts_with(optimizer_prefix)) {
      fail("tensor '{}' belongs to neither the model nor the optimizer", excerpt(name));
    }
    (of_model ? result.model : result.optimizer).emplace_back(name.substr(name.find('.') + 1), tensor);
  }
  return result;
}

/// Reads a checkpoint, and throws unless it fits the model and any optimizer.
Checkpoint read_checked(const std::filesystem::path& path, const nn::Module& model, const optim::Optimizer* optimizer) {
  const TensorFile file =
      safetensors::load("load_checkpoint", path, [](const Metadata& metadata) { check_version(metadata); });
  try {
    Checkpoint saved = unpack(file);
    model.check_state_dict(saved.model);
    if (optimizer != nullptr) optimizer->check_state_dict(saved.optimizer);
    return saved;
  } catch (const Error& error) {
    fail("load_checkpoint: {}: {}", path.string(), error.what());
  }
}

}  // namespace

void save_checkpoint(const std::filesystem::path& path, const nn::Module& model, const optim::Optimizer& optimizer,
                     const Metadata& metadata) {
  for (const auto& [key, value] : metadata) {
    if (key.starts_with(reserved_prefix)) fail("save_checkpoint: {}: the key '{}' is reserved", path.string(), key);
  }
  TensorFile file = {.metadata = metadata};
  for (const auto& [name, tensor] : model.state_dict()) file.tensors.emplace_back(model_prefix + name, tensor);
  for (const auto& [name, tensor] : optimizer.state_dict()) file.tensors.emplace_back(optimizer_prefix + name, tensor);
  const RandomState random = get_rng_state();
  file.metadata[version_key] = std::to_string(format_version);
  file.metadata[seed_key] = std::to_string(random.seed);
  file.metadata[counter_key] = std::to_string(random.counter);
  file.metadata[checksum_key] = checksum_of(file);
  save_safetensors(path, file);
}

Metadata load_checkpoint(const std::filesystem::path& path, nn::Module& model, optim::Optimizer& optimizer) {
  Checkpoint saved = read_checked(path, model, &optimizer);
  model.load_state_dict(saved.model);
  optimizer.load_state_dict(saved.optimizer);
  set_rng_state(saved.random);
  return std::move(saved.metadata);
}

Metadata load_checkpoint(const std::filesystem::path& path, nn::Module& model) {
  Checkpoint saved = read_checked(path, model, nullptr);
  model.load_state_dict(saved.model);
  return std::move(saved.metadata);
}

}  // namespace warmfuse
