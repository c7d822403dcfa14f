#include "passes/batch/agenda.h"

#include <algorithm>
#include <array>
#include <map>
#include <numeric>
#include <optional>
#include <utility>

#include "passes/batch/numbering.h"
#include "support/disjoint_sets.h"

namespace warmfuse::passes::batch {
namespace {

using ir::Id;
using ir::no_id;

/// The nodes of site `reader` have operands from site `read`, in position `slot`. A slot of -1 only orders the two.
struct SiteLink {
  int reader;
  int slot;
  int read;
};

struct Sites {
  /// Per node; -1 for one that is no work.
  std::vector<int> of_node;
  /// Per site: equal if a batch could hold nodes of both, and the same ops read all of those.
  std::vector<int> signatures;
  /// Per site: the ops that led to it since the last weight, without their shapes. They are numbered as they are met.
  std::vector<int> contexts;
  std::vector<SiteLink> links;
};

/// Calls `visit(slot, node)` for each node that must run before `id`. `fixed` is the last fixed node before it.
void for_each_need(const Survey& survey, Id id, Id fixed, const auto& visit) {
  int slot = 0;
  for (const Id operand : survey.operands(id)) {
    if (const Id base = survey[operand].base; survey[base].way != Way::Source) visit(slot, base);
    ++slot;
  }
  if (survey[id].is_fixed && fixed != no_id) visit(-1, fixed);
}

class SiteFinder {
 public:
  explicit SiteFinder(const Survey& survey) : survey_(survey), readers_(survey.items.size()) {
    sites_.of_node.assign(survey.items.size(), -1);
  }

  Sites run() {
    Id fixed = no_id;
    for (Id id = 0; id < std::ssize(survey_.items); ++id) {
      if (!survey_.is_work(id)) continue;
      const Item& item = survey_[id];
      const int site = sites_.of_node[id] = site_of(id);
      const bool has_slots = !is_unique(item) && item.way != Way::Join && item.way != Way::Total;
      for_each_need(survey_, id, fixed, [&](int slot, Id need) {
        link({.reader = site, .slot = has_slots ? slot : -1, .read = sites_.of_node[need]});
        const std::uint64_t reader = (item.act * 64ULL + slot) << 32 | static_cast<std::uint32_t>(item.weight);
        readers_[need] += reader * (reader >> 29 | 1);
      });
      if (item.is_fixed) fixed = id;
    }
    tell_apart_by_readers();
    return std::move(sites_);
  }

 private:
  static bool is_unique(const Item& item) { return item.way == Way::Alone || item.is_fixed; }

  int site_of(Id id) {
    const Item& item = survey_[id];
    // The latest operand is mostly from the same function of the user's, while the others may be from anywhere.
    std::pair<bool, Id> latest{false, no_id};
    int position = 0;
    if (item.weight == no_id) {
      for_each_need(survey_, id, no_id, [&](int slot, Id need) {
        const std::pair rank(survey_[need].is_activation, need);
        if (rank <= latest) return;
        latest = rank;
        position = item.way == Way::Join || item.way == Way::Total ? 0 : slot;
      });
    }
    const int before = latest.second == no_id ? -1 : sites_.contexts[sites_.of_node[latest.second]];
    const int kind = is_unique(item) ? -1 - id : item.kind;
    const auto [site, is_new] = site_numbers_.of(kind, item.reach, item.weight, position, before);
    if (is_new) {
      sites_.signatures.push_back(signatures_.of(kind, item.reach, item.weight).first);
      sites_.contexts.push_back(context_numbers_.of(item.act, item.weight, position, before).first);
      last_reads_.push_back({-1, -1, -1, -1});
    }
    return site;
  }

  /// What leaves a cell is read now here and now there. It must not be taken for what leaves another kind of cell.
  void tell_apart_by_readers() {
    std::vector<std::optional<std::uint64_t>> usual(sites_.signatures.size());
    for (std::size_t id = 0; id < readers_.size(); ++id) {
      const int site = sites_.of_node[id];
      if (site >= 0 && std::exchange(usual[site], readers_[id]).value_or(readers_[id]) != readers_[id])
        sites_.signatures[site] = -1 - site;
    }
    for (std::size_t site = 0; site < usual.size(); ++site)
      sites_.signatures[site] = signatures_.of(sites_.signatures[site], usual[site].value()).first;
  }

  void link(const SiteLink& found) {
    std::array<int, 4>& last = last_reads_[found.reader];
    if (found.slot + 1 < std::ssize(last) && std::exchange(last[found.slot + 1], found.read) == found.read) return;
    if (link_numbers_.of(found.reader, found.slot, found.read).second) sites_.links.push_back(found);
  }

  const Survey& survey_;
  /// Per node: a hash of the ops that read it.
  std::vector<std::uint64_t> readers_;
  Sites sites_;
  Numbering site_numbers_;
  Numbering signatures_;
  Numbering context_numbers_;
  Numbering link_numbers_;
  /// Per site and for its first slots: the site that was last linked. It spares most look-ups.
  std::vector<std::array<int, 4>> last_reads_;
};

/// What a cell does before its matmul has another site for each kind of cell that it follows. Those are one place in
/// the code after all: they are alike, and one site reads them in one slot. Each site then has the least of its
/// numbers.
void unify_sites(Sites& sites) {
  const int count = static_cast<int>(sites.signatures.size());
  DisjointSets sets(count);
  std::vector<std::map<std::pair<int, int>, int>> reads(count);  // By slot and signature.
  std::vector<std::pair<int, int>> equal;
  const auto add_read = [&](int reader, std::pair<int, int> key, int read) {
    const auto [entry, is_new] = reads[reader].try_emplace(key, read);
    if (!is_new) equal.emplace_back(entry->second, read);
  };
  for (const auto& [reader, slot, read] : sites.links) {
    if (slot >= 0) add_read(reader, {slot, sites.signatures[read]}, read);
  }
  while (!equal.empty()) {
    const auto [keeper, other] = std::minmax({sets.find(equal.back().first), sets.find(equal.back().second)});
    equal.pop_back();
    if (keeper == other) continue;
    sets.merge(keeper, other);
    if (reads[keeper].size() < reads[other].size()) reads[keeper].swap(reads[other]);
    for (const auto& [key, read] : std::exchange(reads[other], {})) add_read(keeper, key, read);
  }
  for (int& site : sites.of_node) site = site < 0 ? site : sets.find(site);
  for (SiteLink& link : sites.links) link = {sets.find(link.reader), link.slot, sets.find(link.read)};
}

/// Per site: the number of its loop, which is a strongly connected component by Tarjan's algorithm. A loop reads only
/// earlier ones, and otherwise they are in the order of the recording.
std::vector<int> loops_of(const Sites& sites) {
  const int count = static_cast<int>(sites.signatures.size());
  std::vector<std::vector<int>> reads(count);
  for (const SiteLink& link : sites.links) reads[link.reader].push_back(link.read);

  std::vector<int> loops(count, -1);
  std::vector<int> arrival(count, -1);
  std::vector<int> earliest(count);
  std::vector<int> open;
  std::vector<std::pair<int, std::size_t>> path;  // A site, and how many of its reads have been followed.
  int arrivals = 0;
  int closed = 0;
  const auto enter = [&](int site) {
    arrival[site] = earliest[site] = arrivals++;
    open.push_back(site);
    path.emplace_back(site, 0);
  };
  for (int start = 0; start < count; ++start) {
    if (arrival[start] < 0) enter(start);
    while (!path.empty()) {
      const auto [site, followed] = path.back();
      if (followed < reads[site].size()) {
        const int read = reads[site][followed];
        if (arrival[read] < 0) {
          enter(read);
          continue;
        }
        if (loops[read] < 0) earliest[site] = std::min(earliest[site], earliest[read]);
        ++path.back().second;
        continue;
      }
      path.pop_back();
      if (earliest[site] < arrival[site]) continue;
      for (; loops[site] < 0; open.pop_back()) loops[open.back()] = closed;
      ++closed;
    }
  }
  return loops;
}

/// A stable counting sort, for keys in [0, bound).
std::vector<Id> sorted_by(const std::vector<Id>& nodes, const std::vector<int>& keys, std::size_t bound) {
  std::vector<int> starts(bound + 1);
  for (const Id id : nodes) ++starts[keys[id] + 1];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  std::vector<Id> sorted(nodes.size());
  for (const Id id : nodes) sorted[starts[keys[id]]++] = id;
  return sorted;
}

}  // namespace

Agenda make_agenda(const Survey& survey) {
  Sites sites = SiteFinder(survey).run();
  unify_sites(sites);
  const std::vector<int> loops = loops_of(sites);
  const std::vector<int>& site_of = sites.of_node;
  // A sweep takes the sites by their contexts, so that one for a shape that comes late holds no example back.
  std::vector<int> turns(loops.size());
  std::iota(turns.begin(), turns.end(), 0);
  int turn = 0;
  for (const int site : sorted_by(turns, sites.contexts, turns.size())) turns[site] = turn++;
  std::vector<int> turn_of(site_of.size());

  std::vector<Id> work;
  work.reserve(site_of.size());
  std::vector<int> sweeps(site_of.size());
  std::vector<int> starts(loops.size() + 1);  // First the sweeps that each loop takes.
  Id fixed = no_id;
  for (Id id = 0; id < std::ssize(site_of); ++id) {
    const int site = site_of[id];
    if (site < 0) continue;
    turn_of[id] = turns[site];
    for_each_need(survey, id, fixed, [&](int, Id need) {
      if (loops[site_of[need]] == loops[site])
        sweeps[id] = std::max(sweeps[id], sweeps[need] + (turn_of[need] < turn_of[id] ? 0 : 1));
    });
    starts[loops[site] + 1] = std::max(starts[loops[site] + 1], sweeps[id] + 1);
    if (survey[id].is_fixed) fixed = id;
    work.push_back(id);
  }
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (const Id id : work) sweeps[id] += starts[loops[site_of[id]]];

  Agenda agenda{.batches = {}, .all_members = sorted_by(sorted_by(work, turn_of, loops.size()), sweeps, starts.back())};
  Id previous = no_id;
  for (int i = 0; i < std::ssize(work); ++i) {
    const Id id = agenda.all_members[i];
    if (previous == no_id || site_of[id] != site_of[previous] || sweeps[id] != sweeps[previous])
      agenda.batches.push_back({.site = site_of[id], .first = i, .count = 0});
    ++agenda.batches.back().count;
    previous = id;
  }
  return agenda;
}

}  // namespace warmfuse::passes::batch
