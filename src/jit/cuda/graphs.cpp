#include "jit/cuda/graphs.h"

#include <algorithm>

#include "support/error.h"
#include "support/log.h"

namespace warmfuse::exec::cuda {
namespace {

// Copying this much takes a few microseconds, like one launch.
constexpr std::int64_t most_relayed_each = std::int64_t{4} << 20;
constexpr std::int64_t most_relayed = std::int64_t{16} << 20;
// The first step of a loop often differs from the rest, so one move proves nothing.
constexpr int moves_to_relay = 2;
constexpr std::size_t most_entries = 8;
constexpr std::int64_t capture_cost = 32;
constexpr std::int64_t most_credit = most_entries * capture_cost;

}  // namespace

Graphs::Graphs(Gpu& gpu, const std::vector<Slot>& slots) : gpu_(gpu), credit_(most_credit) {
  for (const Slot& slot : slots) watches_.push_back({.slot = slot});
}

void Graphs::watch(Frame frame) {
  for (std::size_t i = 0; i < watches_.size(); ++i) {
    Watch& each = watches_[i];
    const Address last = std::exchange(each.last, frame[i]);
    if (last == 0 || last == frame[i] || each.relay.data() != nullptr) continue;
    each.moves = std::min(each.moves + 1, moves_to_relay);
    const std::int64_t bytes = each.slot.bytes;
    if (each.moves < moves_to_relay || bytes == 0 || bytes > std::min(most_relayed_each, most_relayed - relayed_bytes_))
      continue;
    try {
      each.relay = Buffer(bytes, gpu_.device);
    } catch (const Error& error) {
      return give_up(error.what());
    }
    relayed_bytes_ += bytes;
    entries_.clear();
  }
}

std::optional<Graphs::Replay> Graphs::find(Frame frame, const RunContext& context, const Launches& launches) {
  if (refused_) return std::nullopt;
  credit_ = std::min(credit_ + 1, most_credit);
  Replay replay;
  std::vector<Address> fixed(frame.begin(), frame.end());
  for (std::size_t i = 0; i < watches_.size(); ++i) {
    const auto& [slot, last, moves, relay] = watches_[i];
    if (relay.data() == nullptr) continue;
    fixed[i] = address_of(relay.data());
    const Place inner{zero_slot, fixed[i]};
    const Place outer{zero_slot, frame[i]};
    slot.is_result ? replay.after.push_back({outer, inner, slot.bytes})
                   : replay.before.push_back({inner, outer, slot.bytes});
  }
  fixed.push_back(context.error_word);  // It is frozen too.
  const auto entry = std::ranges::find(entries_, fixed, &Entry::frame);
  if (entry == entries_.end()) {
    entries_.push_front({.frame = std::move(fixed), .pieces = {}});
    if (entries_.size() > most_entries) entries_.pop_back();
    return std::nullopt;
  }
  std::rotate(entries_.begin(), entry, entry + 1);
  if (entries_[0].pieces.empty()) {
    if (credit_ < capture_cost) return std::nullopt;
    credit_ -= capture_cost;
    try {
      entries_[0].pieces = capture_pieces(fixed, context, launches);
    } catch (const Error& error) {
      give_up(error.what());
      return std::nullopt;
    }
  }
  replay.frame = entries_[0].frame;
  replay.pieces = entries_[0].pieces;
  return replay;
}

void Graphs::Replay::launch(const Launches& launches, const RunContext& context) const {
  std::size_t next = 0;
  for (const auto& [end, graph] : pieces) {
    if (graph) launch_graph(graph, context);
    for (; !graph && next < end; ++next) launches[next]->enqueue(frame, context);
    next = end;
  }
}

std::vector<Graphs::Piece> Graphs::capture_pieces(Frame frame, const RunContext& context,
                                                  const Launches& launches) const {
  std::vector<Piece> pieces;
  for (auto first = launches.begin(); first != launches.end();) {
    const bool capturable = (*first)->can_be_captured();
    const auto last = std::find_if(first, launches.end(),
                                   [&](const auto& launch) { return launch->can_be_captured() != capturable; });
    const LaunchSpan run(first, last);
    Piece& piece = pieces.emplace_back(Piece{.end = static_cast<std::size_t>(last - launches.begin()), .graph = {}});
    if (capturable && run.size() >= least_launches) {
      piece.graph = capture_graph(gpu_, context, [&](const RunContext& inner) { enqueue_all(run, frame, inner); });
      log(Topic::Cuda,
          fmt::format("captured a graph of {} launches, with {} bytes relayed", run.size(), relayed_bytes_));
    }
    first = last;
  }
  return pieces;
}

// A graph only saves time, so the steps go on without.
void Graphs::give_up(std::string_view cause) {
  warn(fmt::format("a program on {} will run without a CUDA graph: {}", gpu_.device, cause));
  refused_ = true;
  entries_.clear();
  watches_.clear();
}

void launch_graph(const Graph& graph, const RunContext& context) {
  check(driver().cuGraphLaunch(graph.get(), stream_of(context)), "launching a graph");
}

Graph capture_graph(Gpu& gpu, RunContext context, FunctionRef<void(const RunContext&)> enqueue) {
  constexpr std::string_view doing = "capturing a graph";
  CUstream stream = gpu.capture_stream();
  context.stream = stream;
  check(driver().cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL), doing);
  std::exception_ptr failure;
  try {
    enqueue(context);
  } catch (...) {
    failure = std::current_exception();
  }
  CUgraph graph = nullptr;
  const CUresult ended = driver().cuStreamEndCapture(stream, &graph);
  const std::unique_ptr<CUgraph_st, decltype(driver().cuGraphDestroy)> owner(graph, driver().cuGraphDestroy);
  if (failure) std::rethrow_exception(failure);
  check(ended, doing);

  CUgraphExec executable = nullptr;
  check(driver().cuGraphInstantiate(&executable, graph, 0), doing);
  return {executable, [device = gpu.device](CUgraphExec ended_graph) {
            const Gpu* const open = Gpu::if_open(device);
            if (open == nullptr) return;
            const CurrentContext current(open->context());
            driver().cuGraphExecDestroy(ended_graph);
          }};
}

}  // namespace warmfuse::exec::cuda
