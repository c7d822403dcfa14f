#pragma once

#include <warmfuse/warmfuse.h>

#include <cstdint>
#include <filesystem>
#include <map>
#include <set>
#include <string>

#include "model.h"
#include "run_folder.h"

// Writes a model as transformers does, and its adapters as PEFT does.
namespace examples {

/// The bytes of files, by their names.
using Files = std::map<std::string, std::string>;

/// All but the weights, for a copy of the model in `folder` that is in float32.
inline Files files_beside_weights(const std::filesystem::path& folder, const ModelConfig& config) {
  Files files;
  for (const char* name :
       {"generation_config.json", "tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json",
        "merges.txt", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "chat_template.json"}) {
    if (exists(folder / name)) files[name] = read_file(folder / name);
  }
  Json fields = config_fields(folder).json();
  fields["dtype"] = "float32";
  if (fields.contains("torch_dtype")) fields["torch_dtype"] = "float32";
  fields["tie_word_embeddings"] = config.is_tied;
  files["config.json"] = indented(fields);
  return files;
}

/// Adapters are merged into the weights.
inline void save_pretrained(const std::filesystem::path& folder, const LanguageModel& model, const Files& files) {
  const auto guard = wf::no_grad();
  std::map<std::string, wf::Tensor> weights = model.weights();
  for (const auto& [name, projection] : model.projections()) {
    if (projection.down.defined()) weights.at(name + ".weight") = projection.merged();
  }
  wf::save_safetensors(folder / "model.safetensors",
                       {.tensors = {weights.begin(), weights.end()}, .metadata = {{"format", "pt"}}});
  for (const auto& [name, bytes] : files) write_file(folder / name, bytes);
}

/// `base` is the folder of the model that they were trained on.
inline void save_adapters(const std::filesystem::path& folder, const LanguageModel& model, const std::string& base) {
  wf::TensorFile file = {.metadata = {{"format", "pt"}}};
  std::set<std::string> targets;
  for (const auto& [name, projection] : model.projections()) {
    file.tensors.emplace_back("base_model.model." + name + ".lora_A.weight", projection.down);
    file.tensors.emplace_back("base_model.model." + name + ".lora_B.weight", projection.up);
    targets.insert(name.substr(name.rfind('.') + 1));
  }
  const std::int64_t rank = file.tensors[0].second.size(0);
  const Json config = {{"peft_type", "LORA"},
                       {"task_type", "CAUSAL_LM"},
                       {"base_model_name_or_path", base},
                       {"r", rank},
                       {"lora_alpha", rank * static_cast<std::int64_t>(Projection::adapter_scale)},
                       {"target_modules", targets},
                       {"fan_in_fan_out", model.config().is_gpt2}};
  create_directory(folder);
  wf::save_safetensors(folder / "adapter_model.safetensors", file);
  write_file(folder / "adapter_config.json", indented(config));
}

}  // namespace examples
