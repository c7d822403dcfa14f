#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "jit/cuda/launch.h"

namespace warmfuse::exec::cuda {

/// Replays a core's launches as CUDA graphs.
///
/// A graph freezes its addresses, so there is one for each set of them that comes again. Results are always the
/// caller's own new buffers, and so nothing that a user holds is overwritten. A small input or result that keeps
/// moving, as a batch or a loss does, is instead relayed through a fixed buffer.
class Graphs {
 public:
  /// An entry of the frame.
  struct Slot {
    std::int64_t bytes = 0;  ///< 0 if it cannot be relayed.
    bool is_result = false;
  };
  Graphs(Gpu& gpu, const std::vector<Slot>& slots);

  /// Notes which slots have moved since the last run, and gives relay buffers to those that keep moving.
  void watch(Frame frame);

  /// A graph, with the moves to make before and after it.
  struct Replay {
    CUgraphExec graph = nullptr;
    std::vector<Move> before;
    std::vector<Move> after;
  };
  /// Empty while this frame is new: the launches must then be made one by one. The GPU must be in use.
  std::optional<Replay> find(Frame frame, const RunContext& context, const Launches& launches);

 private:
  struct Watch {
    Slot slot;
    Address last = 0;
    int moves = 0;
    Buffer relay = {};
  };
  struct Entry {
    std::vector<Address> frame;
    std::shared_ptr<CUgraphExec_st> graph;
  };

  void give_up(std::string_view cause);
  std::shared_ptr<CUgraphExec_st> capture(Frame frame, RunContext context, const Launches& launches) const;

  Gpu& gpu_;
  std::vector<Watch> watches_;
  std::int64_t relayed_bytes_ = 0;
  std::deque<Entry> entries_;  ///< The latest frames, the newest first.
  /// Runs earn it, and a capture costs it, so addresses that never settle cause few captures.
  std::int64_t credit_;
  bool refused_ = false;
};

}  // namespace warmfuse::exec::cuda
