#include "support/trace.h"

#include <fmt/format.h>
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <cstdlib>
#include <system_error>
#include <vector>

#include "support/error.h"
#include "support/function_ref.h"
#include "support/log.h"
#include "support/process_mutex.h"
#include "support/settings.h"
#include "support/text.h"
#include "support/trace_file.h"

namespace warmfuse::trace {

constinit std::atomic<detail::State> detail::state = State::Unknown;

namespace {

constexpr auto category_names = std::to_array<std::string_view>(
    {"user", "call", "record", "hash", "cache", "build", "pass", "compile", "load", "run", "instruction", "launch",
     "wait", "transfer", "collective", "autograd", "log"});
static_assert(category_names.size() == static_cast<std::size_t>(Category::Log) + 1);

// Most events' arguments fit, and so take one allocation.
constexpr std::size_t usual_bytes = 320;
// Linux's thread ids lie below this.
constexpr int first_named_track = 1 << 22;

/// Needs the trace's lock.
struct Listeners {
  std::vector<TraceFile*> files;
  std::unique_ptr<TraceFile> environment;
  bool environment_read = false;
  bool forked = false;
  std::vector<std::string> track_names;
  std::vector<void (*)()> resolvers;
};

Listeners& listeners() {
  static auto* const instance = new Listeners;  // Never destroyed: the destructors of users' statics may run ops.
  return *instance;
}

constinit std::atomic<const Mirror*> mirror = nullptr;
constinit std::atomic<std::uint32_t> flows = 0;
constinit thread_local int process_id = 0;
constinit thread_local int thread_id = 0;

void update_state() {
  const bool on = mirror.load() != nullptr || std::ranges::any_of(listeners().files, &TraceFile::is_open);
  detail::state = !listeners().environment_read ? detail::State::Unknown : on ? detail::State::On : detail::State::Off;
}

// A child leaves its parent's files alone, and starts one of its own for WARMFUSE_TRACE.
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] {
  Listeners& all = listeners();
  for (TraceFile* const file : all.files) file->abandon();
  all.files.clear();
  all.resolvers.clear();
  all.forked = true;
  all.environment_read = false;
  process_id = thread_id = 0;
  update_state();
});

Track own_track() {
  if (thread_id == 0) thread_id = gettid();
  return Track{thread_id};
}

int own_process() {
  if (process_id == 0) process_id = getpid();
  return process_id;
}

std::string name_of(Track track) {
  const auto number = static_cast<int>(track);
  if (number >= first_named_track) return listeners().track_names[number - first_named_track];
  if (number == own_process()) return "main";
  std::array<char, 16> name = {};
  pthread_getname_np(pthread_self(), name.data(), name.size());
  return name.data();
}

/// One event's JSON, built field by field.
class Event {
 public:
  Event(char phase, Track track, std::string_view name, Time time) : track_(track), time_(time) {
    json_.reserve(512);
    append(R"({"ph":")").append({&phase, 1}).append(R"(","pid":)").number(own_process());
    append(R"(,"tid":)").number(static_cast<int>(track)).append(R"(,"name":)");
    append_json_string(json_, name);
    append(R"(,"ts":)").microseconds(time);
  }

  Event& append(std::string_view json) {
    json_ += json;
    return *this;
  }
  Event& number(std::int64_t value) {
    const fmt::format_int digits(value);
    return append({digits.data(), digits.size()});
  }
  Event& microseconds(Time time) {
    time = std::max<Time>(time, 0);
    number(time / 1000).number(1000 + time % 1000);
    json_[json_.size() - 4] = '.';  // In place of the 1 that kept the zeros.
    return *this;
  }
  Event& category(Category category) {
    return append(R"(,"cat":")").append(category_names[static_cast<std::size_t>(category)]).append("\"");
  }
  Event& args(const Args& args) {
    return args.json().empty() ? *this : append(R"(,"args":{)").append(args.json()).append("}");
  }

  /// To the files that `wants`.
  void emit(FunctionRef<bool(TraceFile&)> wants) {
    json_ += '}';
    std::string trouble;
    {
      const std::scoped_lock lock(process_mutex(Lock::Trace));
      for (TraceFile* const file : listeners().files) {
        if (!wants(*file)) continue;
        if (file->introduce(track_)) {
          file->add(Event('M', track_, "thread_name", 0).args(Args().add("name", name_of(track_))).json_ + '}', time_);
        }
        file->add(json_, time_);
        if (file->is_open()) continue;
        if (trouble.empty()) trouble = file->take_trouble();
        update_state();
      }
    }
    if (!trouble.empty()) warn(trouble);
  }

  void emit() {
    emit([](TraceFile&) { return true; });
  }

 private:
  Track track_;
  Time time_;
  std::string json_;
};

std::unique_ptr<TraceFile> open(std::string_view owner, const std::filesystem::path& path, std::int64_t limit_bytes,
                                bool beside) {
  try {
    auto file = std::make_unique<TraceFile>(path, limit_bytes, beside);
    listeners().files.push_back(file.get());
    update_state();
    return file;
  } catch (const std::system_error& error) {
    fail("{}: cannot write the trace {}: {}", owner, path.string(), error.code().message());
  }
}

void finish(TraceFile* file) {
  std::unique_lock lock(process_mutex(Lock::Trace));
  if (file == nullptr || !file->is_open()) {
    std::erase(listeners().files, file);
    return;
  }
  const std::vector<void (*)()> resolvers = listeners().resolvers;
  lock.unlock();
  for (const auto resolve : resolvers) {
    try {
      resolve();
    } catch (const std::exception& error) {
      warn(fmt::format("the trace lacks some of a device's events: {}", error.what()));
    }
  }
  lock.lock();
  file->finish();
  std::erase(listeners().files, file);
  update_state();
  const std::string trouble = file->take_trouble();
  lock.unlock();
  if (!trouble.empty()) warn(trouble);
}

// A profiler that `exit` leaves in scope is finished too.
void finish_all() {
  while (true) {
    std::unique_lock lock(process_mutex(Lock::Trace));
    if (listeners().files.empty()) return;
    TraceFile* const file = listeners().files.back();
    lock.unlock();
    finish(file);
  }
}

[[maybe_unused]] const int exit_handler = std::atexit(finish_all);

}  // namespace

bool detail::start_from_environment() {
  const Settings& wanted = settings();
  std::unique_lock lock(process_mutex(Lock::Trace));
  Listeners& all = listeners();
  try {
    if (!std::exchange(all.environment_read, true) && !wanted.trace_file.empty()) {
      all.environment = open("WARMFUSE_TRACE", wanted.trace_file, wanted.trace_bytes, all.forked);
    }
  } catch (const Error& error) {
    update_state();
    if (!all.forked) throw;
    lock.unlock();
    warn(error.what());  // A child's first event may come from a destructor.
    return false;
  }
  update_state();
  return state == State::On;
}

Time now() { return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count(); }

void Args::begin(std::string_view key) {
  if (json_.empty()) {
    json_.reserve(usual_bytes);
  } else {
    json_ += ',';
  }
  append_json_string(json_, key);
  json_ += ':';
}

Args& Args::add(std::string_view key, std::string_view text) {
  begin(key);
  append_json_string(json_, text);
  return *this;
}

Args& Args::add(std::string_view key, double number) {
  const std::string text = fmt::to_string(number);
  if (!std::isfinite(number)) return add(key, text);  // JSON has no such numbers.
  begin(key);
  json_ += text;
  return *this;
}

Args& Args::add_integer(std::string_view key, std::int64_t number) {
  begin(key);
  json_ += fmt::format_int(number).c_str();
  return *this;
}

Args& Args::add(const Args& more) {
  if (!json_.empty() && !more.json_.empty()) json_ += ',';
  json_ += more.json_;
  return *this;
}

struct Span::Open {
  Category category;
  std::string name;
  const Mirror* mirror;
  Args args = {};
  Time start = 0;
  Time end = 0;
};

void Span::begin(Category category, std::string_view name) {
  open_ = new Open{.category = category, .name = std::string(name), .mirror = mirror.load()};
  if (open_->mirror != nullptr) open_->mirror->push(open_->name.c_str());
  open_->start = now();
}

Args& Span::args() { return open_->args; }

void Span::stop_clock() {
  if (open_ != nullptr && open_->end == 0) open_->end = now();
}

void Span::close() noexcept {
  stop_clock();
  const std::unique_ptr<Open> open(std::exchange(open_, nullptr));
  if (open->mirror != nullptr) open->mirror->pop();
  complete(own_track(), open->category, open->name, open->start, open->end - open->start, open->args);
}

void complete(Track track, Category category, std::string_view name, Time start, Time duration, const Args& args) {
  if (enabled())
    Event('X', track, name, start).append(R"(,"dur":)").microseconds(duration).category(category).args(args).emit();
}

void instant(Category category, std::string_view name, const Args& args) {
  if (!enabled()) return;
  Event('i', own_track(), name, now()).append(R"(,"s":"t")").category(category).args(args).emit();
}

void counter(std::string_view name, std::int64_t value) {
  if (!enabled()) return;
  Event('C', own_track(), name, now()).args(Args().add("value", value)).emit([&](TraceFile& file) {
    return file.changes(name, value);
  });
}

std::uint64_t flow_start(std::string_view name) {
  if (!enabled()) return 0;
  // Unique among the traces of several ranks, and within the 53 bits that JSON's readers keep.
  const std::uint64_t id = static_cast<std::uint64_t>(own_process()) << 30 | (flows++ & ((1U << 30) - 1));
  Event('s', own_track(), name, now()).append(R"(,"cat":"flow","id":)").number(static_cast<std::int64_t>(id)).emit();
  return id;
}

void flow_end(std::string_view name, std::uint64_t id) {
  if (id == 0 || !enabled()) return;
  Event('f', own_track(), name, now())
      .append(R"(,"cat":"flow","bp":"e","id":)")
      .number(static_cast<std::int64_t>(id))
      .emit();
}

Track track(std::string_view name) {
  const std::scoped_lock lock(process_mutex(Lock::Trace));
  std::vector<std::string>& names = listeners().track_names;
  const auto index = static_cast<int>(std::ranges::find(names, name) - names.begin());
  if (index == std::ssize(names)) names.emplace_back(name);
  return Track{first_named_track + index};
}

void before_finish(void (*resolve)()) {
  const std::scoped_lock lock(process_mutex(Lock::Trace));
  listeners().resolvers.push_back(resolve);
  std::atexit(finish_all);  // Handlers run latest first.
}

void mirror_spans(const Mirror& to) {
  const std::scoped_lock lock(process_mutex(Lock::Trace));
  static auto* const kept = new std::vector<std::unique_ptr<const Mirror>>;  // Open spans may point at an earlier one.
  mirror = kept->emplace_back(std::make_unique<const Mirror>(to)).get();
  update_state();
}

Session::Session(std::string_view owner, const std::filesystem::path& path, std::int64_t limit_bytes) {
  enabled();  // WARMFUSE_TRACE has the first claim to its name.
  const std::scoped_lock lock(process_mutex(Lock::Trace));
  file_ = open(owner, path, limit_bytes, false);
}

Session::~Session() { finish(file_.get()); }

const std::filesystem::path& Session::path() const { return file_->path(); }

}  // namespace warmfuse::trace
