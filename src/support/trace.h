#pragma once

#include <atomic>
#include <concepts>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

// The event stream behind WARMFUSE_TRACE and wf::Profiler. Everything here is thread-safe, takes any bytes as text,
// and does nothing while nobody listens.
namespace warmfuse::trace {

/// What an event is about. The file has the lower-case name, by which `warmfuse profile` sorts time.
enum class Category : std::uint8_t {
  User,         ///< A span of the user's own.
  Call,         ///< A call of a compiled function, or an eager op.
  Record,       ///< The body of a compiled function.
  Hash,         ///< Finding a program's core.
  Cache,        ///< A hit or a miss.
  Build,        ///< Making a core, apart from the three below.
  Pass,         ///< One pass.
  Compile,      ///< Compiling one kernel.
  Load,         ///< Reading, writing or linking one kernel's machine code.
  Run,          ///< A run of a core.
  Instruction,  ///< One instruction, on the track of whatever does the work: a thread or a stream.
  Launch,       ///< The host's part in work that a device does.
  Wait,         ///< The host waiting for a device.
  Transfer,     ///< A copy between devices.
  Collective,   ///< Communication between ranks.
  Autograd,     ///< A backward pass, and its nodes and leases.
  Log,          ///< A line of the log.
};

namespace detail {
enum class State : std::uint8_t { Off, On, Unknown };
extern constinit std::atomic<State> state;
bool start_from_environment();
}  // namespace detail

/// One load and a branch. The first call opens the file of WARMFUSE_TRACE, and throws if it cannot.
inline bool enabled() {
  const detail::State state = detail::state.load(std::memory_order_relaxed);
  if (state == detail::State::Off) [[likely]] {
    return false;
  }
  return state == detail::State::On || detail::start_from_environment();
}

/// Nanoseconds of CLOCK_MONOTONIC, which all processes of a machine share.
using Time = std::int64_t;
Time now();

/// An event's named values.
class Args {
 public:
  Args& add(std::string_view key, std::string_view text);
  Args& add(std::string_view key, double number);
  template <std::integral T>
  Args& add(std::string_view key, T number) {
    return add_integer(key, static_cast<std::int64_t>(number));
  }
  Args& add(const Args& more);

  /// The members of a JSON object, without its braces.
  const std::string& json() const { return json_; }

 private:
  Args& add_integer(std::string_view key, std::int64_t number);
  void begin(std::string_view key);

  std::string json_;
};

/// The time from its construction to its destruction, on the calling thread's track.
///
///     trace::Span span(trace::Category::Pass, name);
///     if (span) span.args().add("nodes", program.size());
class Span {
 public:
  Span(Category category, std::string_view name) {
    if (enabled()) begin(category, name);
  }
  Span(const Span&) = delete;
  Span& operator=(const Span&) = delete;
  ~Span() { end(); }

  /// Whether it is being recorded.
  explicit operator bool() const { return open_ != nullptr; }
  /// Only if it is.
  Args& args();
  /// Fixes its end, so that describing it does not count as part of it.
  void stop_clock();
  /// Ends it before its scope does.
  void end() noexcept {
    if (open_ != nullptr) close();
  }

 private:
  struct Open;
  void begin(Category category, std::string_view name);
  void close() noexcept;

  Open* open_ = nullptr;  // Owned. A smart pointer would put a call on the path that does not trace.
};

/// A moment on the calling thread's track.
void instant(Category category, std::string_view name, const Args& args = {});
/// The present value of a process-wide number of bytes.
void counter(std::string_view name, std::int64_t value);

/// Starts an arrow at the innermost open span of this thread. Returns its id, or 0 while nobody listens.
std::uint64_t flow_start(std::string_view name);
/// Ends that arrow at the innermost open span of this thread. Ignores the id 0.
void flow_end(std::string_view name, std::uint64_t id);

/// A row of the timeline that is not a thread, such as a GPU stream.
enum class Track : std::int32_t {};
/// The same name gives the same track.
Track track(std::string_view name);
/// A span that was timed elsewhere. Those of one track must nest or follow each other, and may arrive in any order.
void complete(Track track, Category category, std::string_view name, Time start, Time duration, const Args& args = {});

/// Has `resolve` called before any trace is finished, with no lock held, so that a back end can wait for its device
/// and report what is pending. At exit it runs before the exit handlers of libraries that are loaded by now.
void before_finish(void (*resolve)());

/// Repeats each Span to another profiler, as NVTX ranges are. From then on `enabled` is true.
struct Mirror {
  void (*push)(const char* name);
  void (*pop)();
};
void mirror_spans(const Mirror& mirror);

class TraceFile;

/// Writes all events to a Chrome trace while it lives. Several may overlap.
class Session {
 public:
  /// Throws an Error that opens with `owner` if the file cannot be written. Events past `limit_bytes` are dropped.
  Session(std::string_view owner, const std::filesystem::path& path, std::int64_t limit_bytes);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session();

  /// The given one, unless this is a rank other than 0 or somebody else is writing that.
  const std::filesystem::path& path() const;

 private:
  std::unique_ptr<TraceFile> file_;
};

}  // namespace warmfuse::trace
