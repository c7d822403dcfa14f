// Fine-tunes a pretrained language model from a Hugging Face folder, and generates text with it. Run it with --help for
// the options; docs/finetuning.md has the rest.

#include <fmt/format.h>
#include <warmfuse/warmfuse.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <chrono>
#include <clocale>
#include <cstdint>
#include <filesystem>
#include <iostream>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include "config.h"
#include "generation.h"
#include "training.h"

namespace examples {
namespace {

constexpr int max_batch = 65'536;
constexpr int max_rank = 4096;
constexpr int max_count = 1'000'000'000;

struct Options {
  Recipe recipe;
  std::string run;
  std::int64_t stop_at = 0;
  std::optional<std::int64_t> save_every;

  std::string prompt;
  std::int64_t tokens = 100;
  Sampling sampling;
  std::optional<std::int64_t> seed;

  std::string python = "python3";
  bool json = false;
};

Sequences read_sequences(const std::filesystem::path& model, const ModelConfig& config, const Options& options) {
  const Recipe& recipe = options.recipe;
  if (recipe.length > config.context)
    fail("--length is {}, but the model takes at most {} tokens", recipe.length, config.context);
  const std::string text = read_text(recipe.text);
  if (text.find('\0') != std::string::npos)
    fail("cannot read {}: it has zero bytes; save it as UTF-8 text", recipe.text);
  return {Tokenizer(model, options.python, config.vocab).encode_text(text, recipe.text), recipe.length, recipe.text};
}

/// The model is the recipe's, or that of an earlier save.
void fine_tune(const Options& options, const std::filesystem::path& source, const ModelConfig& config, Sequences& text,
               const RunFolder& folder, bool resumes) {
  const Report report(options.json);
  WeightFile file(source, wf::DType::Float32);
  report.tell("weights_read", {});
  LanguageModel model(config, std::move(file));
  Files files = files_beside_weights(source, model.config());
  files["recipe.json"] = indented(options.recipe);
  Trainer trainer(options.recipe, model, text, std::move(files), report);
  if (resumes) trainer.restore(source);
  trainer.run(folder, options.stop_at);
}

void train(Options options) {
  Recipe& recipe = options.recipe;
  const ModelConfig config = read_config(config_fields(recipe.model));
  check_new_run(options.run, recipe.model);
  Sequences text = read_sequences(recipe.model, config, options);
  const RunFolder folder(options.run);
  check_new_run(options.run, recipe.model);  // Another run may have come and gone.

  recipe.model = std::filesystem::absolute(recipe.model);
  recipe.text = std::filesystem::absolute(recipe.text);
  recipe.fingerprint = text.fingerprint();
  if (recipe.steps == 0) recipe.steps = (text.count() + recipe.batch - 1) / recipe.batch;
  if (recipe.lr == 0) recipe.lr = recipe.lora > 0 ? 5e-4 : 5e-5;
  // A kill then costs only a part of a long run, and the saves, which all stay, are few.
  recipe.save_every = options.save_every.value_or(std::max<std::int64_t>((recipe.steps + 3) / 4, 500));
  fine_tune(options, recipe.model, config, text, folder, false);
}

Recipe read_recipe(const std::filesystem::path& path) {
  const Fields fields(path);
  const auto limit = [&](const std::string& key, std::int64_t least, std::int64_t most) {
    const auto value = fields.get<std::int64_t>(key);
    if (value < least || value > most) fields.refuse(key, fmt::format("it must be from {} to {}", least, most));
  };
  for (const std::string key : {"steps", "length"}) limit(key, 1, max_count);
  for (const std::string key : {"seed", "save_every"}) limit(key, 0, max_count);
  limit("batch", 1, max_batch);
  limit("lora", 0, max_rank);
  fields.positive("lr");
  const auto dtype = fields.get<std::string>("dtype");
  if (dtype != "f32" && dtype != "bf16") fields.refuse("dtype", "it must be f32 or bf16");
  try {
    return fields.json().get<Recipe>();
  } catch (const Json::exception& error) {
    fail("{}: {}", path.string(), error.what());
  }
}

void resume(Options options) {
  latest_save(options.run);  // Refuses what is no run, before that is made a folder.
  const RunFolder folder(options.run);
  const std::filesystem::path save = latest_save(options.run);
  const std::string moved_text = std::exchange(options.recipe, read_recipe(save / "recipe.json")).text;
  if (!moved_text.empty()) options.recipe.text = std::filesystem::absolute(moved_text);
  if (options.save_every) options.recipe.save_every = *options.save_every;
  const ModelConfig config = read_config(config_fields(save));
  Sequences text = read_sequences(save, config, options);
  if (text.fingerprint() != options.recipe.fingerprint)
    fail("cannot resume {}: it was trained on another text than {} now has", options.run, options.recipe.text);
  fine_tune(options, save, config, text, folder, true);
}

void continue_prompt(const Options& options) {
  const std::filesystem::path folder = options.recipe.model;
  const Fields fields = config_fields(folder);
  const ModelConfig config = read_config(fields);
  const std::set<std::int64_t> stop_tokens = read_stop_tokens(folder);
  const Tokenizer tokenizer(folder, options.python, config.vocab);
  Tokens prompt = tokenizer.encode_prompt(options.prompt);
  const std::string words = tokenizer.decode(prompt);
  if (prompt.empty() && !fields.has("bos_token_id")) fail("this model has no token to start from; give a prompt");
  if (prompt.empty()) prompt = {fields.get<std::int32_t>("bos_token_id")};
  if (std::ssize(prompt) + options.tokens > config.context) {
    fail("the prompt has {} tokens and --tokens is {}, but the model takes at most {} in all", prompt.size(),
         options.tokens, config.context);
  }

  const Report report(options.json);
  WeightFile file(folder, options.recipe.dtype == "bf16" ? wf::DType::BFloat16 : wf::DType::Float32);
  report.tell("weights_read", {});
  LanguageModel model(config, std::move(file));
  model.eval();
  if (options.seed) wf::manual_seed(*options.seed);
  report.tell("prompt", {{"tokens", prompt}}, words);
  // Waking the tokenizer for each token would take a processor from the model.
  Tokens unshown;
  auto shown_at = std::chrono::steady_clock::now();
  const auto show = [&] {
    const std::string text = tokenizer.decode(std::exchange(unshown, {}));
    report.tell("text", {{"text", text}}, text);
    shown_at = std::chrono::steady_clock::now();
  };
  generate(model, prompt, options.tokens, options.sampling, [&](std::int32_t token) {
    report.tell("token", {{"token", token}});
    if (stop_tokens.contains(token)) return false;
    unshown.push_back(token);
    if (std::chrono::steady_clock::now() - shown_at > std::chrono::milliseconds(80)) show();
    return true;
  });
  show();
  report.tell("done", {}, "\n");
  if (!std::cout) fail("cannot write the text to standard output");
}

void add_commands(CLI::App& app, Options& options) {
  Recipe& recipe = options.recipe;
  const auto positive = CLI::Range(1, max_count, "POSITIVE");
  const auto natural = CLI::Range(0, max_count, "NONNEGATIVE");
  const auto dtypes = CLI::IsMember({"f32", "bf16"});
  app.require_subcommand(1);

  CLI::App* const first = app.add_subcommand("train", "Fine-tune a model on a text");
  first->option_defaults()->always_capture_default();
  first->add_option("MODEL", recipe.model, "The model's folder, which is only read")->required();
  first->add_option("TEXT", recipe.text, "A text file in UTF-8")->required();
  first->add_option("--out", options.run, "A new folder for the run; the result is its folder `final`")->required();
  first->add_option("--steps", recipe.steps, "Training steps")->check(positive)->default_str("one pass");
  first->add_option("--batch", recipe.batch, "Sequences per step")->check(CLI::Range(1, max_batch));
  first->add_option("--length", recipe.length, "Tokens per sequence")->check(positive);
  first->add_option("--lora", recipe.lora, "Train only adapters of this rank")->check(CLI::Range(0, max_rank));
  first->add_option("--lr", recipe.lr, "The peak learning rate")
      ->check(CLI::Range(1e-12, 10.0, "POSITIVE"))
      ->default_str("5e-5, or with --lora 5e-4");
  first->add_option("--weight-decay", recipe.weight_decay, "AdamW's decay of matrices")->check(CLI::Range(0.0, 10.0));
  first->add_flag_callback("--no-dropout", [&] { recipe.dropout = false; }, "Train without the model's dropout");
  first->add_option("--seed", recipe.seed, "Seeds the batches, the dropout and the adapters")->check(natural);
  first->add_option("--dtype", recipe.dtype, "bf16 is mixed precision, with float32 weights")->check(dtypes);
  first->add_option("--save-every", options.save_every, "Also save every so many steps; 0 for never")
      ->check(natural)
      ->default_str("a quarter of the steps, but at least 500");
  first->callback([&] { train(options); });

  CLI::App* const again = app.add_subcommand("resume", "Go on with a run from its latest save");
  again->add_option("RUN", options.run, "The run's --out")->required();
  again->add_option("TEXT", recipe.text, "The text, if it has moved");
  again->add_option("--save-every", options.save_every, "In place of the run's own")->check(natural);
  again->callback([&] { resume(options); });

  CLI::App* const write = app.add_subcommand("generate", "Continue a prompt");
  write->option_defaults()->always_capture_default();
  write->add_option("MODEL", recipe.model, "The model's folder")->required();
  write->add_option("PROMPT", options.prompt, "The text to continue");
  write->add_option("--tokens", options.tokens, "The most tokens to add")->check(positive);
  write->add_option("--temperature", options.sampling.temperature, "0 always takes the likeliest token")
      ->check(CLI::Range(0.0, 100.0));
  write->add_option("--top-k", options.sampling.top_k, "Draw among so many tokens; 0 for all")->check(natural);
  write->add_option("--seed", options.seed, "Gives the same text each time")->check(natural);
  write->add_option("--dtype", recipe.dtype, "bf16 halves the weights' memory")->check(dtypes);
  write->callback([&] { continue_prompt(options); });

  for (CLI::App* const command : {first, again})
    command->add_option("--stop-at", options.stop_at, "Stop after this step, to resume later")->check(natural);
  for (CLI::App* const command : {first, again, write}) {
    command->add_option("--python", options.python, "A Python that has the tokenizers package")->capture_default_str();
    command->add_flag("--json", options.json, "Print each event as a line of JSON");
  }
}

}  // namespace
}  // namespace examples

int main(int argc, char** argv) {
  std::setlocale(LC_CTYPE, "");  // For printing errors.
  CLI::App app("Fine-tunes a language model of GPT-2's family or Llama's, from a Hugging Face folder.");
  examples::Options options;
  try {
    examples::add_commands(app, options);
    app.parse(argc, argv);
    return examples::stop_signal != 0 ? 128 + examples::stop_signal : 0;
  } catch (const CLI::ParseError& error) {
    return app.exit(error);
  } catch (const std::exception& error) {
    fmt::print(stderr, "warmfuse-finetune: {}\n", examples::printable(error.what()));
    return 1;
  }
}
