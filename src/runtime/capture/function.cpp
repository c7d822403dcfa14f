#include <algorithm>

#include "cache/table.h"
#include "runtime/capture/replay.h"
#include "runtime/record/binding.h"
#include "runtime/record/modes.h"
#include "runtime/run/events.h"
#include "support/error.h"
#include "support/log.h"
#include "support/settings.h"
#include "warmfuse/jit.h"

namespace warmfuse {

using namespace runtime;

namespace {

/// The replays of one signature, the newest first: they differ in tracked state, such as the training mode.
using Replays = std::vector<std::shared_ptr<const Replay>>;
constexpr std::size_t replays_per_signature = 16;
constexpr std::int64_t replay_bytes_per_function = std::int64_t{16} << 20;

cache::Key signature_of(const std::string& name, const detail::Leaves& arguments) {
  thread_local cache::Hasher hasher;
  hasher.clear();
  hash_modes(hasher.add(arguments.structure));
  for (const Tensor* argument : arguments.tensors) {
    const TensorImpl& impl = readable(name, *argument);
    if (impl.storage->portioned) fail("{}: Capture::Once takes no sharded argument; let the function capture it", name);
    if (impl.base) update_history(*argument);
    const std::int64_t history = impl.edge ? 1 + static_cast<int>(impl.edge.is_leaf()) : 0;
    const auto add = [&](const Array& array, std::span<const std::int64_t> nominal_strides) {
      // The small fields share a word, as this runs for each argument of each replay.
      const std::int64_t small = std::ssize(nominal_strides) << 16 | history << 8 | static_cast<int>(array.dtype);
      hasher.add(std::int64_t{array.split} << 32 | small).add(array.device.index()).add_all(array.shape);
      for (const std::int64_t stride : array.strides) hasher.add(stride);
      for (const std::int64_t stride : nominal_strides) hasher.add(stride);
    };
    if (impl.view || impl.storage->nominal_strides) {
      const Shape nominal_strides = nominal_strides_of(impl);
      add(array_of(name, *argument), {nominal_strides.begin(), nominal_strides.end()});
    } else {
      add(impl.storage->array, {});
    }
  }
  return hasher.finish();
}

Skeleton skeleton_of(Skeleton result) {
  static const auto* const placeholder = new Tensor(make_tensor({}));
  detail::Leaves leaves;
  result.flatten(result.value, leaves);
  for (Tensor* tensor : leaves.tensors) *tensor = *placeholder;
  return result;
}

}  // namespace

struct detail::FunctionState {
  std::shared_ptr<Account> account = std::make_shared<Account>();
  Capture capture = Capture::Always;
  cache::Table<Replays> replays{replay_bytes_per_function};

  void keep(const cache::Key& signature, std::shared_ptr<const Replay> replay, const Replay* replaced) {
    auto kept = std::make_shared<Replays>(Replays{std::move(replay)});
    if (const auto earlier = replays.find(signature)) {
      std::ranges::copy_if(*earlier, std::back_inserter(*kept), [&](const auto& other) {
        return kept->size() < replays_per_signature && other.get() != replaced && !other->is_dead();
      });
    }
    std::int64_t bytes = 0;
    for (const auto& each : *kept) bytes += each->bytes();
    replays.erase(signature);
    replays.insert(signature, std::move(kept), std::min(bytes, replay_bytes_per_function));
  }
};

detail::FunctionBase::FunctionBase(std::string name, const JitOptions& options)
    : state_(std::make_shared<FunctionState>()) {
  state_->account->name = std::move(name);
  state_->account->disabled = passes::disabled_passes(options.disable_passes);
  state_->account->replays = options.capture == Capture::Once;
  state_->capture = options.capture;
}

const std::string& detail::FunctionBase::name() const { return state_->account->name; }

Stats detail::FunctionBase::stats() const { return read_stats(state_->account.get()); }

bool detail::FunctionBase::captures_once() const { return state_->capture == Capture::Once && recording().depth == 0; }

void detail::FunctionBase::refuse_types() const {
  fail(
      "{}: Capture::Once takes and returns only tensors, numbers, strings, and vectors, tuples, maps and optionals of "
      "them; use Capture::Always",
      name());
}

void detail::FunctionBase::record(std::span<const TensorImpl* const> arguments,
                                  const std::function<void()>& body) const {
  count(state_->account.get(), &Stats::calls);
  Recording& r = recording();
  if (r.depth > 0) return body();
  trace::Span span(trace::Category::Call, name());
  const Call call(state_->account, arguments, nullptr);
  Novelty& novelty = state_->account->novelty;
  const bool is_stepwise = novelty.wants_stepwise_call();
  if (is_stepwise) {
    r.stepwise_call = r.segment;
    r.trail = 0;
    if (span) span.args().add("op_by_op", true);
  }
  with_recording([&] { run_users_code(body); });
  if (is_stepwise) {
    novelty.end_stepwise_call(r.trail);
  } else if (novelty.end_call() && log_enabled(Topic::Cache)) {
    log(Topic::Cache, fmt::format("{}: its calls keep needing new kernels, so the next ones run op by op", name()));
  }
}

std::any detail::FunctionBase::replay_or_record(Leaves& arguments, const std::function<Result()>& body) const {
  const std::shared_ptr<Account>& account = state_->account;
  count(account.get(), &Stats::calls);
  const trace::Span span(trace::Category::Call, name());
  trace::Span matching(trace::Category::Hash, "match signature");
  const cache::Key signature = signature_of(name(), arguments);
  std::shared_ptr<const Replay> matched;
  std::string changed = "its signature";
  if (const auto replays = state_->replays.find(signature)) {
    for (const auto& replay : *replays) {
      auto tensors = replay->resolve(arguments.tensors, changed);
      if (!tensors) continue;
      matched = replay;
      matching.end();
      std::optional<std::any> result = settings().check ? std::nullopt : replay->run(std::move(*tensors), account);
      if (!result) break;
      count(account.get(), &Stats::replays);
      return std::move(*result);
    }
  }

  matching.end();
  if (!matched) note_capture(*account, changed, state_->replays.usage().entries == 0);
  Result result;
  Leaves results;
  std::shared_ptr<const Replay> replay;
  {
    const Tracer tracer(account, Purpose::Replay, arguments.tensors);
    with_recording([&] {
      run_users_code([&] { result = body(); });
      result.flatten(result.value, results);
      if (result.arguments.structure != arguments.structure)
        forbid_replay("it changes an argument that it takes by reference");
      tracer.refuse_escapes(results.tensors);
      Skeleton skeleton = skeleton_of({result.value, result.flatten});
      flush([&](const Segment& segment) {
        replay = std::make_shared<Replay>(segment, tracer, results.tensors, std::move(skeleton));
      });
    });
    tracer.replace_stand_ins(results.tensors);
  }

  if (matched && settings().check) {
    const std::string difference = matched->difference_from(*replay);
    if (!difference.empty()) warn(fmt::format("{}: check: its capture is stale: {}", name(), difference));
  }
  state_->keep(signature, std::move(replay), matched.get());
  return std::move(result.value);
}

}  // namespace warmfuse
