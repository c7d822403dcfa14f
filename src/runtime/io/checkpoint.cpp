#include "warmfuse/checkpoint.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <climits>
#include <functional>
#include <utility>

#include "runtime/io/checksum.h"
#include "runtime/io/generators.h"
#include "runtime/io/named_state.h"
#include "runtime/io/safetensors.h"
#include "runtime/nn/state.h"
#include "support/error.h"
#include "support/settings.h"
#include "support/text.h"
#include "warmfuse/autograd.h"
#include "warmfuse/placement.h"

namespace warmfuse {
namespace checkpoints {
namespace {

using safetensors::Metadata;

constexpr std::uint64_t format_version = 2;

constexpr const char* reserved_prefix = "warmfuse.";
constexpr const char* version_key = "warmfuse.checkpoint_version";
constexpr std::string_view scaler_prefix = "warmfuse.scaler.";

void check_version(const Metadata& metadata) {
  const std::uint64_t version = number_at(metadata, version_key);
  if (version >= 1 && version <= format_version) return;
  fail("the checkpoint has format version {}, and this warmfuse reads versions 1 to {}{}", version, format_version,
       version > format_version ? "; open it with a later warmfuse" : "");
}

/// Of the ranks that name one file on one host, the first writes it.
bool is_writer(const std::filesystem::path& path, const Groups& groups) {
  if (groups.empty()) return true;
  std::array<char, HOST_NAME_MAX + 1> host{};
  gethostname(host.data(), host.size() - 1);
  std::error_code unknown;  // Writing reports it.
  const std::string place = fmt::format("{}:{}", host.data(), std::filesystem::absolute(path, unknown).string());
  const std::string rank = std::to_string(settings().rank.value_or(0));
  return merge_entries(groups, {{place, rank}}).at(place) == rank;
}

GradScaler::StateDict scaler_state_in(const Metadata& metadata) {
  GradScaler::StateDict state;
  for (const auto& [key, text] : metadata) {
    if (!key.starts_with(scaler_prefix)) continue;
    const auto [end, error] =
        std::from_chars(text.data(), text.data() + text.size(), state[key.substr(scaler_prefix.size())]);
    if (error != std::errc() || end != text.data() + text.size())
      fail("{} is '{}', not a number", excerpt(key), excerpt(text));
  }
  return state;
}

/// The file is empty on a rank that does not write.
TensorFile contents_of(const NamedTensors& tensors, const optim::Optimizer& optimizer, const Metadata& metadata,
                       const GradScaler::StateDict& scaler, const Groups& groups, bool writes) {
  for (const auto& [key, value] : metadata) {
    if (key.starts_with(reserved_prefix)) fail("the key '{}' is reserved", key);
  }
  TensorFile file = {.metadata = metadata};
  file.metadata[version_key] = std::to_string(format_version);
  for (const auto& [name, value] : scaler)
    file.metadata[fmt::format("{}{}", scaler_prefix, name)] = fmt::to_string(value);
  file.metadata.merge(describe_generators(groups, shard_groups(tensors)));
  Parts parts;
  for (const auto& [name, tensor] : tensors)
    parts[name] = {.value = tensor, .spread = runtime::find_spread(*tensor.impl())};
  add_optimizer(parts, tensors, optimizer, groups);
  file.tensors = make_whole(std::move(parts), groups, writes);
  // The model's come first, and in its order.
  std::map<std::string_view, std::size_t> from_end;
  for (std::size_t i = 0; i < tensors.size(); ++i) from_end[tensors[i].first] = tensors.size() - i;
  std::ranges::stable_sort(file.tensors, std::greater(), [&](const auto& named) {
    return from_end.contains(named.first) ? from_end.at(named.first) : 0;
  });
  file.metadata[checksum_key] = checksum_of(file);
  return file;
}

/// A file that has been found to fit, with this rank's parts of its tensors.
struct Checked {
  NamedTensors model;
  NamedTensors unnamed_targets;
  Tensors unnamed;
  NamedTensors optimizer;
  std::optional<SavedGenerators> generators;
};

Checked check_contents(const TensorFile& file, const NamedTensors& tensors, const Shards& shards,
                       const nn::Module& model, const optim::Optimizer* optimizer) {
  const auto checksum = file.metadata.find(checksum_key);
  if (checksum != file.metadata.end() && checksum->second != checksum_of(file)) {
    fail("the contents do not match their checksum; if they were edited on purpose, remove {} from the metadata",
         checksum_key);
  }
  // Format 1 has each rank's own parts, the optimizer's state by position, and no values of unnamed parameters.
  const bool by_name = number_at(file.metadata, version_key) > 1;
  Checked checked;
  checked.generators.emplace(file.metadata, shard_groups(tensors));

  const Saved targets(tensors.begin(), tensors.end());
  NamedTensors unnamed;
  Saved state;
  for (const auto& [name, saved] : file.tensors) {
    const auto target = targets.find(name);
    const Tensor part = target == targets.end() ? saved : shards.part_of(target->second, name, saved, !by_name);
    if (name.starts_with(model_prefix)) {
      checked.model.emplace_back(name.substr(model_prefix.size()), part);
    } else if (name.starts_with(optimizer_prefix)) {
      state.emplace(name, saved);
    } else if (!by_name || !name.starts_with(unnamed_prefix)) {
      fail("tensor '{}' belongs to neither the model nor the optimizer", excerpt(name));
    } else if (target != targets.end()) {
      unnamed.emplace_back(name, part);
      checked.unnamed_targets.emplace_back(*target);
    }
  }
  model.check_state_dict(checked.model);
  if (optimizer == nullptr) return checked;
  checked.unnamed = runtime::match_state(checked.unnamed_targets, unnamed, true);
  checked.optimizer = by_name ? state_by_name(std::move(state), tensors, *optimizer, shards)
                              : state_by_position(state, *optimizer, shards);
  optimizer->check_state_dict(checked.optimizer);
  return checked;
}

Metadata restore_from(const std::filesystem::path& path, nn::Module& model, optim::Optimizer* optimizer,
                      GradScaler* scaler) {
  const NamedTensors tensors = named_tensors(model, optimizer);
  const Shards shards(tensors);
  const DeviceScope on_cpu(Device::cpu());  // A GPU may have room only for its own part.
  TensorFile file = safetensors::load("load_checkpoint", path, [](const Metadata& read) { check_version(read); });
  Checked checked;
  try {
    checked = check_contents(file, tensors, shards, model, optimizer);
    if (scaler != nullptr) scaler->check_state_dict(scaler_state_in(file.metadata));
  } catch (const Error& error) {
    fail("load_checkpoint: {}: {}", path.string(), error.what());
  }
  model.load_state_dict(checked.model);
  if (optimizer != nullptr) {
    runtime::write_state(checked.unnamed_targets, checked.unnamed);
    optimizer->load_state_dict(checked.optimizer);
    checked.generators->restore();
  }
  if (scaler != nullptr) scaler->load_state_dict(scaler_state_in(file.metadata));
  std::erase_if(file.metadata, [](const auto& item) { return item.first.starts_with(reserved_prefix); });
  return std::move(file.metadata);
}

}  // namespace
}  // namespace checkpoints

void save_checkpoint(const std::filesystem::path& path, const nn::Module& model, const optim::Optimizer& optimizer,
                     const std::map<std::string, std::string>& metadata) {
  save_checkpoint(path, model, optimizer, metadata, GradScaler({.enabled = false}));
}

void save_checkpoint(const std::filesystem::path& path, const nn::Module& model, const optim::Optimizer& optimizer,
                     const std::map<std::string, std::string>& metadata, const GradScaler& scaler) {
  using namespace checkpoints;
  const GradMode guard = no_grad();
  const NamedTensors tensors = named_tensors(model, &optimizer);
  const Groups groups = cut_groups(tensors);
  const bool writes = is_writer(path, groups);
  TensorFile file;
  try {
    file = contents_of(tensors, optimizer, metadata, scaler.state_dict(), groups, writes);
  } catch (const Error& error) {
    fail("save_checkpoint: {}: {}", path.string(), error.what());
  }
  // No rank returns before the file is there, and all hear if it is not.
  Entries failures;
  try {
    if (writes) save_safetensors(path, file);
  } catch (const Error& error) {
    failures[error.what()];
  }
  failures = merge_entries(groups, failures);
  if (!failures.empty()) throw_error(failures.begin()->first);
}

std::map<std::string, std::string> load_checkpoint(const std::filesystem::path& path, nn::Module& model,
                                                   optim::Optimizer& optimizer) {
  return checkpoints::restore_from(path, model, &optimizer, nullptr);
}

std::map<std::string, std::string> load_checkpoint(const std::filesystem::path& path, nn::Module& model,
                                                   optim::Optimizer& optimizer, GradScaler& scaler) {
  return checkpoints::restore_from(path, model, &optimizer, &scaler);
}

std::map<std::string, std::string> load_checkpoint(const std::filesystem::path& path, nn::Module& model) {
  return checkpoints::restore_from(path, model, nullptr, nullptr);
}

}  // namespace warmfuse
