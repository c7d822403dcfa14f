#include <algorithm>

#include "cache/table.h"
#include "ir/layout.h"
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

/// Makes a function the owner of this thread's recording.
class Call {
 public:
  Call(const std::shared_ptr<Account>& account, std::span<const TensorImpl* const> arguments, Watcher* watcher)
      : r_(recording()) {
    r_.account = account;
    r_.arguments = arguments;
    r_.watcher = watcher;
  }
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call() {
    r_.account = nullptr;
    r_.arguments = {};
    r_.watcher = nullptr;
  }

 private:
  Recording& r_;
};

/// Empty if they are dense, or if none can express it.
Shape nominal_strides_of(const TensorImpl& tensor) {
  const std::optional<Placement> placement = tensor.storage->placement_of(tensor.view);
  return placement && !ir::is_dense(tensor.shape(), placement->strides) ? placement->strides : Shape();
}

cache::Key signature_of(const std::string& name, const detail::Leaves& arguments) {
  thread_local cache::Hasher hasher;
  hasher.clear();
  hash_modes(hasher.add(arguments.structure));
  for (const Tensor* argument : arguments.tensors) {
    const TensorImpl& impl = readable(name, *argument);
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

/// The body sees a new tensor for each argument. So the capture can tell an argument from a captured tensor,
/// and two arguments apart, even if on this call they are the same.
Tensor stand_in_for(const Tensor& argument) {
  Tensor stand_in = make_tensor(array_of("jit", argument), argument.impl()->edge);
  Storage& storage = *stand_in.impl()->storage;
  if (const Shape strides = nominal_strides_of(*argument.impl()); !strides.empty())
    storage.set_nominal_strides(strides);
  stand_in.impl()->stand_in = storage.stand_in = true;
  return stand_in;
}

/// The views that the body has returned of its stand-ins become views of the arguments.
void replace_stand_ins(const Watcher& watcher, const Tensors& stand_ins, const Tensors& arguments) {
  for (const std::weak_ptr<TensorImpl>& made : watcher.made) {
    const TensorPtr view = made.lock();
    if (!view || !view->storage->stand_in) continue;
    const auto storage_of = [](const Tensor& tensor) { return tensor.impl()->storage; };
    const TensorPtr& argument =
        arguments[std::ranges::find(stand_ins, view->storage, storage_of) - stand_ins.begin()].impl();
    move_to_argument(*view, argument);
    if (view->base && view->base->stand_in) set_base(*view, base_or_itself(argument));
  }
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
  if (recording().depth > 0) return body();
  const trace::Span span(trace::Category::Call, name());
  const Call call(state_->account, arguments, nullptr);
  with_recording([&] { run_users_code(body); });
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
  Tensors originals;
  Tensors stand_ins;
  std::vector<const TensorImpl*> stand_in_impls;
  for (Tensor* argument : arguments.tensors) {
    originals.push_back(std::move(*argument));  // Emptied first, as overwriting a handle would outdate other captures.
    *argument = stand_ins.emplace_back(stand_in_for(originals.back()));
    stand_in_impls.push_back(argument->impl().get());
  }
  Result result;
  Leaves results;
  std::shared_ptr<const Replay> replay;
  {
    Watcher watcher;
    const Call call(account, stand_in_impls, &watcher);
    with_recording([&] {
      result = body();
      result.flatten(result.value, results);
      if (result.arguments.structure != arguments.structure)
        forbid_replay("it changes an argument that it takes by reference");
      if (watcher.changed_outside_handle(results.tensors)) {
        forbid_replay("it assigns a tensor to an outside variable; return it, or write it there with copy_");
      }
      // A module that died with the body, such as an activation made on the spot, can never change.
      std::erase_if(watcher.cells, [](const auto& cell) { return cell.first.use_count() == 1; });
      Skeleton skeleton = skeleton_of({result.value, result.flatten});
      flush([&](const Segment& segment) {
        replay = std::make_shared<Replay>(segment, watcher, originals, stand_ins, results.tensors, std::move(skeleton));
      });
    });
    replace_stand_ins(watcher, stand_ins, originals);
  }

  if (matched && settings().check) {
    const std::string difference = matched->difference_from(*replay);
    if (!difference.empty()) warn(fmt::format("{}: check: its capture is stale: {}", name(), difference));
  }
  state_->keep(signature, std::move(replay), matched.get());
  for (Tensor* tensor : results.tensors) {
    const auto returned = std::ranges::find(stand_in_impls, tensor->impl().get());
    if (returned != stand_in_impls.end()) *tensor = originals[returned - stand_in_impls.begin()];
  }
  return std::move(result.value);
}

}  // namespace warmfuse
