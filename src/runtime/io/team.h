#pragma once

#include <span>
#include <string>
#include <vector>

#include "support/function_ref.h"

namespace warmfuse::checkpoints {

/// The ranks that write one checkpoint, numbered from 0. They need be no group of the job's. They talk in pairs, on a
/// channel of their own, and so may do it from another thread while the job trains.
class Team {
 public:
  /// Of their ranks in the job, in order. This process is among them.
  explicit Team(std::vector<int> ranks);

  int size() const { return static_cast<int>(ranks_.size()); }
  int own() const { return own_; }
  int rank_in_job(int member) const { return ranks_[member]; }

  /// Does not wait.
  void send(int member, std::span<std::byte> bytes) const;
  void receive(int member, std::span<std::byte> bytes) const;

  // All members call these.

  /// The first of their texts that is not empty.
  std::string first_text(std::string own) const;
  /// Runs `action`, and returns why it failed on any member, or nothing.
  std::string failure_of(FunctionRef<void()> action) const;
  /// The same, and throws on all if it did.
  void together(FunctionRef<void()> action) const;

 private:
  void send_text(int member, std::string text) const;
  std::string receive_text(int member) const;

  std::vector<int> ranks_;
  int own_;
};

}  // namespace warmfuse::checkpoints
