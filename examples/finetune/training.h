#pragma once

#include <fmt/format.h>
#include <warmfuse/warmfuse.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "model.h"
#include "report.h"
#include "run_folder.h"
#include "saving.h"
#include "sequences.h"
#include "stop_signal.h"
#include "terminal.h"

namespace examples {

/// The options that shape a run. Each save keeps them, and a resumed run takes them from there.
struct Recipe {
  std::string model;
  std::string text;
  /// 0 for one pass over the text.
  std::int64_t steps = 0;
  std::int64_t batch = 4;
  std::int64_t length = 128;
  /// The adapters' rank; 0 trains the whole model.
  std::int64_t lora = 0;
  /// 0 for what suits the way of training.
  double lr = 0;
  double weight_decay = 0;
  bool dropout = true;
  std::int64_t seed = 1;
  std::string dtype = "f32";
  /// 0 saves only when the run ends or is stopped.
  std::int64_t save_every = 0;
  /// Of the text's tokens.
  std::string fingerprint;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Recipe, model, text, steps, batch, length, lora, lr, weight_decay, dropout, seed,
                                   dtype, save_every, fingerprint)

/// Rises over the first twentieth of the steps, and then falls in a straight line.
inline double learning_rate(const Recipe& recipe, std::int64_t step) {
  const std::int64_t warmup = recipe.steps / 20;
  if (step < warmup) return recipe.lr * static_cast<double>(step + 1) / static_cast<double>(warmup + 1);
  return recipe.lr * static_cast<double>(recipe.steps - step) / static_cast<double>(recipe.steps - warmup);
}

class Trainer {
 public:
  /// `files` go into each save, beside the weights.
  Trainer(const Recipe& recipe, LanguageModel& model, Sequences& text, Files files, const Report& report)
      : recipe_(recipe), model_(model), text_(text), files_(std::move(files)), report_(report) {
    wf::manual_seed(recipe.seed);
    if (recipe.lora > 0) {
      model.add_adapters(recipe.lora);
    } else {
      model.requires_grad_();
    }
    wf::Tensors matrices;
    wf::Tensors vectors;
    for (const wf::Tensor& parameter : model.parameters()) {
      size_ += parameter.numel();
      if (!parameter.requires_grad()) continue;
      trained_size_ += parameter.numel();
      (parameter.dim() == 2 ? matrices : vectors).push_back(parameter);
    }
    optimizer_.emplace(matrices, wf::optim::AdamWOptions{.weight_decay = recipe.weight_decay});
    if (!vectors.empty()) optimizer_->add_param_group(vectors, {.weight_decay = 0});
  }

  void restore(const std::filesystem::path& save) {
    const std::string step = wf::load_checkpoint(save / "training.safetensors", model_, *optimizer_)["step"];
    std::from_chars(step.data(), step.data() + step.size(), step_);
    if (step_ < 1 || step_ >= recipe_.steps) {
      fail("cannot resume from {}: its checkpoint is of step {:.20}, and its recipe.json has {} steps", save.string(),
           step.empty() ? "unknown" : step, recipe_.steps);
    }
    report_.tell("resumed", {{"step", step_}}, fmt::format("resumed from {}\n", save.string()));
  }

  /// Trains until the recipe's last step, step `stop_at` if that is not 0, or a signal. Then it saves.
  void run(const RunFolder& folder, std::int64_t stop_at) {
    if (stop_at > 0 && stop_at <= step_) fail("--stop-at is {}, but the run has taken {} steps", stop_at, step_);
    const std::int64_t last = stop_at > 0 ? std::min(stop_at, recipe_.steps) : recipe_.steps;
    check_room(folder, last);
    report_.tell("training", {{"parameters", size_}, {"trained", trained_size_}, {"steps", recipe_.steps}},
                 fmt::format("training {} of {} parameters on {} tokens, in {} steps of {} x {}\n", trained_size_,
                             size_, text_.size(), recipe_.steps, recipe_.batch, recipe_.length));

    // Forward, backward, clipping and update compile to one program. After the first call the body is skipped.
    const auto train_step = wf::jit("train_step",
                                    [&](const wf::Tensor& sequences) {
                                      const wf::Tensor loss = loss_of(sequences);
                                      loss.backward();
                                      const wf::Tensor norm = wf::optim::clip_grad_norm_(model_.parameters(), 1.0);
                                      optimizer_->step();
                                      optimizer_->zero_grad();
                                      return std::pair(loss.detach(), norm);
                                    },
                                    {.capture = wf::Capture::Once});

    catch_stop_signals();
    Progress progress(recipe_.steps, recipe_.batch * recipe_.length, 10);
    for (bool stops = false; !stops;) {
      model_.train(recipe_.dropout);
      const double lr = learning_rate(recipe_, step_);
      optimizer_->set_lr(lr);
      const std::vector<std::int64_t> starts = text_.draw(step_++, recipe_.batch, recipe_.seed);
      const auto [loss_tensor, norm] = train_step(text_.at(starts));
      const auto loss = loss_tensor.item<double>();
      if (!std::isfinite(loss + norm.item<double>()))
        fail("step {} has a loss or a gradient that is not finite, and is not saved; try a lower --lr", step_);
      report_.tell("step", {{"step", step_}, {"loss", loss}, {"lr", lr}, {"starts", starts}});
      stops = step_ >= last || stop_signal != 0;
      const bool saves = stops || (recipe_.save_every > 0 && step_ % recipe_.save_every == 0);
      if (!report_.is_json()) progress.update(step_, loss, saves);
      if (saves) save(folder);
      if (saves && stop_signal == 0) evaluate();
      stops = stops || (saves && stop_signal != 0);
    }
    if (step_ < recipe_.steps)
      report_.tell("stopped", {}, fmt::format("to go on: warmfuse-finetune resume {}\n", folder.path().string()));
  }

 private:
  wf::Tensor loss_of(const wf::Tensor& sequences) const {
    const wf::Autocast mixed(recipe_.dtype == "bf16");
    return model_.loss(sequences);
  }

  /// For all saves up to step `last`. Each has a checkpoint with the optimizer's two moments, as a signal may end the
  /// run.
  void check_room(const RunFolder& folder, std::int64_t last) const {
    const std::int64_t every = recipe_.save_every;
    const std::int64_t saves = 1 + (every > 0 ? (last - 1) / every - step_ / every : 0);
    folder.check_room(saves, sizeof(float) * static_cast<double>(2 * (size_ + trained_size_)));
  }

  void save(const RunFolder& folder) const {
    const bool is_final = step_ == recipe_.steps;
    const std::string saved = folder.add(is_final ? "final" : fmt::format("step-{}", step_), [&](const auto& draft) {
      save_pretrained(draft, model_, files_);
      if (recipe_.lora > 0) save_adapters(draft / "adapter", model_, recipe_.model);
      if (is_final) return;
      wf::save_checkpoint(draft / "training.safetensors", model_, *optimizer_, {{"step", std::to_string(step_)}});
    });
    report_.tell("saved", {{"folder", saved}}, fmt::format("saved {}\n", saved));
  }

  void evaluate() {
    const std::span<const std::int64_t> starts = text_.held_out();
    if (starts.empty()) return;
    model_.eval();
    const auto guard = wf::no_grad();
    const auto mean_loss = wf::jit("held_out_loss", [&](const wf::Tensor& sequences) { return loss_of(sequences); });
    double loss = 0;
    for (std::size_t first = 0; first < starts.size(); first += recipe_.batch) {
      if (stop_signal != 0) return;
      const auto batch = starts.subspan(first, std::min<std::size_t>(recipe_.batch, starts.size() - first));
      loss += mean_loss(text_.at(batch)).item<double>() * static_cast<double>(batch.size());
    }
    loss /= static_cast<double>(starts.size());
    report_.tell("held_out", {{"loss", loss}, {"starts", text_.held_out()}},
                 fmt::format("held-out loss {:.4f}\n", loss));
  }

  const Recipe& recipe_;
  LanguageModel& model_;
  Sequences& text_;
  Files files_;
  const Report& report_;
  std::optional<wf::optim::AdamW> optimizer_;
  std::int64_t size_ = 0;
  std::int64_t trained_size_ = 0;
  /// The steps taken.
  std::int64_t step_ = 0;
};

}  // namespace examples
