// Trains a small GPT on any text, with one token per distinct byte. Run it with --help for the options.
// Under mpirun, the ranks divide each batch, and with --shard the model too.

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <warmfuse/warmfuse.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <clocale>
#include <cmath>
#include <cstdint>
#include <map>
#include <numbers>
#include <optional>
#include <random>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "corpus.h"
#include "destination.h"
#include "files.h"
#include "gpt.h"
#include "terminal.h"

namespace {

namespace wf = warmfuse;
using examples::Corpus;
using examples::Gpt;
using Metadata = std::map<std::string, std::string>;

struct Settings {
  examples::GptConfig model;
  std::int64_t steps = 600;
  std::int64_t batch = 12;
  double lr = 1e-3;
  std::uint32_t seed = 1;
  std::string dtype = "f32";

  std::string device;
  std::string file;
  std::string save;
  std::string resume;
  std::int64_t save_every = 0;
  std::int64_t stop_at = 0;
  std::int64_t sample = 400;
  bool shard = false;
  /// The options that shape the run, and its alphabet, as text: a checkpoint keeps them.
  Metadata recipe;
};

/// Warms up linearly, then follows a cosine down to a tenth of the peak.
double learning_rate(const Settings& settings, std::int64_t step) {
  const auto done = static_cast<double>(step);
  const auto total = static_cast<double>(settings.steps);
  const double warmup = std::min(100.0, std::floor(total / 5));
  if (done < warmup) return settings.lr * (done + 1) / warmup;
  return settings.lr * (0.55 + 0.45 * std::cos(std::numbers::pi * (done - warmup) / (total - warmup)));
}

/// Random sequences, and the same moved on by one token. They depend only on the seed and the step, so a resumed
/// run draws what an unbroken one would. Each rank keeps its own of them.
std::pair<wf::Tensor, wf::Tensor> draw_batch(const Corpus& corpus, const Settings& settings, std::int64_t step) {
  const std::int64_t length = settings.model.length;
  std::seed_seq seeds{std::int64_t{settings.seed}, step};
  std::mt19937_64 random(seeds);
  std::vector<std::int64_t> tokens;
  std::vector<std::int64_t> next;
  const wf::ProcessGroup world;
  for (std::int64_t row = 0; row < settings.batch; ++row) {
    const std::uint8_t* start = &corpus.train[random() % (corpus.train.size() - length)];
    if (row % world.size() != world.rank()) continue;
    tokens.insert(tokens.end(), start, start + length);
    next.insert(next.end(), start + 1, start + length + 1);
  }
  const wf::Shape shape = {std::ssize(tokens) / length, length};
  return {wf::tensor(tokens, shape), wf::tensor(next, shape)};
}

void train(Gpt& model, const Corpus& corpus, const Settings& settings) {
  // Matrices start small and normal, and only they decay. Biases start at zero.
  wf::Tensors matrices;
  wf::Tensors vectors;
  for (const auto& [name, parameter] : model.named_parameters()) {
    (parameter.dim() == 2 ? matrices : vectors).push_back(parameter);
    if (parameter.dim() == 2) wf::nn::init::normal_(parameter, 0, 0.02);
    if (name.ends_with("bias")) wf::nn::init::zeros_(parameter);
  }
  wf::optim::AdamW optimizer(matrices, {.betas = {0.9, 0.99}, .weight_decay = 0.1});
  optimizer.add_param_group(vectors, {.betas = {0.9, 0.99}, .weight_decay = 0});

  const wf::ProcessGroup world;
  const bool reports = world.rank() == 0;
  std::optional<wf::distributed::DataParallel> parallel;
  if (world.size() > 1) parallel.emplace(model);

  // Forward, backward, clipping and update compile to one program. After the first call the body is skipped.
  const auto train_step = wf::jit("train_step",
                                  [&](const wf::Tensor& tokens, const wf::Tensor& next) {
                                    optimizer.zero_grad();
                                    // Weighted, in case the batch does not divide evenly.
                                    const auto rows = static_cast<double>(tokens.size(0) * world.size());
                                    const wf::Tensor loss =
                                        model.loss(tokens, next) * (rows / static_cast<double>(settings.batch));
                                    loss.backward();
                                    wf::optim::clip_grad_norm_(model.parameters(), 1.0);
                                    optimizer.step();
                                    return wf::all_reduce(loss, wf::ReduceOp::Avg);
                                  },
                                  {.capture = wf::Capture::Once});

  std::int64_t step = 0;
  if (!settings.resume.empty()) {
    step = std::stoll(wf::load_checkpoint(settings.resume, model, optimizer).at("step"));
    if (reports) fmt::print("resumed from {} after step {}\n", settings.resume, step);
  }

  const auto save = [&] {
    if (settings.save.empty() || !(reports || settings.shard)) return;
    Metadata metadata = settings.recipe;
    metadata["step"] = std::to_string(step);
    wf::save_checkpoint(settings.save, model, optimizer, metadata);
  };

  const std::int64_t last = settings.stop_at > 0 ? std::min(settings.stop_at, settings.steps) : settings.steps;
  examples::Progress progress(settings.steps, settings.batch * settings.model.length);
  while (step < last) {
    optimizer.set_lr(learning_rate(settings, step));  // A run-time value: nothing recompiles.
    const auto [tokens, next] = draw_batch(corpus, settings, step);
    const auto loss = train_step(tokens, next).item<double>();
    ++step;
    if (reports) progress.update(step, loss, step == last);
    if (step < last && settings.save_every > 0 && step % settings.save_every == 0) save();
  }
  save();

  if (!reports) return;
  const wf::Stats stats = train_step.stats();
  fmt::print("train_step: {} calls, {} replayed, {} built in {:.0f} ms; {} kernels compiled, {} loaded from disk\n",
             stats.calls, stats.replays, stats.misses, stats.build_ms, stats.kernels_compiled, stats.kernels_loaded);
}

/// Continues the training text, one token at a time.
std::string sample(const Gpt& model, const Corpus& corpus, const Settings& settings) {
  const auto draw_next = wf::jit(
      "draw_next", [&](const wf::Tensor& tokens) { return wf::multinomial(wf::softmax(model(tokens)[0][-1], 0), 1); },
      {.capture = wf::Capture::Once});

  std::vector<std::int64_t> window(corpus.train.end() - settings.model.length, corpus.train.end());
  std::string text;
  while (std::ssize(text) < settings.sample) {
    const auto token = draw_next(wf::tensor(window, {1, settings.model.length})).item<std::int64_t>();
    window.erase(window.begin());
    window.push_back(token);
    text += corpus.alphabet[token];
  }
  return text;
}

/// The mean loss over all of the held-out text, cut into sequences.
double held_out_loss(const Gpt& model, const Corpus& corpus, const Settings& settings) {
  const auto total_loss = wf::jit("total_loss", [&](const wf::Tensor& tokens, const wf::Tensor& next) {
    return model.loss(tokens, next, wf::Reduction::Sum);
  });

  const wf::Shape shape = {settings.batch, settings.model.length};
  const std::int64_t count = std::ssize(corpus.held_out) - 1;
  double total = 0;
  for (std::int64_t start = 0; start < count; start += shape.numel()) {
    // The last batch is filled up with targets that the loss ignores.
    std::vector<std::int64_t> tokens(shape.numel(), 0);
    std::vector<std::int64_t> next(shape.numel(), wf::CrossEntropyOptions().ignore_index);
    const std::int64_t size = std::min(shape.numel(), count - start);
    std::copy_n(corpus.held_out.begin() + start, size, tokens.begin());
    std::copy_n(corpus.held_out.begin() + start + 1, size, next.begin());
    total += total_loss(wf::tensor(tokens, shape), wf::tensor(next, shape)).item<double>();
  }
  return total / static_cast<double>(count);
}

void run(Settings settings) {
  const std::string text =
      settings.file.empty() ? examples::read_project(WARMFUSE_SOURCE_DIR) : examples::read_text(settings.file);
  const Corpus corpus(text, settings.model.length);
  settings.model.vocab = std::ssize(corpus.alphabet);
  // The weights of a token belong to one byte. In another alphabet they would stand for another.
  const std::string alphabet = fmt::format("{:02x}", fmt::join(std::as_bytes(std::span(corpus.alphabet)), ""));
  if (settings.recipe.emplace("alphabet", alphabet).first->second != alphabet) {
    examples::fail("cannot resume {}: it was trained on a text of another alphabet; name that text", settings.resume);
  }

  const wf::ProcessGroup world;
  if (settings.batch < world.size())
    examples::fail("--batch {} is less than the {} ranks", settings.batch, world.size());
  if (!settings.device.empty()) wf::set_default_device(wf::Device(settings.device));
  if (settings.device == "cuda" && wf::cuda_device_count() > 1)
    wf::set_default_device(wf::Device::cuda(wf::distributed::local_rank()));
  wf::manual_seed(settings.seed);
  // In this scope each rank keeps only its rows of each large weight. The rest of the program need not know.
  const wf::distributed::ShardScope scope(settings.shard ? world : wf::ProcessGroup::self());
  Gpt model(settings.model);
  std::int64_t size = 0;
  for (const wf::Tensor& parameter : model.parameters()) size += parameter.numel();
  if (world.rank() == 0) {
    fmt::print("training {} parameters on {} ({} bytes, {} distinct){}\n", size,
               settings.file.empty() ? "warmfuse's own text" : settings.file, text.size(), corpus.alphabet.size(),
               world.size() > 1 ? fmt::format(", on {} ranks", world.size()) : "");
  }
  const wf::Autocast mixed(settings.dtype == "bf16");
  train(model, corpus, settings);
  wf::distributed::unshard(model);  // Rank 0 goes on alone.
  if (world.rank() != 0) return;

  model.eval();
  const auto guard = wf::no_grad();
  fmt::print("\n{}\n\n", examples::printable(sample(model, corpus, settings)));
  fmt::print("val_loss {:.4f}\n", held_out_loss(model, corpus, settings));
}

/// Throws CLI::ParseError for a bad command line, and for --help.
Settings parse_settings(CLI::App& app, int argc, char** argv) {
  Settings settings;
  const auto positive = CLI::Range(1, 1'000'000'000, "POSITIVE");
  const auto natural = CLI::Range(0, 1'000'000'000, "NONNEGATIVE");
  app.option_defaults()->always_capture_default();
  app.add_option("FILE", settings.file, "The text; by default, warmfuse's own documents and sources");
  const std::vector<CLI::Option*> recipe = {
      app.add_option("--steps", settings.steps, "Training steps")->check(natural),
      app.add_option("--batch", settings.batch, "Sequences per step, over all ranks")->check(positive),
      app.add_option("--length", settings.model.length, "Tokens per sequence")->check(positive),
      app.add_option("--width", settings.model.width, "The model's width")->check(positive),
      app.add_option("--heads", settings.model.heads, "Attention heads")->check(positive),
      app.add_option("--layers", settings.model.layers, "Transformer blocks")->check(positive),
      app.add_option("--lr", settings.lr, "The peak learning rate")->check(CLI::Range(0.0, 10.0)),
      app.add_option("--seed", settings.seed, "Seeds the weights, the batches and the sample"),
      app.add_option("--dtype", settings.dtype, "bf16 is mixed precision, with float32 weights")
          ->check(CLI::IsMember({"f32", "bf16"})),
  };
  app.add_option("--device", settings.device, "Where to train: cpu, cuda or cuda:N");
  CLI::Option* save = app.add_option("--save", settings.save, "Write a checkpoint here when training stops");
  app.add_option("--save-every", settings.save_every, "Also write it every so many steps")->check(natural)->needs(save);
  app.add_option("--stop-at", settings.stop_at, "Stop after this step, to resume later")->check(natural);
  app.add_option("--resume", settings.resume, "Continue from a checkpoint, by default with the options it had");
  app.add_flag("--shard", settings.shard, "Divide the weights, gradients and optimizer state among the ranks");
  app.add_option("--sample", settings.sample, "Bytes of text to generate")->check(natural);
  app.parse(argc, argv);

  if (!save->empty()) examples::check_can_save(settings.save, settings.file);
  const Metadata saved = settings.resume.empty() ? Metadata() : wf::load_safetensors(settings.resume).metadata;
  if (!settings.resume.empty() && !saved.contains("step"))
    examples::fail("cannot resume {}: it was not written by --save", settings.resume);
  if (saved.contains("alphabet")) settings.recipe["alphabet"] = saved.at("alphabet");
  for (CLI::Option* option : recipe) {
    const std::string name = option->get_name();
    if (option->empty() && saved.contains(name)) option->default_val(saved.at(name));
    settings.recipe[name] = option->as<std::string>();
  }
  return settings;
}

}  // namespace

int main(int argc, char** argv) {
  std::setlocale(LC_CTYPE, "");  // For printing the sample.
  CLI::App app("Trains a small GPT on a text, then prints a sample and the loss on the text's last tenth.");
  try {
    run(parse_settings(app, argc, argv));
    return 0;
  } catch (const CLI::ParseError& error) {
    return app.exit(error);
  } catch (const std::exception& error) {
    fmt::print(stderr, "warmfuse-train-gpt: {}\n", examples::printable(error.what()));
    return 1;
  }
}
