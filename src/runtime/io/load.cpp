// Loads checkpoints and plain weights into a model, however that is cut.

#include <algorithm>
#include <charconv>
#include <unordered_map>
#include <utility>

#include "runtime/io/format.h"
#include "runtime/io/generators.h"
#include "runtime/io/named_state.h"
#include "runtime/io/safetensors.h"
#include "runtime/nn/state.h"
#include "support/error.h"
#include "support/text.h"
#include "warmfuse/checkpoint.h"
#include "warmfuse/placement.h"

namespace warmfuse {
namespace checkpoints {
namespace {

using safetensors::Metadata;
using safetensors::Reader;

void check_version(const Metadata& metadata) {
  const std::uint64_t version = number_at(metadata, version_key);
  if (version >= 1 && version <= folder_version) return;
  fail("the checkpoint has format version {}, and this warmfuse reads versions 1 to {}{}", version, folder_version,
       version > folder_version ? "; open it with a later warmfuse" : "");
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

/// Another job may replace a folder's checkpoint between the moments at which two ranks open it.
void check_same_save(const std::filesystem::path& path, const Metadata& metadata, const Groups& groups) {
  const std::string place = absolute(path).string() + '\0';
  const Entries saves =
      merge_entries(groups, {{place + (metadata.contains(save_key) ? metadata.at(save_key) : ""), ""}}, loading);
  const auto share_place = [](const auto& a, const auto& b) {
    return b.first.starts_with(a.first.substr(0, a.first.find('\0') + 1));
  };
  if (std::ranges::adjacent_find(saves, share_place) != saves.end())
    fail("the ranks have found different checkpoints there; if another job has just saved one, load again");
}

/// Opens a file for `tensors`. The ranks that hold them call `check`, and go on to `commit` only if it fails on none.
void load_together(std::string_view call, const std::filesystem::path& path, const NamedTensors& tensors,
                   bool with_optimizer, safetensors::MetadataCheck check_metadata,
                   FunctionRef<void(const Reader&, Intake&)> check, FunctionRef<void()> commit) {
  wait_for_checkpoint();
  const std::string context = fmt::format("{}: {}", call, path.string());
  const DeviceScope on_cpu(Device::cpu());
  std::optional<Shards> shards;
  safetensors::with_context(context, [&] { shards.emplace(tensors, loading); });
  std::optional<Reader> reader;
  std::optional<Intake> intake;
  Entries failures;
  try {
    safetensors::with_context(context, [&] {
      reader.emplace(path, check_metadata);
      check(*reader, intake.emplace(*reader, *shards));
    });
  } catch (const Error& error) {
    failures[error.what()];
  }
  const Groups groups = loading_groups(tensors, with_optimizer);
  const Entries all = merge_entries(groups, failures, loading);
  if (!all.empty()) throw_error((failures.empty() ? all : failures).begin()->first);
  safetensors::with_context(context, [&] { check_same_save(path, reader->metadata, groups); });
  commit();
  safetensors::with_context(context + ": it is loaded only in part", [&] { intake->fill(); });
}

/// Returns the optimizer's state dict.
NamedTensors check_tensors(const Reader& reader, Intake& intake, const NamedTensors& tensors, const nn::Module& model,
                           const optim::Optimizer* optimizer) {
  // Format 1 has the optimizer's state by position, and no values of unnamed parameters.
  const bool by_name = number_at(reader.metadata, version_key) > 1;
  const std::map<std::string, Tensor> targets(tensors.begin(), tensors.end());
  NamedTensors of_model;
  NamedTensors unnamed;
  NamedTensors unnamed_targets;
  Saved state;
  for (const Stored& stored : reader.tensors) {
    const std::string& name = stored.name;
    const auto target = targets.find(name);
    const auto stand_in = [&] {
      return target == targets.end() ? Intake::stand_in(stored)
                                     : intake.stand_in(stored, target->second, target->second);
    };
    if (name.starts_with(model_prefix)) {
      of_model.emplace_back(name.substr(model_prefix.size()), stand_in());
    } else if (name.starts_with(optimizer_prefix)) {
      state.emplace(name, &stored);
    } else if (!by_name || !name.starts_with(unnamed_prefix)) {
      fail("tensor '{}' belongs to neither the model nor the optimizer", excerpt(name));
    } else if (target != targets.end()) {
      unnamed.emplace_back(name, stand_in());
      unnamed_targets.emplace_back(*target);
    }
  }
  model.check_state_dict(of_model);
  if (optimizer == nullptr) return {};
  runtime::match_state(unnamed_targets, unnamed, true);
  NamedTensors of_optimizer = by_name ? state_by_name(std::move(state), tensors, *optimizer, intake)
                                      : state_by_position(state, *optimizer, intake);
  optimizer->check_state_dict(of_optimizer);
  return of_optimizer;
}

Metadata restore_from(const std::filesystem::path& path, nn::Module& model, optim::Optimizer* optimizer,
                      GradScaler* scaler) {
  const NamedTensors tensors = named_tensors(model, optimizer);
  Metadata metadata;
  std::optional<SavedGenerators> generators;
  NamedTensors state;
  const auto check = [&](const Reader& reader, Intake& intake) {
    metadata = reader.metadata;
    check_version(metadata);
    intake.verify(number_at(metadata, version_key));
    generators.emplace(metadata, shard_groups(tensors));
    state = check_tensors(reader, intake, tensors, model, optimizer);
    if (scaler != nullptr) scaler->check_state_dict(scaler_state_in(metadata));
  };
  const auto commit = [&] {
    if (optimizer != nullptr) {
      optimizer->load_state_dict(state);
      generators->restore();
    }
    if (scaler != nullptr) scaler->load_state_dict(scaler_state_in(metadata));
  };
  load_together(
      "load_checkpoint", path, tensors, optimizer != nullptr, [](const Metadata& read) { check_version(read); }, check,
      commit);
  std::erase_if(metadata, [](const auto& item) { return item.first.starts_with(reserved_prefix); });
  return metadata;
}

}  // namespace
}  // namespace checkpoints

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

nn::IncompatibleKeys load_weights(const std::filesystem::path& path, nn::Module& model, bool strict) {
  using namespace checkpoints;
  const NamedTensors tensors = model.state_dict(true);
  nn::IncompatibleKeys left_out;
  const auto check = [&](const Reader& reader, Intake& intake) {
    if (reader.metadata.contains(version_key)) fail("it is a checkpoint; use load_checkpoint");
    std::map<std::string, Tensor> missing(tensors.begin(), tensors.end());
    std::unordered_map<const runtime::TensorImpl*, Tensor> found;
    NamedTensors state;
    for (const Stored& stored : reader.tensors) {
      const auto target = missing.extract(stored.name);
      state.emplace_back(stored.name,
                         target ? intake.stand_in(stored, target.mapped(), target.mapped()) : Intake::stand_in(stored));
      if (target) found.emplace(target.mapped().impl().get(), state.back().second);
      if (!target) left_out.unexpected_keys.push_back(stored.name);
    }
    // Files have a tied weight under one of its names.
    for (const auto& [name, tensor] : tensors) {
      if (!missing.contains(name)) continue;
      const auto tied = found.find(tensor.impl().get());
      if (tied != found.end()) state.emplace_back(name, tied->second);
      if (tied == found.end()) left_out.missing_keys.push_back(name);
    }
    model.check_state_dict(state, strict);
  };
  load_together("load_weights", path, tensors, false, [](const Metadata& /*any*/) {}, check, [] {});
  return left_out;
}

}  // namespace warmfuse
