#pragma once

#include <fmt/format.h>
#include <warmfuse/warmfuse.h>

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <random>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "config.h"
#include "tokenizer.h"

namespace examples {

/// A text, cut into sequences of `length` tokens and the token after those. The last tenth of them is held out, but no
/// more than 32.
class Sequences {
 public:
  /// `name` stands for the text in errors.
  Sequences(Tokens tokens, std::int64_t length, const std::string& name) : tokens_(std::move(tokens)), length_(length) {
    if (tokens_.empty()) fail("{} is empty", name);
    if (size() <= length) {
      fail("{} is too short: it has {} tokens, and --length {} needs {}", name, size(), length, length + 1);
    }
    const std::int64_t count = (size() - 1) / length;
    order_.resize(count - std::min<std::int64_t>(count / 10, 32));
    for (std::int64_t i = std::ssize(order_); i < count; ++i) held_out_.push_back(i * length);
  }

  /// In tokens.
  std::int64_t size() const { return std::ssize(tokens_); }
  /// The number of sequences to train on.
  std::int64_t count() const { return std::ssize(order_); }
  /// Where the others start.
  const std::vector<std::int64_t>& held_out() const { return held_out_; }

  /// Tells this text from another (FNV-1a).
  std::string fingerprint() const {
    std::uint64_t hash = 0xcbf29ce484222325;
    for (const std::int32_t token : tokens_) hash = (hash ^ static_cast<std::uint64_t>(token)) * 0x100000001b3;
    return fmt::format("{:016x}", hash);
  }

  /// Where the sequences of a step start. Each pass over the text has an order of its own, which depends only on the
  /// seed, so a resumed run draws what an unbroken one would.
  std::vector<std::int64_t> draw(std::int64_t step, std::int64_t batch, std::int64_t seed) {
    std::vector<std::int64_t> starts;
    for (std::int64_t i = step * batch; i < (step + 1) * batch; ++i) {
      if (std::exchange(pass_, i / count()) != i / count()) {
        std::seed_seq seeds{seed, pass_};
        std::mt19937_64 random(seeds);
        std::iota(order_.begin(), order_.end(), 0);
        // std::shuffle's order differs between standard libraries.
        for (std::size_t left = order_.size(); left > 1; --left) std::swap(order_[left - 1], order_[random() % left]);
      }
      starts.push_back(order_[i % count()] * length_);
    }
    return starts;
  }

  /// As [sequences, length + 1].
  wf::Tensor at(std::span<const std::int64_t> starts) const {
    std::vector<std::int64_t> values;
    for (const std::int64_t start : starts)
      values.insert(values.end(), tokens_.begin() + start, tokens_.begin() + start + length_ + 1);
    return wf::tensor(values, {std::ssize(starts), length_ + 1});
  }

 private:
  Tokens tokens_;
  std::int64_t length_;
  std::vector<std::int64_t> held_out_;
  std::int64_t pass_ = -1;
  std::vector<std::int64_t> order_;
};

}  // namespace examples
