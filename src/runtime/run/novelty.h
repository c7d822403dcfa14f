#pragma once

#include <atomic>
#include <cstdint>
#include <unordered_map>

#include "cache/key.h"

namespace warmfuse::runtime {

/// Tells whether a compiled function's programs keep changing, and which of their pieces come back. An outline is a
/// program without its sizes. It is thread-safe.
class Novelty {
 public:
  /// Notes a program that has missed, and returns whether its outline is new.
  bool note_miss(const cache::Key& outline);
  /// Notes the first hit of such a new program.
  void note_return();
  /// Whether several new programs have not come back, so that the next is unlikely to.
  bool is_restless() const;
  /// Notes a piece that has no core, and returns whether it is likely to pay for its kernels.
  bool expects_piece_again(const cache::Key& outline);

  /// Notes a program for which kernels were made, or would have had to be.
  void note_made_up() { has_made_up_.store(true, std::memory_order_relaxed); }
  /// Whether the next call is to run op by op, as so many in a row have had such a program.
  bool wants_stepwise_call() const;
  /// Returns whether this call was the last of those.
  bool end_call();
  /// `trail` tells the call's ops from those of other calls. If they have come back, they are worth compiling.
  void end_stepwise_call(std::uint64_t trail);

 private:
  int& sightings_of(const cache::Key& outline);

  std::unordered_map<cache::Key, int, cache::KeyHash> sightings_;
  std::int64_t unrepeated_ = 0;
  std::int64_t piece_outlines_ = 0;
  std::atomic<bool> has_made_up_ = false;
  /// The calls in a row that have made up a program or have run op by op.
  std::atomic<std::int64_t> streak_ = 0;
};

}  // namespace warmfuse::runtime
