#include "jit/cuda/tuner.h"

#include <algorithm>
#include <chrono>
#include <functional>

#include "jit/cuda/graphs.h"
#include "jit/cuda/result_sample.h"
#include "jit/cuda/timeline.h"
#include "support/error.h"
#include "support/log.h"

namespace warmfuse::exec::cuda {
namespace {

// No further choice is made ready after the first of these, and no further way is timed after the second.
constexpr std::chrono::seconds preparing_time(3);
constexpr float timing_milliseconds = 2000;
// A rival must take less than this share of the usual time, so that noise does not change the bits.
constexpr float worthwhile_share = 0.95F;
// Shorter work is repeated, as events are good only to a microsecond or so.
constexpr float least_timed_milliseconds = 0.1F;
constexpr float most_repeats = 16;
constexpr int timings = 3;

/// Returns whether `work` threw no Error.
bool succeeds(const Choice& choice, FunctionRef<void()> work) {
  try {
    work();
    return true;
  } catch (const Error& error) {
    log(Topic::Cuda, fmt::format("while tuning {}: {}", choice.name, error.what()));
    return false;
  }
}

std::int64_t elements_written(const OpenChoice& open) { return open.choice.results.front().shape.numel(); }

void load_while_tuning(Gpu& gpu, KernelBatch& kernels) {
  gpu.is_tuning = true;
  const std::unique_ptr<Gpu, void (*)(Gpu*)> ends(&gpu, [](Gpu* tuned) { tuned->is_tuning = false; });
  kernels.load();
}

}  // namespace

Tuner::Tuner(Gpu& gpu, const RunContext& context, std::vector<OpenChoice> choices)
    : gpu_(gpu), context_(context), choices_(std::move(choices)) {
  const auto deadline = std::chrono::steady_clock::now() + preparing_time;
  std::ranges::stable_sort(choices_, std::greater(), elements_written);
  for (const OpenChoice& open : choices_) {
    const auto is_alike = [&](const Contest& other) { return other.open->choice.bucket == open.choice.bucket; };
    if (fastest_way(gpu, open.choice) || std::ranges::any_of(contests_, is_alike)) continue;
    if (!succeeds(open.choice, [&] { prepare(open); }) || std::chrono::steady_clock::now() >= deadline) break;
  }
}

void Tuner::prepare(const OpenChoice& open) {
  const std::vector<std::string> ways = open.choice.rivals();
  if (ways.empty()) return;
  KernelBatch kernels;
  Contest contest{.open = &open, .rivals = {}};
  for (const std::string& way : ways) {
    LaunchWriter writer(gpu_, kernels, open.setting);
    if (!open.choice.lower(writer, way)) continue;
    scratch_end_ = std::max(scratch_end_, writer.scratch(0).offset);
    contest.rivals.push_back({.way = way, .launches = std::move(writer.launches)});
  }
  load_while_tuning(gpu_, kernels);
  contests_.push_back(std::move(contest));
}

void Tuner::before_launch(const Launches& launches, std::size_t next, Frame frame) {
  for (Contest& contest : contests_) {
    const OpenChoice& open = *contest.open;
    if (open.first != next || spent_milliseconds_ >= timing_milliseconds) continue;
    succeeds(open.choice, [&] { hold(contest, LaunchSpan(launches).subspan(next, open.end - next), frame); });
  }
}

/// From a graph, since the host may take longer over a launch than the GPU does.
float Tuner::milliseconds(LaunchSpan launches, int repeats, Frame frame) {
  enqueue_all(launches, frame, context_);  // The library loads a kernel at its first use, which must not be captured.
  const Graph graph = capture_graph(gpu_, context_, [&](const RunContext& capturing) {
    for (int i = 0; i < repeats; ++i) enqueue_all(launches, frame, capturing);
  });
  const float least = least_milliseconds(stream_of(context_), timings, [&] { launch_graph(graph, context_); });
  spent_milliseconds_ += (timings + 1) * least;
  return least;
}

void Tuner::hold(Contest& contest, LaunchSpan usual, Frame frame) {
  const Choice& choice = contest.open->choice;
  const float once = least_milliseconds(stream_of(context_), 1, [&] { enqueue_all(usual, frame, context_); });
  const ResultSample sample(gpu_, choice, frame);
  const auto repeats =
      static_cast<int>(std::clamp(least_timed_milliseconds / std::max(once, 1e-3F), 1.F, most_repeats));
  const float usual_time = milliseconds(usual, repeats, frame);

  std::vector<const Rival*> faster;
  int timed = 1;
  for (Rival& rival : contest.rivals) {
    if (spent_milliseconds_ >= timing_milliseconds) break;
    if (!succeeds(choice, [&] { rival.milliseconds = milliseconds(rival.launches, repeats, frame); })) continue;
    ++timed;
    if (rival.milliseconds < worthwhile_share * usual_time) faster.push_back(&rival);
  }
  std::ranges::stable_sort(faster, {}, &Rival::milliseconds);
  const auto winner = std::ranges::find_if(faster, [&](const Rival* rival) {
    sample.spoil();
    enqueue_all(rival->launches, frame, context_);
    if (sample.is_restored()) return true;
    log(Topic::Cuda, fmt::format("{} gives other values with {}", choice.name, rival->way));
    return false;
  });
  const std::string way(winner == faster.end() ? usual_way : (*winner)->way);
  keep_fastest_way(gpu_, choice, way);
  log(Topic::Cuda, fmt::format("timed {} ways of {}, and took {}: {:.0f}% of the usual time", timed, choice.name, way,
                               winner == faster.end() ? 100 : 100 * (*winner)->milliseconds / usual_time));
}

std::vector<Tuner::Change> Tuner::changes() {
  std::vector<Change> changes;
  for (const OpenChoice& open : choices_) {
    const std::optional<std::string> way = fastest_way(gpu_, open.choice);
    if (!way || *way == usual_way) continue;
    succeeds(open.choice, [&] {
      KernelBatch kernels;
      LaunchWriter writer(gpu_, kernels, open.setting);
      if (!open.choice.lower(writer, *way)) return;
      load_while_tuning(gpu_, kernels);
      changes.push_back({open.first, open.end, std::move(writer.launches), writer.scratch(0).offset});
    });
  }
  std::ranges::sort(changes, std::greater(), &Change::first);
  return changes;
}

}  // namespace warmfuse::exec::cuda
