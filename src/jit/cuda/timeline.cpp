#include "jit/cuda/timeline.h"

#include <array>
#include <cstdlib>
#include <deque>
#include <limits>

#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>
#endif

#include "support/error.h"

namespace warmfuse::exec::cuda {
namespace {

constexpr std::string_view doing = "timing a run";
// Past this many events the host waits for the GPU, which bounds their memory.
constexpr std::size_t most_pending_events = 16384;

using Event = std::unique_ptr<CUevent_st, CUresult (*)(CUevent)>;

Event record(CUstream stream) {
  CUevent event = nullptr;
  check(driver().cuEventCreate(&event, CU_EVENT_DEFAULT), doing);
  Event owned(event, driver().cuEventDestroy);
  check(driver().cuEventRecord(event, stream), doing);
  return owned;
}

trace::Time between(const Event& first, const Event& second) {
  float milliseconds = 0;
  check(driver().cuEventElapsedTime(&milliseconds, first.get(), second.get()), doing);
  return static_cast<trace::Time>(1e6 * milliseconds);
}

}  // namespace

struct RunTimer::Run {
  struct Lap {
    Event end;
    trace::Category category;
    std::string name;
    trace::Args args;
  };
  Event start;
  std::vector<Lap> laps = {};
};

namespace {

/// A GPU's runs that are not in the trace yet. Needs that GPU in use.
struct Pending {
  std::deque<std::unique_ptr<RunTimer::Run>> runs;
  std::size_t events = 0;
};

Pending& pending_on(Device device) {
  static auto* const all = new std::array<std::unique_ptr<Pending>, std::numeric_limits<std::int8_t>::max() + 1>;
  std::unique_ptr<Pending>& pending = (*all)[device.index()];
  if (!pending) pending = std::make_unique<Pending>();
  return *pending;
}

void resolve(Gpu& gpu) {
  const Pending pending = std::exchange(pending_on(gpu.device), {});
  if (pending.runs.empty()) return;
  // An event that the host has just waited for ties the two clocks together.
  const Event last = record(gpu.stream());
  check(driver().cuEventSynchronize(last.get()), doing);
  const trace::Time now = trace::now();
  const trace::Track track = trace::track(fmt::format("{} stream", gpu.device));
  trace::Time cursor = 0;
  for (const auto& run : pending.runs) {
    const trace::Time start = cursor = std::max(cursor, now - between(run->start, last));
    for (const RunTimer::Run::Lap& lap : run->laps) {
      const trace::Time end = std::max(cursor, start + between(run->start, lap.end));
      trace::complete(track, lap.category, lap.name, cursor, end - cursor, lap.args);
      cursor = end;
    }
  }
}

void resolve_all() {
  for (Gpu* const gpu : Gpu::all_open()) {
    const Gpu::Use use(*gpu);
    try {
      resolve(*gpu);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a lost GPU has no times, and the trace is still wanted.
    }
  }
}

}  // namespace

float least_milliseconds(CUstream stream, int count, FunctionRef<void()> work) {
  Event start = record(stream);
  std::vector<Event> ends;
  for (int i = 0; i < count; ++i) {
    work();
    ends.push_back(record(stream));
  }
  check(driver().cuEventSynchronize(ends.back().get()), doing);
  trace::Time least = std::numeric_limits<trace::Time>::max();
  for (Event& end : ends) {
    least = std::min(least, between(start, end));
    start = std::move(end);
  }
  return static_cast<float>(least) / 1e6F;
}

RunTimer::RunTimer(Gpu& gpu, CUstream stream) : gpu_(gpu), stream_(stream) {
  [[maybe_unused]] static const bool registered = (trace::before_finish(resolve_all), true);
  if (pending_on(gpu.device).events > most_pending_events) resolve(gpu);
  run_ = std::make_unique<Run>(Run{.start = record(stream)});
}

RunTimer::~RunTimer() {
  Pending& pending = pending_on(gpu_.device);
  pending.events += run_->laps.size() + 1;
  pending.runs.push_back(std::move(run_));
}

void RunTimer::lap(trace::Category category, std::string name, trace::Args args) {
  run_->laps.push_back({record(stream_), category, std::move(name), std::move(args)});
}

void mirror_spans_to_nvtx() {
#if __has_include(<nvtx3/nvToolsExt.h>)
  if (std::getenv("NVTX_INJECTION64_PATH") == nullptr) return;
  trace::mirror_spans({.push = [](const char* name) { nvtxRangePushA(name); }, .pop = [] { nvtxRangePop(); }});
#endif
}

}  // namespace warmfuse::exec::cuda
