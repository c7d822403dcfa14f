#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "codegen/cuda/kernels.h"
#include "jit/cuda/gpu.h"
#include "jit/instruction.h"
#include "jit/kernel_cache.h"

namespace warmfuse::exec::cuda {

/// One piece of work on a stream, with everything resolved but the frame.
class Launch {
 public:
  Launch() = default;
  Launch(const Launch&) = delete;
  Launch& operator=(const Launch&) = delete;
  virtual ~Launch() = default;

  /// Its GPU must be in use.
  virtual void enqueue(Frame frame, const RunContext& context) const = 0;
  virtual std::string name() const = 0;
  /// Whether a graph can hold it: it neither allocates nor waits, and queues work on no other stream.
  virtual bool can_be_captured() const { return true; }
};
using Launches = std::vector<std::unique_ptr<Launch>>;
using LaunchSpan = std::span<const std::unique_ptr<Launch>>;

inline void enqueue_all(LaunchSpan launches, Frame frame, const RunContext& context) {
  for (const auto& launch : launches) launch->enqueue(frame, context);
}

/// Stands, in a kernel's argument, for the error word of the run's context.
inline constexpr Place error_word_place{-1, 0};

/// A kernel's one argument: words, some of which are places.
class Words {
 public:
  Words& add(std::int64_t value) {
    values_.push_back(value);
    return *this;
  }
  Words& add(Place place) {
    if (place.slot != zero_slot) slots_.emplace_back(values_.size(), place.slot);
    return add(place.offset);
  }
  /// Pads with zeros.
  void resize(std::size_t size) { values_.resize(size); }

  void resolve(Frame frame, const RunContext& context, std::vector<std::int64_t>& resolved) const {
    resolved = values_;
    for (const auto& [word, slot] : slots_)
      resolved[word] += slot == error_word_place.slot ? context.error_word : frame[slot];
  }

 private:
  std::vector<std::int64_t> values_;
  std::vector<std::pair<std::size_t, int>> slots_;
};

struct Geometry {
  std::int64_t blocks = 1;
  int block_rows = 1;  ///< The grid's second dimension.
  int threads = codegen::cuda::fixed_threads;
  int shared_bytes = 0;
};

class KernelLaunch final : public Launch {
 public:
  KernelLaunch(KernelHandle code, const Geometry& geometry, Words words);

  void enqueue(Frame frame, const RunContext& context) const override;
  std::string name() const override { return code_->name(); }

 private:
  KernelHandle code_;
  Geometry geometry_;
  Words words_;
};

/// A copy on the GPU between addresses aligned to 16; with 0 bytes, a store of the word `from.offset`.
struct Move {
  Place to;
  Place from;
  std::int64_t bytes = 0;
};
/// Makes many moves in few launches of the relay kernel. With a `gate`, only if the word there is 0.
Launches relay_launches(const KernelHandle& relay, std::span<const Move> moves, Place gate = {});

}  // namespace warmfuse::exec::cuda
