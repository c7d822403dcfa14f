#include "tools/profile/ranks.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <set>
#include <utility>

#include "tools/profile/exchanges.h"

namespace warmfuse::tools {
namespace {

// A straggler costs each other rank this share of the time, and so many times what the next worst does.
constexpr double least_straggling = 0.02;
constexpr double straggler_lead = 2;

/// What a rank may be doing. Several may hold at once.
enum RankState : std::uint8_t { Computing, Held, Early, Moving, RankStates };

struct StateChange {
  double time;
  RankState state;
  bool begins;
  /// The exchange, or any number that tells a kernel from the others.
  std::size_t cause;
};

struct Overlap {
  double hidden = 0;
  double exposed = 0;
  std::int64_t count = 0;
};

struct RankTimes {
  std::vector<StateChange> changes;
  double computing = 0;
  double waiting = 0;
  Overlap exchanging;
  /// What the others have waited for it, together.
  double blame = 0;
  std::int64_t times_last = 0;

  void add(RankState state, double from, double to, std::size_t cause) {
    if (from < to) changes.insert(changes.end(), {{from, state, true, cause}, {to, state, false, cause}});
  }
};

class RankAnalysis {
 public:
  explicit RankAnalysis(const Trace& trace)
      : trace_(trace),
        exchanges_(find_exchanges(trace)),
        last_(exchanges_.all.size(), nullptr),
        ranks_(trace.processes.size()) {}

  void report_to(Report& report) {
    if (exchanges_.all.empty()) return;
    find_last_comers();
    list_changes();
    for (RankTimes& rank : ranks_) add_up(rank);
    report.tables.insert(report.tables.begin(), {rank_table(), exchange_table()});
    summarise(report.summary);
  }

 private:
  void find_last_comers() {
    for (const auto& [key, parts] : exchanges_.collectives) {
      const double expected = exchanges_.all[parts[0]].subject->number("ranks");
      if (static_cast<double>(parts.size()) < expected) continue;
      ++whole_collectives_;
      const Exchange& last =
          exchanges_.all[std::ranges::max(parts, {}, [&](std::size_t part) { return exchanges_.all[part].asked; })];
      ++ranks_[last.process].times_last;
      for (const std::size_t part : parts) last_[part] = &last;
    }
  }

  void list_changes() {
    for (std::size_t i = 0; i < exchanges_.all.size(); ++i) {
      const Exchange& exchange = exchanges_.all[i];
      RankTimes& rank = ranks_[exchange.process];
      const double all_came = std::clamp(last_[i] ? last_[i]->asked : exchange.met, exchange.begun, exchange.end);
      rank.add(Early, exchange.begun, all_came, i);
      rank.add(Moving, all_came, exchange.end, i);
      rank.add(Held, exchange.awaited, exchange.end, i);
      ++rank.exchanging.count;
      ++by_name_[exchange.subject->name].count;
    }
    for (const Track& track : trace_.tracks) {
      RankTimes& rank = ranks_[track.process];
      for (const Slice& slice : track.slices) {
        if (rank.exchanging.count == 0 || trace_.subject(slice).category != "instruction") continue;
        rank.add(Computing, static_cast<double>(slice.start), static_cast<double>(slice.start + slice.duration),
                 rank.changes.size());
      }
    }
  }

  /// A thread that waits, such as one that saves a checkpoint, does not hold up a rank that is running kernels.
  void add_up(RankTimes& rank) {
    std::ranges::sort(rank.changes, {}, &StateChange::time);
    std::array<std::set<std::size_t>, RankStates> causes;
    const auto is = [&](RankState state) { return !causes[state].empty(); };
    const auto charge = [&](RankState state, double Overlap::* part, double time) {
      rank.exchanging.*part += time;
      by_name_[exchanges_.all[*causes[state].begin()].subject->name].*part += time;
    };
    double since = 0;
    for (const StateChange& change : rank.changes) {
      const double time = change.time - std::exchange(since, change.time);
      if (is(Computing)) {
        rank.computing += time;
        if (is(Moving)) charge(Moving, &Overlap::hidden, time);
      } else if (is(Held) && is(Early)) {
        rank.waiting += time;
        if (const Exchange* const last = last_[*causes[Early].begin()]) ranks_[last->process].blame += time;
      } else if (is(Held)) {
        charge(is(Moving) ? Moving : Held, &Overlap::exposed, time);
      }
      if (change.begins) {
        causes[change.state].insert(change.cause);
      } else {
        causes[change.state].erase(change.cause);
      }
    }
  }

  static std::string time_cell(double time) { return time > 0 ? format_time(time) : "-"; }

  Table rank_table() const {
    WeightedRows rows;
    for (std::size_t i = 0; i < ranks_.size(); ++i) {
      const RankTimes& rank = ranks_[i];
      if (rank.exchanging.count == 0) continue;
      rows.push_back({rank.blame,
                      {time_cell(rank.computing), time_cell(rank.waiting), time_cell(rank.exchanging.exposed),
                       time_cell(rank.exchanging.hidden), std::to_string(rank.times_last), time_cell(rank.blame),
                       trace_.processes[i]}});
    }
    Table table = {.title = "Ranks",
                   .columns = {"computing", "waiting", "not hidden", "hidden", "came last", "waited for", "rank"},
                   .figures = 6};
    add_sorted(table, std::move(rows));
    return table;
  }

  Table exchange_table() const {
    WeightedRows rows;
    for (const auto& [name, overlap] : by_name_) {
      rows.push_back(
          {overlap.exposed,
           {time_cell(overlap.exposed), time_cell(overlap.hidden), std::to_string(overlap.count), std::string(name)}});
    }
    Table table = {.title = "Exchanges", .columns = {"not hidden", "hidden", "count", "exchange"}, .figures = 3};
    add_sorted(table, std::move(rows));
    return table;
  }

  void summarise(std::vector<std::string>& summary) const {
    const auto length = static_cast<double>(trace_.end - trace_.start);
    double ranks = 0;
    Overlap total;
    for (const RankTimes& rank : ranks_) {
      ranks += rank.exchanging.count > 0 ? 1 : 0;
      total.hidden += rank.exchanging.hidden;
      total.exposed += rank.exchanging.exposed;
    }
    if (total.hidden + total.exposed > 0) {
      summary.push_back(
          fmt::format("Compute hid {} of the exchanges' time. The rest cost the mean rank {}, or {} of all.",
                      format_percent(total.hidden, total.hidden + total.exposed), format_time(total.exposed / ranks),
                      format_percent(total.exposed / ranks, length)));
    }
    if (!exchanges_.is_one_job) {
      summary.emplace_back("Note: the traces are not those of one job's ranks, once each, so none are compared.");
    } else if (whole_collectives_ > 0 && ranks > 1) {
      summary.push_back(straggler(ranks - 1, length));
    } else if (!exchanges_.collectives.empty()) {
      summary.emplace_back("Note: to find a straggler, give the traces of all ranks.");
    }
  }

  std::string straggler(double others, double length) const {
    const auto worst = std::ranges::max_element(ranks_, {}, &RankTimes::blame);
    const double cost = worst->blame / others;
    const auto is_close = [&](const RankTimes& rank) { return rank.blame * straggler_lead > worst->blame; };
    if (cost <= least_straggling * length || std::ranges::count_if(ranks_, is_close) > 1) return "No rank straggles.";
    return fmt::format(
        "The straggler is {}: it came last to {} of {}, and kept the others waiting {} each, or {} of all.",
        trace_.processes[worst - ranks_.begin()], worst->times_last,
        counted(whole_collectives_, "collective", "collectives"), format_time(cost), format_percent(cost, length));
  }

  const Trace& trace_;
  const Exchanges exchanges_;
  /// For each exchange, the part of the rank that came last, if all are known.
  std::vector<const Exchange*> last_;
  std::vector<RankTimes> ranks_;
  std::map<std::string_view, Overlap> by_name_;
  std::int64_t whole_collectives_ = 0;
};

}  // namespace

void report_ranks(const Trace& trace, Report& report) { RankAnalysis(trace).report_to(report); }

}  // namespace warmfuse::tools
