#include <algorithm>
#include <optional>

#include "passes/passes.h"
#include "passes/report.h"
#include "support/error.h"
#include "support/log.h"

namespace warmfuse::passes {
namespace {

using namespace ir;
using codegen::Group;

// With fewer rows there is nothing to cut into tiles.
constexpr std::int64_t min_rows = 48;
// Every tile reads all the weights, so they have to stay in the last-level cache.
constexpr std::int64_t max_weight_bytes = 16 << 20;
// These bound the search, and how far a group that does not join can fall behind.
constexpr std::size_t max_groups = 12;
constexpr std::size_t max_skipped = 3;

bool has(const std::vector<Id>& ids, Id id) { return std::ranges::find(ids, id) != ids.end(); }

/// A group's use of a buffer.
struct Use {
  Layout layout;
  Shape shape;
  bool written;
  bool by_row;  ///< Whether a row of the loop could keep to a row of the buffer, if the strides allow.
};

class Chainer {
 public:
  Chainer(const Program& program, codegen::Schedule& schedule)
      : program_(program), schedule_(schedule), groups_(schedule.groups), users_(program.size()) {
    const codegen::Placement& placement = schedule.placement;
    for (const Group& group : groups_) {
      for (const Use& use : uses_.emplace_back(uses_of(group))) ++users_[use.layout.base];
    }
    for (const Id output : program.outputs) ++users_[placement.layout(output).base];
    for (const Update& update : program.updates) ++users_[placement.layout(update.value).base];
  }

  std::vector<codegen::Chain> run() {
    std::vector<codegen::Chain> chains;
    for (std::size_t first = 0; first < groups_.size(); ++first) {
      const std::int64_t rows = rows_near(first);
      const auto [before, members] = rows < min_rows ? Found() : grow(first, rows);
      if (members.empty()) continue;
      move_to_front(groups_, first, before, members);
      move_to_front(uses_, first, before, members);
      first += before.size();
      chains.push_back(finish(first, members.size(), rows));
      first += members.size() - 1;
    }
    return chains;
  }

 private:
  using Indices = std::vector<std::size_t>;
  struct Found {
    Indices before;  ///< Loops among the members that need none of them, such as the casts of weights.
    Indices members;
  };

  /// Puts `before` and then `members` at `first`. The items that they pass keep their order.
  template <class T>
  static void move_to_front(std::vector<T>& items, std::size_t first, const Indices& before, const Indices& members) {
    Indices order = before;
    order.insert(order.end(), members.begin(), members.end());
    const std::size_t last = std::ranges::max(order);
    for (std::size_t i = first; i < last; ++i) {
      if (std::ranges::find(order, i) == order.end()) order.push_back(i);
    }
    std::vector<T> moved;
    moved.reserve(order.size());
    for (const std::size_t i : order) moved.push_back(std::move(items[i]));
    std::ranges::move(moved, &items[first]);
  }

  bool is_matmul(const Group& group) const { return group.anchor != no_id && program_[group.anchor].op == Op::Matmul; }

  std::vector<Use> uses_of(const Group& group) const {
    const codegen::Placement& placement = schedule_.placement;
    std::vector<Use> uses;
    for (const Id id : group.nodes) {
      const Node& node = program_[id];
      for (std::size_t i = 0; i < placement.operands(id).size(); ++i) {
        const Id operand = placement.operands(id)[i];
        const Layout& layout = placement.layout(operand);
        if (kind(program_[layout.base].op) == OpKind::Source || std::ranges::binary_search(group.nodes, layout.base))
          continue;
        const bool whole = (node.op == Op::Matmul && i == 1) || (node.op == Op::Gather && i == 0);
        uses.push_back({.layout = layout, .shape = program_[operand].shape, .written = false, .by_row = !whole});
      }
      const bool reduces = kind(node.op) == OpKind::Reduction;
      if (schedule_.stored[id] || (id == group.anchor && node.op != Op::Matmul)) {
        uses.push_back({.layout = placement.write_layout(id),
                        .shape = reduces ? node.shape : placement.domain(id),
                        .written = true,
                        .by_row = !reduces || schedule_.per_row[id]});
      }
      for (const Id result : placement.results(id))
        uses.push_back({.layout = placement.layout(result), .shape = {}, .written = true, .by_row = false});
    }
    return uses;
  }

  /// Whether row `i` of `rows` touches only row `i` of the buffer.
  bool keeps_to_rows(const Use& use, std::int64_t rows) const {
    const std::int64_t size = program_[use.layout.base].shape.numel();
    if (!use.by_row || size % rows != 0 || use.shape.numel() % rows != 0) return false;
    const std::int64_t width = use.shape.numel() / rows;
    const std::optional<Shape> strides = restride(use.shape, use.layout.strides, {rows, width});
    if (!strides || (*strides)[0] != size / rows) return false;
    const auto [low, high] = std::minmax({use.layout.offset, use.layout.offset + (width - 1) * strides->back()});
    return low >= 0 && high < size / rows;
  }

  /// The rows of the matmul that a chain from this group would start with; 0 if there is none.
  std::int64_t rows_near(std::size_t first) const {
    for (std::size_t i = first; i < std::min(groups_.size(), first + max_skipped + 1); ++i) {
      if (is_matmul(groups_[i]) && runs_by_rows(groups_[i], program_[groups_[i].anchor].shape[0]))
        return program_[groups_[i].anchor].shape[0];
    }
    return 0;
  }

  /// Whether the group can be run on any range of `rows` rows.
  bool runs_by_rows(const Group& group, std::int64_t rows) const {
    if (is_matmul(group)) {
      const Node& node = program_[group.anchor];
      return node.shape.size() == 2 && node.shape[0] == rows && schedule_.placement.results(group.anchor).empty() &&
             schedule_.placement.layout(node.inputs[0]).strides.back() <= 1;
    }
    if (group.anchor != no_id || group.numel % rows != 0 || group.numel == rows) return false;
    const std::int64_t width = group.numel / rows;
    return (group.row == 0 || group.row == width) && (group.span == 0 || group.span == group.numel) &&
           (group.cuts.empty() || group.cuts.front() % width == 0) && std::ssize(group.cuts) + 1 < max_rank;
  }

  /// The groups of the chain that starts at `first`. None unless it has a whole block: a matmul whose result
  /// another one narrows. It ends before the next block, whose saved values and gradients would only wait longer.
  Found grow(std::size_t first, std::int64_t rows) const {
    const Origin origin = program_[groups_[first].nodes.back()].origin;
    Indices before;
    Indices members;
    std::vector<Id> by_rows;     // What the members write row by row.
    std::vector<Id> projected;   // Those of them that come from a matmul.
    std::vector<Id> unfinished;  // What is complete only after the chain.
    std::int64_t weight_bytes = 0;
    bool has_block = false;
    for (std::size_t i = first, skipped = 0;
         i < groups_.size() && members.size() < max_groups && skipped <= max_skipped; ++i) {
      const Group& group = groups_[i];
      const Origin own = program_[group.nodes.back()].origin;
      const bool same_job = own.role == origin.role && own.chunk == origin.chunk;
      const auto reads = [&](const std::vector<Id>& ids) {
        return std::ranges::any_of(uses_[i], [&](const Use& use) { return !use.written && has(ids, use.layout.base); });
      };
      const auto touches = [&](const Use& use) {
        return has(by_rows, use.layout.base) || has(unfinished, use.layout.base);
      };
      if (i != first && same_job && group.anchor == no_id && std::ranges::none_of(uses_[i], touches)) {
        before.push_back(i);
        ++skipped;
        continue;
      }
      const auto lines_up = [&](const Use& use) { return !has(by_rows, use.layout.base) || keeps_to_rows(use, rows); };
      bool joins =
          same_job && runs_by_rows(group, rows) && !reads(unfinished) && std::ranges::all_of(uses_[i], lines_up);
      bool narrows = false;
      if (joins && is_matmul(group)) {
        const Node& weight = program_[program_[group.anchor].inputs[1]];
        narrows = weight.shape[0] > weight.shape[1];
        if (has_block && !narrows) break;
        weight_bytes += weight.shape.numel() * size_of(program_[group.anchor].dtype);
        joins = weight_bytes <= max_weight_bytes;
        if (!joins && reads(projected))
          report_refused("chain_rows", program_, group.anchor, "the weights would not stay in cache");
      }
      if (!joins && members.empty()) break;
      const bool follows = joins && reads(projected);
      has_block = has_block || (follows && narrows);
      for (const Use& use : uses_[i]) {
        if (!use.written) continue;
        (joins && keeps_to_rows(use, rows) ? by_rows : unfinished).push_back(use.layout.base);
        if (follows || (joins && is_matmul(group))) projected.push_back(use.layout.base);
      }
      if (joins) members.push_back(i);
      skipped = joins ? 0 : skipped + 1;
    }
    return has_block ? Found{before, members} : Found();
  }

  codegen::Chain finish(std::size_t first, std::size_t count, std::int64_t rows) {
    codegen::Chain chain{
        .first = static_cast<int>(first), .count = static_cast<int>(count), .rows = rows, .passing = {}};
    std::vector<Id> inside;
    for (std::size_t i = first; i < first + count; ++i) {
      Group& group = groups_[i];
      const std::int64_t width = group.numel / rows;
      if (!is_matmul(group) && (group.cuts.empty() || group.cuts.front() != width))
        group.cuts.insert(group.cuts.begin(), width);
      for (const Use& use : uses_[i]) {
        if (keeps_to_rows(use, rows)) inside.push_back(use.layout.base);
      }
    }
    for (const Id buffer : inside) {
      if (std::ranges::count(inside, buffer) == users_[buffer] && !has(chain.passing, buffer))
        chain.passing.push_back(buffer);
    }
    if (log_enabled(Topic::Passes)) {
      report_fused("chain_rows", program_, groups_[first].nodes.back(),
                   fmt::format("instructions {} to {} over {} rows", first, first + count - 1, rows));
    }
    return chain;
  }

  const Program& program_;
  const codegen::Schedule& schedule_;
  std::vector<Group>& groups_;
  std::vector<std::vector<Use>> uses_;  ///< Per group.
  PerNode<int> users_;                  ///< Per buffer: its uses, and one for each output or update that it is.
};

}  // namespace

std::vector<codegen::Chain> chain_rows(const Program& program, codegen::Schedule& schedule) {
  const auto is_tall = [](const Node& node) { return node.op == Op::Matmul && node.shape[0] >= min_rows; };
  if (std::ranges::count_if(program.nodes, is_tall) < 2) return {};
  return Chainer(program, schedule).run();
}

}  // namespace warmfuse::passes
