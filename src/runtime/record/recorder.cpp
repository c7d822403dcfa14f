#include "runtime/record/recorder.h"

#include <atomic>
#include <utility>

#include "runtime/run/events.h"
#include "support/error.h"

namespace warmfuse::runtime {
namespace {

using ir::Id;
using ir::Op;

/// Gradients start on; the builder's `tracking` is the thread's grad mode.
Recording new_recording() {
  Recording fresh;
  fresh.builder.tracking = true;
  return fresh;
}

ir::Value add_scalar(Op op, Bits bits, DType dtype, const Shape& shape) {
  Recording& r = recording();
  r.scalars.push_back(bits);
  return r.builder.add(op, dtype, shape, {}, ir::attr::Slot{std::ssize(r.scalars) - 1});
}

[[gnu::always_inline]] inline void record_and_run(Recording& r, FunctionRef<void()> body) {
  const auto close = [&, outer = std::exchange(r.operands, Operands(r.builder.program.size()))] {
    r.operands = outer;
    --r.depth;
    if (r.runs_each_op() || (r.must_run && r.depth == r.users_depth && r.transform == nullptr))
      flush([](const Segment&) {});
  };
  ++r.depth;
  try {
    r.check_length();
    body();
    if (r.depth == r.users_depth + 1 && r.users_depth > 0 && r.account && r.stepwise_call == 0)
      r.parting.follow(*r.account, r.builder.program);
  } catch (...) {
    close();  // An error of what was recorded earlier replaces the body's, as eagerly it would have come first.
    throw;
  }
  close();
}

[[gnu::noinline]] void trace_recording(Recording& r, FunctionRef<void()> body) {
  std::optional<trace::Span> call;
  if (!r.account) call.emplace(trace::Category::Call, function_name(nullptr));
  record_and_run(r, [&] {
    const trace::Span span(trace::Category::Record, "record");
    body();
  });
}

}  // namespace

std::uint64_t new_segment_number() {
  static constinit std::atomic<std::uint64_t> last = 0;
  return last.fetch_add(segment_numbers_at_once, std::memory_order_relaxed) + 1;
}

Recording& first_recording() {
  thread_local Recording instance = new_recording();
  thread_recording = &instance;
  return instance;
}

void Recording::add_source(Source source) {
  marks(source.value).source = sources.size() + 1;
  sources.push_back(std::move(source));
}

void Recording::check_length() const {
  if (builder.program.size() <= max_recorded_nodes) return;
  fail("{}: more than {} primitive ops were recorded without running any; compile smaller parts of it",
       function_name(account.get()), max_recorded_nodes);
}

bool Recording::may_fail() {
  const ir::Program& program = builder.program;
  while (first_possible_check < program.size() && program[first_possible_check].op != Op::Check) ++first_possible_check;
  return first_possible_check < program.size();
}

void with_recording(FunctionRef<void()> body) {
  Recording& r = recording();
  if (r.depth == 0 && trace::enabled()) return trace_recording(r, body);
  record_and_run(r, body);
}

void run_users_code(FunctionRef<void()> body) {
  struct Scope {
    Recording& r;
    int outer = std::exchange(r.users_depth, r.depth);
    ~Scope() { r.users_depth = outer; }
  };
  const Scope scope{recording()};
  body();
}

RecordingAside::RecordingAside() : paused_(std::exchange(recording(), {})) {}

RecordingAside::~RecordingAside() { recording() = std::move(paused_); }

void forbid_replay(std::string_view cause) {
  const Recording& r = recording();
  if (r.watcher != nullptr) fail("{}: {}", r.account->name, r.watcher->refusal(cause));
}

void forbid_transform(std::string_view cause) {
  if (const TransformListener* const transform = recording().transform)
    fail("{}: cannot transform this function: {}", transform->name(), cause);
}

void end_segment(std::string_view cause) {
  forbid_transform(cause.empty() ? "it pins or shares a tensor's memory, as making a module does" : cause);
  forbid_replay(cause);
  flush([](const Segment&) {});
}

ir::Builder& builder() { return recording().builder; }

ir::Value runtime_scalar(Scalar value, DType dtype, const Shape& shape) {
  return add_scalar(Op::Scalar, encode(value, dtype), dtype, shape);
}

ir::Value random_values(const Shape& shape, std::uint64_t salt) {
  Recording& r = recording();
  r.random_slots.push_back(static_cast<int>(r.scalars.size()));
  return add_scalar(Op::Random, r.key_sources.emplace_back(salt).next(), DType::Float32, shape);
}

}  // namespace warmfuse::runtime
