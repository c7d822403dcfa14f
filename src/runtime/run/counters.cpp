#include "runtime/run/counters.h"

#include <atomic>

#include "support/process_mutex.h"

namespace warmfuse::runtime {
namespace {

Stats& totals() {
  static auto* const stats = new Stats;  // Never destroyed: static tensors may hold leases.
  return *stats;
}

std::atomic_ref<std::int64_t> field(Stats& stats, Counter counter) { return std::atomic_ref(stats.*counter); }

std::int64_t add(Stats& stats, Counter counter, std::int64_t amount) {
  return field(stats, counter).fetch_add(amount, std::memory_order_relaxed) + amount;
}

void raise(Stats& stats, Counter counter, std::int64_t value) {
  std::int64_t seen = field(stats, counter).load(std::memory_order_relaxed);
  while (seen < value && !field(stats, counter).compare_exchange_weak(seen, value, std::memory_order_relaxed)) {
  }
}

template <class Change>
void for_both(Account* account, const Change& change) {
  change(totals());
  if (account != nullptr) change(account->stats);
}

}  // namespace

void count(Account* account, Counter counter, std::int64_t amount) {
  if (amount != 0) for_both(account, [&](Stats& stats) { add(stats, counter, amount); });
}

void count_peak(Account* account, Counter counter, std::int64_t value) {
  for_both(account, [&](Stats& stats) { raise(stats, counter, value); });
}

std::int64_t count_lease(Account* account, int sign, std::int64_t bytes) {
  count(account, &Stats::saved_bytes, sign * bytes);
  for_both(account, [&](Stats& stats) { raise(stats, &Stats::leases_peak, add(stats, &Stats::leases_live, sign)); });
  return field(totals(), &Stats::saved_bytes).load(std::memory_order_relaxed);
}

void count_build(Account* account, double milliseconds, const std::string& reason) {
  const std::scoped_lock lock(process_mutex(Lock::Functions));
  for_both(account, [&](Stats& stats) {
    stats.build_ms += milliseconds;
    stats.last_miss = reason;
  });
}

Stats read_stats(Account* account) {
  Stats& stats = account != nullptr ? account->stats : totals();
  Stats copy;
  for (const Counter counter :
       {&Stats::calls, &Stats::replays, &Stats::hits, &Stats::misses, &Stats::backward_hits, &Stats::backward_misses,
        &Stats::kernels_compiled, &Stats::kernels_loaded, &Stats::launches, &Stats::matmul_launches,
        &Stats::leases_live, &Stats::leases_peak, &Stats::saved_bytes, &Stats::workspace_bytes}) {
    copy.*counter = field(stats, counter).load(std::memory_order_relaxed);
  }
  const std::scoped_lock lock(process_mutex(Lock::Functions));
  copy.build_ms = stats.build_ms;
  copy.last_miss = stats.last_miss;
  return copy;
}

}  // namespace warmfuse::runtime

warmfuse::Stats warmfuse::stats() { return runtime::read_stats(nullptr); }
