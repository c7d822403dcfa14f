// Streams, events and graphs.
#include "simulator/driver/streams.h"

#include <algorithm>
#include <chrono>
#include <deque>
#include <ranges>
#include <thread>
#include <utility>
#include <vector>

#include "simulator/driver/device.h"

namespace warmfuse::simulator {
namespace {

using Clock = std::chrono::steady_clock;
using Graph = std::vector<Node>;

struct Stream;

/// For each stream of a capture, how many of its nodes come before some point.
using Progress = std::map<const Stream*, size_t>;

struct Capture {
  const Stream* origin;
  CUstreamCaptureMode mode;
  std::thread::id thread;
  bool is_spoiled = false;
  bool has_ended = false;
  Graph nodes;  ///< In the order of the calls, which respects every dependency.
};

struct Stream {
  bool is_blocking = true;
  bool is_destroyed = false;
  std::deque<std::function<void()>> pending;
  size_t finished = 0;
  size_t polled = 0;
  std::shared_ptr<Capture> capture;
  Progress progress;
};

/// The work queued on a stream up to some moment.
struct Mark {
  std::shared_ptr<Stream> stream;
  size_t count = 0;

  bool is_reached() const { return !stream || stream->finished >= count; }
};

struct Event {
  bool is_timed = true;
  Mark mark;
  std::shared_ptr<double> time;
  std::shared_ptr<Capture> capture;
  Progress progress;
};

struct Executable {
  std::shared_ptr<const Graph> graph;
};

using Streams = Handles<CUstream, Stream>;
using Events = Handles<CUevent, Event>;
using Graphs = Handles<CUgraph, const Graph>;
using Executables = Handles<CUgraphExec, Executable>;

/// The null stream, and then all that are alive or have work left.
std::vector<std::shared_ptr<Stream>>& streams() {
  static auto& instance = *new std::vector{std::make_shared<Stream>()};
  return instance;
}

std::shared_ptr<Stream> stream_of(CUstream handle) {
  return !handle || handle == CU_STREAM_LEGACY ? streams()[0]
                                               : Streams::all().at(handle);  // NOLINT(performance-no-int-to-ptr)
}

Mark end_of(const std::shared_ptr<Stream>& stream) { return {stream, stream->finished + stream->pending.size()}; }

void run_until(const Mark& mark) {
  while (!mark.is_reached()) {
    const std::function<void()> work = std::move(mark.stream->pending.front());
    mark.stream->pending.pop_front();
    ++mark.stream->finished;
    try {
      work();
    } catch (const Fault& fault) {
      device().sticky_error = fault.code;
      throw;
    }
  }
}

/// The first query finds the work pending. Asking again runs it, so that a polling loop ends.
void poll(const Mark& mark) {
  if (mark.is_reached()) return;
  if (mark.stream->polled < mark.count) {
    mark.stream->polled = mark.count;
    throw Fault(CUDA_ERROR_NOT_READY, "work is pending");
  }
  run_until(mark);
}

[[noreturn]] void spoil(Capture& capture, CUresult code, const char* reason) {
  capture.is_spoiled = true;
  fail(code, "{}", reason);
}

void check_unspoiled(const Capture& capture) {
  if (capture.is_spoiled) fail(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "an earlier error spoiled the capture");
}

/// The null stream and the blocking streams wait for each other.
void push(const std::shared_ptr<Stream>& stream, std::function<void()> work) {
  for (const auto& other : streams()) {
    const bool linked =
        stream->is_blocking && other->is_blocking && (stream == streams()[0]) != (other == streams()[0]);
    if (!linked) continue;
    if (other->capture)
      spoil(*other->capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
            "the null stream was used during a blocking stream's capture");
    if (!other->pending.empty()) stream->pending.emplace_back([mark = end_of(other)] { run_until(mark); });
  }
  stream->pending.push_back(std::move(work));
}

Mark waitable_end(CUstream handle) {
  const auto stream = stream_of(handle);
  if (stream->capture) spoil(*stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "the stream is capturing");
  return end_of(stream);
}

const Event& waitable_event(CUevent handle) {
  const Event& event = *Events::all().at(handle);
  if (event.capture) spoil(*event.capture, CUDA_ERROR_CAPTURED_EVENT, "the event was recorded in a capture");
  return event;
}

void wait_for_event(const std::shared_ptr<Stream>& stream, const Event& event) {
  if (!event.capture) {
    if (!event.mark.stream) return;
    if (stream->capture)
      spoil(*stream->capture, CUDA_ERROR_STREAM_CAPTURE_ISOLATION, "a capture cannot wait for work outside it");
    push(stream, [mark = event.mark] { run_until(mark); });
    return;
  }
  if (event.capture->has_ended) fail(CUDA_ERROR_CAPTURED_EVENT, "the event was recorded in a capture that has ended");
  if (stream->capture && stream->capture != event.capture) {
    spoil(*stream->capture, CUDA_ERROR_STREAM_CAPTURE_MERGE, "the event belongs to another capture");
  }
  stream->capture = event.capture;
  for (const auto& [other, count] : event.progress) stream->progress[other] = std::max(stream->progress[other], count);
}

Graph end_capture(Stream& origin) {
  const std::shared_ptr<Capture> capture = origin.capture;
  if (!capture) fail(CUDA_ERROR_ILLEGAL_STATE, "the stream is not capturing");
  if (capture->origin != &origin)
    spoil(*capture, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED, "the capture began on another stream");
  if (capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED && capture->thread != std::this_thread::get_id()) {
    spoil(*capture, CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD, "the capture began on another thread");
  }
  size_t joined = 0;
  for (const auto& [stream, count] : origin.progress) joined += count;
  for (const auto& stream : streams()) {
    if (stream->capture != capture) continue;
    stream->capture = nullptr;
    stream->progress.clear();
  }
  capture->has_ended = true;
  Graph nodes = std::move(capture->nodes);
  check_unspoiled(*capture);
  if (joined != nodes.size()) fail(CUDA_ERROR_STREAM_CAPTURE_UNJOINED, "another stream's work was not joined");
  return nodes;
}

CUgraphExecUpdateResult compare(const Graph& old, const Graph& updated) {
  if (old.size() != updated.size()) return CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED;
  const bool alike = std::equal(old.begin(), old.end(), updated.begin(),
                                [](const Node& a, const Node& b) { return a.kind == b.kind; });
  return alike ? CU_GRAPH_EXEC_UPDATE_SUCCESS : CU_GRAPH_EXEC_UPDATE_ERROR_NODE_TYPE_CHANGED;
}

}  // namespace

void enqueue(CUstream handle, Node node) {
  const bool runs = !node.conduct.does_nothing && (!device().is_dry || node.kind == Node::Download || node.runs_dry);
  node.run = [work = runs ? std::move(node.run) : nullptr, milliseconds = node.conduct.milliseconds] {
    device().milliseconds += milliseconds;
    if (work) work();
  };
  const auto stream = stream_of(handle);
  if (!stream->capture) return push(stream, std::move(node.run));
  check_unspoiled(*stream->capture);
  stream->capture->nodes.push_back(std::move(node));
  ++stream->progress[stream.get()];
}

bool is_capturing(CUstream stream) { return stream_of(stream)->capture != nullptr; }

void forbid_during_capture() {
  for (const auto& stream : streams()) {
    Capture* capture = stream->capture.get();
    if (!capture || capture->mode == CU_STREAM_CAPTURE_MODE_RELAXED) continue;
    if (capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL || capture->thread == std::this_thread::get_id()) {
      spoil(*capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "not allowed during a capture");
    }
  }
}

void synchronize(CUstream stream) {
  ++device().counters.synchronizations;
  run_until(waitable_end(stream));
}

void await_waiting_kernels() {
  const Clock::time_point deadline = Clock::now() + std::chrono::seconds(30);
  for (const std::function<bool()>& has_ended : std::exchange(device().waiting_kernels, {})) {
    for (; !has_ended(); std::this_thread::sleep_for(std::chrono::microseconds(200))) {
      if (Clock::now() > deadline)
        fail(CUDA_ERROR_LAUNCH_TIMEOUT, "deadlock: a kernel still waits for another process");
    }
  }
}

void synchronize_device() {
  await_waiting_kernels();
  ++device().counters.synchronizations;
  // The newest stream goes first, which is the order that a missing event is least likely to survive.
  for (const auto& stream : std::views::reverse(streams())) run_until(end_of(stream));
  std::erase_if(streams(), [](const auto& stream) { return stream->is_destroyed && !stream->capture; });
}

void drop_pending_work() {
  for (const auto& stream : streams()) {
    stream->finished += stream->pending.size();
    stream->pending.clear();
  }
}

}  // namespace warmfuse::simulator

using namespace warmfuse::simulator;

CUresult cuStreamCreate(CUstream* handle, unsigned flags) {
  return entry_point(__func__, Needs::Context, [&] {
    if (flags > CU_STREAM_NON_BLOCKING) fail(CUDA_ERROR_INVALID_VALUE, "unknown flags");
    streams().push_back(std::make_shared<Stream>());
    streams().back()->is_blocking = flags == CU_STREAM_DEFAULT;
    out(handle) = Streams::all().add(streams().back());
  });
}

CUresult cuStreamDestroy(CUstream handle) {
  return entry_point(__func__, Needs::Context, [&] { Streams::all().remove(handle)->is_destroyed = true; });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return entry_point(__func__, Needs::Context, [&] { synchronize(stream); });
}

CUresult cuStreamQuery(CUstream stream) {
  return entry_point(__func__, Needs::Context, [&] { poll(waitable_end(stream)); });
}

CUresult cuCtxSynchronize() {
  return entry_point(__func__, Needs::Context, [&] {
    for (const auto& stream : streams()) {
      if (stream->capture) spoil(*stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "a stream is capturing");
    }
    synchronize_device();
  });
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  return entry_point(__func__, Needs::Context, [&] {
    if (flags != 0) fail(CUDA_ERROR_NOT_SUPPORTED, "flags are not simulated");
    wait_for_event(stream_of(stream), *Events::all().at(event));
  });
}

CUresult cuEventCreate(CUevent* handle, unsigned flags) {
  return entry_point(__func__, Needs::Context, [&] {
    const auto event = std::make_shared<Event>();
    event->is_timed = !(flags & CU_EVENT_DISABLE_TIMING);
    out(handle) = Events::all().add(event);
  });
}

CUresult cuEventDestroy(CUevent event) {
  return entry_point(__func__, Needs::Context, [&] { Events::all().remove(event); });
}

CUresult cuEventRecord(CUevent handle, CUstream stream_handle) {
  return entry_point(__func__, Needs::Context, [&] {
    Event& event = *Events::all().at(handle);
    const auto stream = stream_of(stream_handle);
    event = {event.is_timed, {}, std::make_shared<double>(), stream->capture, stream->progress};
    if (stream->capture) return;
    push(stream, [time = event.time] { *time = device().milliseconds; });
    event.mark = end_of(stream);
  });
}

CUresult cuEventQuery(CUevent event) {
  return entry_point(__func__, Needs::Context, [&] {
    forbid_during_capture();
    poll(waitable_event(event).mark);
  });
}

CUresult cuEventSynchronize(CUevent event) {
  return entry_point(__func__, Needs::Context, [&] {
    forbid_during_capture();
    ++device().counters.synchronizations;
    run_until(waitable_event(event).mark);
  });
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent first, CUevent last) {
  return entry_point(__func__, Needs::Context, [&] {
    const Event &start = waitable_event(first), &end = waitable_event(last);
    if (!start.is_timed || !end.is_timed || !start.time || !end.time) {
      fail(CUDA_ERROR_INVALID_HANDLE, "both events must be timed and recorded");
    }
    if (!start.mark.is_reached() || !end.mark.is_reached()) fail(CUDA_ERROR_NOT_READY, "work is pending");
    out(milliseconds) = static_cast<float>(*end.time - *start.time);
  });
}

// The first version of it, which warmfuse calls since every driver has it.
#undef cuEventElapsedTime
// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" CUresult cuEventElapsedTime(float* milliseconds, CUevent first, CUevent last) {
  return cuEventElapsedTime_v2(milliseconds, first, last);
}

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
  return entry_point(__func__, Needs::Context, [&] {
    const auto stream = stream_of(handle);
    if (stream == streams()[0]) fail(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "the null stream cannot capture");
    if (stream->capture) fail(CUDA_ERROR_ILLEGAL_STATE, "the stream is capturing already");
    stream->capture =
        std::make_shared<Capture>(Capture{stream.get(), mode, std::this_thread::get_id(), false, false, {}});
  });
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus* status) {
  return entry_point(__func__, Needs::Context, [&] {
    const Capture* capture = stream_of(handle)->capture.get();
    out(status) = CU_STREAM_CAPTURE_STATUS_NONE;
    if (capture) *status = capture->is_spoiled ? CU_STREAM_CAPTURE_STATUS_INVALIDATED : CU_STREAM_CAPTURE_STATUS_ACTIVE;
  });
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  return entry_point(__func__, Needs::Context, [&] {
    out(graph) = nullptr;
    *graph = Graphs::all().add(std::make_shared<Graph>(end_capture(*stream_of(stream))));
  });
}

CUresult cuGraphDestroy(CUgraph graph) {
  return entry_point(__func__, Needs::Driver, [&] { Graphs::all().remove(graph); });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long flags) {
  return entry_point(__func__, Needs::Context, [&] {
    if (flags != 0) fail(CUDA_ERROR_NOT_SUPPORTED, "flags are not simulated");
    out(executable) = Executables::all().add(std::make_shared<Executable>(Executable{Graphs::all().at(graph)}));
    ++device().counters.graph_instantiations;
  });
}

CUresult cuGraphExecUpdate(CUgraphExec handle, CUgraph graph, CUgraphExecUpdateResultInfo* info) {
  CUresult result = CUDA_SUCCESS;
  const CUresult error = entry_point(__func__, Needs::Context, [&] {
    Executable& executable = *Executables::all().at(handle);
    out(info) = {compare(*executable.graph, *Graphs::all().at(graph)), nullptr, nullptr};
    if (info->result != CU_GRAPH_EXEC_UPDATE_SUCCESS) {
      result = CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE;
      return;
    }
    executable.graph = Graphs::all().at(graph);
    ++device().counters.graph_updates;
  });
  return error != CUDA_SUCCESS ? error : result;
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream handle) {
  return entry_point(__func__, Needs::Context, [&] {
    const auto stream = stream_of(handle);
    if (stream->capture)
      spoil(*stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "a graph's launch cannot be captured");
    push(stream, [graph = Executables::all().at(executable)->graph] {
      for (const Node& node : *graph) node.run();
    });
    ++device().counters.graph_launches;
  });
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
  return entry_point(__func__, Needs::Context, [&] { Executables::all().remove(executable); });
}
