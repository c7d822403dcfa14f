#include "runtime/run/counters.h"

#include <array>
#include <atomic>

#include "runtime/run/held_cores.h"
#include "support/process_mutex.h"

namespace warmfuse::runtime {
namespace {

Account& process_account() {
  static auto* const account = new Account;  // Never destroyed: static tensors may hold leases.
  return *account;
}

Stats& totals() { return process_account().stats; }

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

Account::~Account() { release_held_cores(this); }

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

void count_build(Account* account, double milliseconds, const MissReason& reason) {
  std::array earlier{reason, reason};  // Destroyed after the lock is released: they may hold large programs.
  const std::scoped_lock lock(process_mutex(Lock::Functions));
  for_both(account, [&](Stats& stats) { stats.build_ms += milliseconds; });
  if (!reason) return;
  process_account().last_miss.swap(earlier[0]);
  if (account != nullptr) account->last_miss.swap(earlier[1]);
}

Stats read_stats(Account* account) {
  if (account == nullptr) account = &process_account();
  Stats& stats = account->stats;
  Stats copy;
  for (const Counter counter :
       {&Stats::calls, &Stats::replays, &Stats::hits, &Stats::misses, &Stats::backward_hits, &Stats::backward_misses,
        &Stats::kernels_compiled, &Stats::kernels_loaded, &Stats::launches, &Stats::matmul_launches,
        &Stats::leases_live, &Stats::leases_peak, &Stats::saved_bytes, &Stats::workspace_bytes}) {
    copy.*counter = field(stats, counter).load(std::memory_order_relaxed);
  }
  MissReason reason;
  {
    const std::scoped_lock lock(process_mutex(Lock::Functions));
    copy.build_ms = stats.build_ms;
    reason = account->last_miss;
  }
  if (reason) copy.last_miss = reason();
  return copy;
}

}  // namespace warmfuse::runtime

warmfuse::Stats warmfuse::stats() { return runtime::read_stats(nullptr); }
