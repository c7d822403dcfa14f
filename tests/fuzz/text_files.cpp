// What people write or edit: einsum's equations, and the texts and model folders of the examples.

#include <algorithm>
#include <cctype>
#include <cmath>

#include "finetune/model.h"
#include "fuzz/checks.h"
#include "fuzz/mutations.h"
#include "fuzz/readers.h"
#include "fuzz/rehearsal.h"
#include "support/text.h"
#include "temporary_folder.h"

namespace warmfuse::fuzz {
namespace {

// Equations. Each letter has a size of its own, and an ellipsis stands for one dimension.

Inputs equations() { return {"bij,bjk->bik", "...ii", "a, Ab ,bc,c...->...A", "abcd,efgh,->hgfedcba", "ij,jk"}; }

Shape sizes_named(std::string_view subscripts) {
  Shape sizes;
  for (std::size_t i = 0; i < subscripts.size() && sizes.size() < max_rank; ++i) {
    const auto letter = static_cast<unsigned char>(subscripts[i]);
    if (std::isalpha(letter) != 0 || i == subscripts.find("...")) sizes.push_back(letter % 4);
  }
  return sizes;
}

bool read_equation(std::string_view input) {
  std::string text(input);
  std::erase(text, ' ');
  const std::size_t arrow = text.find("->");
  std::string lines = text.substr(0, arrow) + ',';
  std::ranges::replace(lines, ',', '\n');
  static const Tensor one = ones({}).requires_grad_();
  const auto call = [&] {
    Tensors operands;
    for (std::string_view rest = lines; !rest.empty() && operands.size() < 20;)
      operands.push_back(one.expand(sizes_named(take_line(rest))));
    const Tensor result = einsum(input, operands);
    // An operand of the most dimensions may have had no room for its ellipsis.
    const bool has_ellipsis =
        lines.find('.') != std::string::npos && std::ranges::count(operands, max_rank, &Tensor::dim) == 0;
    const bool spells_result = arrow != std::string::npos && (has_ellipsis || text.find('.') == std::string::npos);
    require(!spells_result || result.shape() == sizes_named(text.substr(arrow + 2)), "the result has another shape");
    return Tensors{result};
  };
  return accepts("einsum", [&] { rehearse(call); });
}

/// The examples throw runtime errors, which their commands print without control characters.
bool example_accepts(const std::string& subject, const std::function<void()>& action) {
  return accepts(subject, [&] {
    try {
      action();
    } catch (const std::runtime_error& error) {
      throw Error(printable(error.what()));
    }
  });
}

// Texts to train on.

Inputs texts() {
  return {"\xEF\xBB\xBFOne line,\r\nand \xC3\xA4nother.\rA third.\n", std::string("a\0b.c\0d\0e\0", 10)};
}

bool read_training_text(std::string_view input) {
  const std::string path = file_of(input);
  std::string text;
  if (!example_accepts(path, [&] { text = examples::read_text(path); })) return false;
  require(text.find('\r') == std::string::npos, "a line has another end");
  const auto without_marks_and_ends = [](std::string bytes) {
    std::erase_if(bytes, [](char c) { return std::string_view("\r\n\xEF\xBB\xBF").find(c) != std::string_view::npos; });
    return bytes;
  };
  require(without_marks_and_ends(text) == without_marks_and_ends(std::string(input)), "the words have changed");
  require(std::ranges::count(text, '\n') >= std::ranges::count(input, '\n'), "a line was lost");
  return true;
}

// Hugging Face folders. An input has a line for config.json, one for generation_config.json, and then the weights.

using NamedShapes = std::vector<std::pair<std::string, Shape>>;

std::string model_folder(std::string_view config, const NamedShapes& weights) {
  TensorFile file;
  for (const auto& [name, shape] : weights)
    file.tensors.emplace_back(name, from_bytes(std::vector<std::byte>(2 * shape.numel()), shape, DType::Float16));
  return examples::Json::parse(config).dump() + "\n{\"eos_token_id\":[1,2]}\n" +
         unframed(written_by([&](const std::filesystem::path& path) { save_safetensors(path, file); }));
}

Inputs model_folders() {
  NamedShapes gpt2 = {{"wte.weight", {3, 2}}, {"wpe.weight", {4, 2}}, {"h.0.attn.bias", {1}}};
  for (const auto& [name, shape] : NamedShapes{{"h.0.ln_1", {2}},
                                               {"h.0.ln_2", {2}},
                                               {"ln_f", {2}},
                                               {"h.0.attn.c_attn", {2, 6}},
                                               {"h.0.attn.c_proj", {2, 2}},
                                               {"h.0.mlp.c_fc", {2, 3}},
                                               {"h.0.mlp.c_proj", {3, 2}}}) {
    gpt2.insert(gpt2.end(), {{name + ".weight", shape}, {name + ".bias", {shape.back()}}});
  }
  NamedShapes llama = {{"model.embed_tokens.weight", {3, 2}}, {"lm_head.weight", {3, 2}}, {"model.norm.weight", {2}}};
  for (const auto& [name, shape] : NamedShapes{{"input_layernorm", {2}},
                                               {"post_attention_layernorm", {2}},
                                               {"self_attn.q_proj", {8, 2}},
                                               {"self_attn.k_proj", {4, 2}},
                                               {"self_attn.v_proj", {4, 2}},
                                               {"self_attn.o_proj", {2, 8}},
                                               {"mlp.gate_proj", {3, 2}},
                                               {"mlp.up_proj", {3, 2}},
                                               {"mlp.down_proj", {2, 3}}}) {
    llama.emplace_back("model.layers.0." + name + ".weight", shape);
  }
  const std::string sizes = R"({"vocab_size":3,"max_position_embeddings":4,"num_hidden_layers":1,"hidden_size":2,
"intermediate_size":3,"num_attention_heads":2,"num_key_value_heads":1,"head_dim":4,"rms_norm_eps":1e-5,"pad_token_id":0,)";
  return {
      model_folder(R"({"model_type":"gpt2","vocab_size":3,"n_positions":4,"n_layer":1,"n_embd":2,"n_head":2,"n_inner":3,
"layer_norm_epsilon":1e-5,"activation_function":"gelu_new","attn_pdrop":0.1,"scale_attn_weights":true,"pruned_heads":{}})",
                   gpt2),
      model_folder(sizes + R"("model_type":"llama","attention_bias":false,"rope_theta":5e5,"rope_scaling":{
"rope_type":"llama3","factor":8.0,"low_freq_factor":1.0,"high_freq_factor":4.0,"original_max_position_embeddings":2}})",
                   llama),
      model_folder(sizes + R"("model_type":"mistral","sliding_window":3,"layer_types":["full_attention"],
"rope_parameters":{"type":"yarn","rope_theta":1e4,"factor":2.0,"beta_fast":32,"beta_slow":1,"attention_factor":1.1}})",
                   llama)};
}

bool read_model_folder(std::string_view input) {
  const std::filesystem::path folder = scratch_folder() / "model";
  write_bytes(folder / "config.json", take_line(input));
  write_bytes(folder / "generation_config.json", take_line(input));
  write_bytes(folder / "model.safetensors", framed(input));
  std::optional<examples::LanguageModel> model;
  const bool is_read = example_accepts(folder.string(), [&] {
    const examples::ModelConfig config = examples::read_config(examples::config_fields(folder));
    examples::read_stop_tokens(folder);
    model.emplace(config, examples::WeightFile(folder, DType::Float16));
  });
  if (!is_read) return false;
  // Whatever is wrong with the folder has been said by now, so from here on nothing may throw.
  const examples::ModelConfig& config = model->config();
  const auto is_number = [](double x) { return std::abs(x) <= std::numeric_limits<float>::max(); };
  require(config.eps >= 0 && is_number(config.eps) && is_number(config.rope.magnitude) &&
              std::ranges::all_of(config.rope.angles, is_number),
          "the model's losses would be NaN");
  rehearse([&] { return Tensors{model->loss(zeros({1, 2}, DType::Int64))}; });
  return true;
}

}  // namespace

std::vector<Reader> text_readers() {
  return {{.name = "einsum", .seeds = equations, .read = read_equation},
          {.name = "text", .seeds = texts, .read = read_training_text, .rounds = 1000},
          {.name = "model_folder",
           .seeds = model_folders,
           .read = read_model_folder,
           .mutate = mutated_json,
           .rounds = 200}};
}

}  // namespace warmfuse::fuzz
