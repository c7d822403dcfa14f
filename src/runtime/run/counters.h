#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "passes/pipeline.h"
#include "runtime/run/novelty.h"
#include "warmfuse/stats.h"

namespace warmfuse::runtime {

/// Says what set a miss apart. That takes comparing programs, so it is called only when someone asks.
using MissReason = std::function<std::string()>;
inline MissReason stated(std::string reason) {
  return [text = std::move(reason)] { return text; };
}

using Programs = std::vector<std::shared_ptr<const ir::Program>>;

/// What the programs of one compiled function share: its options and its figures. Eager ops have no account.
struct Account {
  Account() = default;
  Account(const Account&) = delete;
  Account& operator=(const Account&) = delete;
  ~Account();

  std::string name;
  passes::PassMask disabled = 0;
  /// The integer fields are updated atomically; the rest, like the fields below, under the functions' lock.
  Stats stats;
  MissReason last_miss;
  /// The programs of the latest misses, the newest first, to explain the next.
  std::shared_ptr<const Programs> recent;
  /// For how many more segments nobody looks for the line of a miss, and for how many after the next look in vain.
  std::atomic<int> unwatched = 0;
  std::atomic<int> patience = 0;
  /// The emptied nodes of some that have been forgotten, under the tables' lock.
  using SpareNodes = std::array<std::vector<ir::Node>, 2>;
  std::shared_ptr<SpareNodes> spare_nodes = std::make_shared<SpareNodes>();
  Novelty novelty;
  /// Whether its cores are replayed, and so are sure to be used again.
  bool replays = false;
};

using Counter = std::int64_t Stats::*;

/// These change the figure of the process, and of `account` unless it is null.
void count(Account* account, Counter counter, std::int64_t amount = 1);
void count_peak(Account* account, Counter counter, std::int64_t value);
/// Notes a lease taken (`sign` 1) or returned (-1). Returns the bytes that all leases now hold.
std::int64_t count_lease(Account* account, int sign, std::int64_t bytes);
/// `reason` is empty if the build was no miss.
void count_build(Account* account, double milliseconds, const MissReason& reason);

/// The figures of `account`, or of the process if it is null.
Stats read_stats(Account* account);

}  // namespace warmfuse::runtime
