#pragma once

#include <deque>
#include <string>
#include <vector>

#include "jit/cuda/lowering.h"

namespace warmfuse::exec::cuda {

/// Times the ways of a core's open choices during one real run, where each has its real operands. The run itself still
/// takes the usual ways. The GPU must be in use. Tuning only saves time, so an Error ends it and is not passed on.
class Tuner {
 public:
  /// Makes the rivals' launches, which may use the GPU's workspace: so the run must not have begun.
  Tuner(Gpu& gpu, const RunContext& context, std::vector<OpenChoice> choices);

  bool has_contests() const { return !contests_.empty(); }
  /// How far the rivals' scratch memory goes in the workspace.
  std::int64_t scratch_end() const { return scratch_end_; }

  /// Comes before each launch of the run. If a choice starts there, it finds the fastest way that is right.
  void before_launch(const Launches& launches, std::size_t next, Frame frame);

  /// What should stand for the launches from `first` to `end`.
  struct Change {
    std::size_t first = 0;
    std::size_t end = 0;
    Launches launches;
    std::int64_t scratch_end = 0;
  };
  /// After the run. The changes to the last launches come first.
  std::vector<Change> changes();

 private:
  struct Rival {
    std::string way;
    Launches launches;
    float milliseconds = 0;
  };
  struct Contest {
    const OpenChoice* open;
    std::vector<Rival> rivals;
  };

  void prepare(const OpenChoice& open);
  void hold(Contest& contest, LaunchSpan usual, Frame frame);
  float milliseconds(LaunchSpan launches, int repeats, Frame frame);

  Gpu& gpu_;
  RunContext context_;
  std::vector<OpenChoice> choices_;
  std::deque<Contest> contests_;
  std::int64_t scratch_end_ = 0;
  float spent_milliseconds_ = 0;
};

}  // namespace warmfuse::exec::cuda
