#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "jit/cuda/launch.h"
#include "support/function_ref.h"

namespace warmfuse::exec::cuda {

using Graph = std::shared_ptr<CUgraphExec_st>;
/// Of what `enqueue` queues in the context that it is given. The GPU must be in use.
Graph capture_graph(Gpu& gpu, RunContext context, FunctionRef<void(const RunContext&)> enqueue);
void launch_graph(const Graph& graph, const RunContext& context);

/// Replays a core's launches as CUDA graphs.
///
/// A graph freezes its addresses, so there is one for each set of them that comes again. Results are always the
/// caller's own new buffers, and so nothing that a user holds is overwritten. A small input or result that keeps
/// moving, as a batch or a loss does, is instead relayed through a fixed buffer.
///
/// An exchange waits for other ranks on the host, so it stays outside, and the launches between two have a graph.
class Graphs {
 public:
  /// A graph's launch, with its relays, costs about as much as this many plain ones.
  static constexpr std::size_t least_launches = 4;

  /// An entry of the frame.
  struct Slot {
    std::int64_t bytes = 0;  ///< 0 if it cannot be relayed.
    bool is_result = false;
  };
  Graphs(Gpu& gpu, const std::vector<Slot>& slots);

  /// Notes which slots have moved since the last run, and gives relay buffers to those that keep moving.
  void watch(Frame frame);

  /// Drops the graphs, after a launch has changed.
  void forget() { entries_.clear(); }

  /// The launches up to `end`: as a graph, or if there is none, one by one.
  struct Piece {
    std::size_t end = 0;
    Graph graph;
  };
  /// A whole run, with the moves to make before and after it. It is valid until the next call.
  struct Replay {
    void launch(const Launches& launches, const RunContext& context) const;

    Frame frame;
    std::span<const Piece> pieces;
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
    std::vector<Piece> pieces;
  };

  void give_up(std::string_view cause);
  std::vector<Piece> capture_pieces(Frame frame, const RunContext& context, const Launches& launches) const;

  Gpu& gpu_;
  std::vector<Watch> watches_;
  std::int64_t relayed_bytes_ = 0;
  std::deque<Entry> entries_;  ///< The latest frames, the newest first.
  /// Runs earn it, and a capture costs it, so addresses that never settle cause few captures.
  std::int64_t credit_;
  bool refused_ = false;
};

}  // namespace warmfuse::exec::cuda
