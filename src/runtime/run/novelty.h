#pragma once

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

 private:
  int& sightings_of(const cache::Key& outline);

  std::unordered_map<cache::Key, int, cache::KeyHash> sightings_;
  std::int64_t unrepeated_ = 0;
  std::int64_t piece_outlines_ = 0;
};

}  // namespace warmfuse::runtime
