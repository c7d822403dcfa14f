#include "runtime/run/held_cores.h"

#include <atomic>
#include <unordered_map>
#include <utility>

#include "support/process_mutex.h"

namespace warmfuse::runtime {
namespace {

// Eager code has no calls, so this many builds stand for one.
constexpr std::int64_t eager_builds_per_call = 8;

/// The cores that one call has built or found here. Those that are not held are null.
using CoresOfCall = std::unordered_map<cache::Key, CompiledPtr, cache::KeyHash>;

struct Holder {
  std::int64_t builds = 0;
  std::int64_t call = 0;
  CoresOfCall latest;
  CoresOfCall previous;

  /// Returns what the function has ceased to use, to be destroyed outside the lock.
  CoresOfCall catch_up(Account* account) {
    const std::int64_t now = account != nullptr ? std::atomic_ref(account->stats.calls).load(std::memory_order_relaxed)
                                                : builds / eager_builds_per_call;
    if (std::exchange(call, now) == now) return {};
    return std::exchange(previous, std::exchange(latest, {}));
  }
};

using Holders = std::unordered_map<const Account*, Holder>;

/// Needs the functions' lock.
Holders& holders() {
  static auto* const all = new Holders;
  return *all;
}

}  // namespace

void note_built(Account* account, const CompiledPtr& compiled, bool overflows) {
  CoresOfCall unused;
  const std::scoped_lock lock(process_mutex(Lock::Functions));
  Holder& holder = holders()[account];
  ++holder.builds;
  unused = holder.catch_up(account);
  const bool again = holder.previous.contains(compiled->id) || holder.latest.contains(compiled->id);
  CompiledPtr& held = holder.latest[compiled->id];
  if (!held && (overflows || again)) held = compiled;
}

CompiledPtr find_held(Account* account, const cache::Key& id) {
  CoresOfCall unused;
  const std::scoped_lock lock(process_mutex(Lock::Functions));
  const auto found = holders().find(account);
  if (found == holders().end()) return nullptr;
  Holder& holder = found->second;
  unused = holder.catch_up(account);
  if (auto entry = holder.previous.extract(id)) holder.latest.insert(std::move(entry));
  const auto held = holder.latest.find(id);
  return held != holder.latest.end() ? held->second : nullptr;
}

void release_held_cores(const Account* account) {
  Holders::node_type released;
  const std::scoped_lock lock(process_mutex(Lock::Functions));
  released = holders().extract(account);
}

void release_all_held_cores() {
  Holders released;
  const std::scoped_lock lock(process_mutex(Lock::Functions));
  released.swap(holders());
}

}  // namespace warmfuse::runtime
