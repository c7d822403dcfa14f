#include <algorithm>
#include <optional>

#include "ir/queries.h"
#include "passes/passes.h"
#include "passes/report.h"
#include "support/arithmetic.h"
#include "support/error.h"
#include "support/log.h"

namespace warmfuse::passes {
namespace {

using namespace ir;
using codegen::Group;

// With fewer rows there is nothing to cut into tiles, and a chain pays only if it saves packing a weight again.
constexpr std::int64_t min_rows = 48;
// Every tile reads all the weights, so they have to stay in the last-level cache.
constexpr std::int64_t max_weight_bytes = 16 << 20;
// A chain packs its weights before it starts, while a matmul by itself fetches its weight as it multiplies. For few
// rows and a large weight, that is worth more than keeping the rows in cache.
constexpr std::int64_t rows_for_large_weights = 768;
constexpr std::int64_t large_weight_elements = 1 << 18;
// A packed weight is at most padded to this many columns.
constexpr std::int64_t widest_panel = 64;
// No memory is reused within a chain, and the groups that it passes wait for its end. So once it has written this
// much, it ends with the block that it is in.
constexpr std::int64_t max_written_bytes = 8 << 20;
// These bound the search: the loops before a chain's first matmul, the groups in a row that do not join, and the
// different weights.
constexpr std::size_t max_leading = 3;
constexpr std::size_t max_skipped = 8;
constexpr std::size_t max_weights = 32;

/// A group's use of a buffer.
struct Use {
  Layout layout;
  Shape shape;
  bool written;
  bool by_row;  ///< Whether a row of the loop could keep to a row of the buffer, if the strides allow.
};

class Chainer {
 public:
  Chainer(const Program& program, codegen::Schedule& schedule, std::span<const Id> shared_inputs)
      : program_(program), schedule_(schedule), groups_(schedule.groups), buffers_(program.size()) {
    for (const Id input : shared_inputs) buffers_[input].is_shared = true;
    const codegen::Placement& placement = schedule.placement;
    for (const Group& group : groups_) {
      for (const Use& use : uses_.emplace_back(uses_of(group))) ++buffers_[use.layout.base].users;
      if (multiplies_rows(group)) buffers_[placement.layout(program[group.anchor].inputs[1]).base].is_weight = true;
    }
    for (const Id result : result_nodes(program)) ++buffers_[placement.layout(result).base].users;
  }

  std::vector<codegen::Chain> run() {
    std::vector<codegen::Chain> chains;
    for (std::size_t first = 0; first < groups_.size(); ++first) {
      const std::int64_t rows = rows_near(first);
      if (rows == 0) continue;
      const Found found = grow(first, rows);
      if (!keeps_weights(found) && (found.matmuls < 2 || (!has_enough_rows(found, rows) && !found.repeats_weights())))
        continue;
      const Indices order = found.order(first);
      rearrange(groups_, first, order);
      rearrange(uses_, first, order);
      first += found.before.size();
      chains.push_back(finish(first, found, rows));
      first += found.members.size() - 1;
    }
    return chains;
  }

 private:
  using Indices = std::vector<std::size_t>;
  struct Found {
    Indices before;  ///< Loops among the members that need none of them, such as the casts of weights.
    Indices members;
    std::vector<Id> weights;  ///< Distinct.
    std::size_t matmuls = 0;

    bool repeats_weights() const { return weights.size() < matmuls; }
    /// `before`, the members, and then the groups from `first` on that those have passed.
    Indices order(std::size_t first) const {
      Indices all = before;
      all.insert(all.end(), members.begin(), members.end());
      for (std::size_t i = first, last = std::ranges::max(all); i < last; ++i) {
        if (!std::ranges::binary_search(before, i) && !std::ranges::binary_search(members, i)) all.push_back(i);
      }
      return all;
    }
  };
  struct Buffer {
    int users = 0;  ///< Its uses, and one for each output or update that it is.
    int users_inside = 0;
    bool is_weight = false;
    bool is_shared = false;  ///< By all turns of a scan.
    // The last search in which a member wrote it row by row, and in which it was left to be finished after the chain.
    int by_rows = 0;
    int unfinished = 0;
  };

  template <class T>
  static void rearrange(std::vector<T>& items, std::size_t first, const Indices& order) {
    std::vector<T> moved;
    moved.reserve(order.size());
    for (const std::size_t i : order) moved.push_back(std::move(items[i]));
    std::ranges::move(moved, &items[first]);
  }

  bool keeps_weights(const Found& found) const {
    const auto is_shared = [&](Id weight) { return buffers_[schedule_.placement.layout(weight).base].is_shared; };
    return !found.weights.empty() && std::ranges::all_of(found.weights, is_shared);
  }

  bool has_enough_rows(const Found& found, std::int64_t rows) const {
    const auto is_large = [&](Id weight) { return program_[weight].shape.numel() >= large_weight_elements; };
    return rows >= (std::ranges::any_of(found.weights, is_large) ? rows_for_large_weights : min_rows);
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
    if (!strides || (rows > 1 && (*strides)[0] != size / rows)) return false;
    const auto [low, high] = std::minmax({use.layout.offset, use.layout.offset + (width - 1) * strides->back()});
    return low >= 0 && high < size / rows;
  }

  bool multiplies_rows(const Group& group) const {
    if (!is_matmul(group)) return false;
    const Node& node = program_[group.anchor];
    return node.shape.size() == 2 && schedule_.placement.results(group.anchor).empty() &&
           schedule_.placement.layout(node.inputs[0]).strides.back() <= 1;
  }

  /// The rows of the matmul that a chain from this group would start with; 0 if there is none.
  std::int64_t rows_near(std::size_t first) const {
    for (std::size_t i = first; i < std::min(groups_.size(), first + max_leading + 1); ++i) {
      if (multiplies_rows(groups_[i])) return program_[groups_[i].anchor].shape[0];
    }
    return 0;
  }

  /// Whether the group can be run on any range of `rows` rows.
  bool runs_by_rows(const Group& group, std::int64_t rows) const {
    if (is_matmul(group)) return multiplies_rows(group) && program_[group.anchor].shape[0] == rows;
    if (group.anchor != no_id || group.numel % rows != 0 || group.numel == rows) return false;
    const std::int64_t width = group.numel / rows;
    return (group.row == 0 || group.row == width) && (group.span == 0 || group.span == group.numel) &&
           (group.cuts.empty() || group.cuts.front() % width == 0) && std::ssize(group.cuts) + 1 < max_rank;
  }

  /// Whether a loop that needs nothing of a chain is still meant by rows, and is not a weight or a bias that happens
  /// to divide by their number.
  bool has_rows(std::size_t index, std::int64_t rows) const {
    const auto writes_weight = [&](const Use& use) { return use.written && buffers_[use.layout.base].is_weight; };
    const auto leads_with_rows = [&](Id id) {
      const Shape& shape = schedule_.placement.domain(id);
      for (int rank = 1; rank < shape.size(); ++rank) {
        if (shape.product(0, rank) == rows) return true;
      }
      return false;
    };
    return runs_by_rows(groups_[index], rows) && std::ranges::none_of(uses_[index], writes_weight) &&
           std::ranges::any_of(groups_[index].nodes, leads_with_rows);
  }

  /// The groups that a chain from `first` would have.
  Found grow(std::size_t first, std::int64_t rows) {
    const int search = ++searches_;
    const auto is_by_rows = [&](const Use& use) { return buffers_[use.layout.base].by_rows == search; };
    const auto is_unfinished = [&](const Use& use) { return buffers_[use.layout.base].unfinished == search; };
    const Origin origin = program_[groups_[first].nodes.back()].origin;
    Found found;
    std::int64_t weight_bytes = 0;
    std::int64_t written_bytes = 0;
    bool in_block = false;  // Whether the last matmul widened the rows.
    bool differentiates = false;
    for (std::size_t i = first, skipped = 0; i < groups_.size() && skipped <= max_skipped; ++i) {
      const Group& group = groups_[i];
      // An exchange that waited for the end of a long chain would have nothing left to overlap.
      if (found.matmuls >= 2 && !in_block && group.anchor != no_id && is_exchange(program_[group.anchor].op)) break;
      const Origin own = program_[group.nodes.back()].origin;
      const bool same_job = own.role == origin.role && own.chunk == origin.chunk;
      const auto touches = [&](const Use& use) { return is_by_rows(use) || is_unfinished(use); };
      if (same_job && group.anchor == no_id && std::ranges::none_of(uses_[i], touches) && !has_rows(i, rows)) {
        if (i == first) break;
        found.before.push_back(i);
        ++skipped;
        continue;
      }
      const auto lines_up = [&](const Use& use) {
        return (use.written || !is_unfinished(use)) && (!is_by_rows(use) || keeps_to_rows(use, rows));
      };
      bool joins = same_job && runs_by_rows(group, rows) && std::ranges::all_of(uses_[i], lines_up);
      if (joins && is_matmul(group)) {
        // A checkpointed block is computed again so that one block's values exist at a time.
        const bool again = own.role == Role::Backward && program_[group.anchor].origin.saving == Saving::Recompute;
        if (again && differentiates) break;
        differentiates = !again;
        const Id weight = program_[group.anchor].inputs[1];
        const Shape& shape = program_[weight].shape;
        const bool ends_block = in_block && shape[1] < shape[0];
        if (found.matmuls >= 2 && !ends_block && written_bytes > max_written_bytes) break;
        const bool is_new = std::ranges::find(found.weights, weight) == found.weights.end();
        if (is_new && found.weights.size() == max_weights) break;
        if (is_new) weight_bytes += shape[0] * round_up(shape[1], widest_panel) * size_of(program_[group.anchor].dtype);
        if (weight_bytes > max_weight_bytes) {
          report_refused("chain_rows", program_, group.anchor, "the weights would not stay in cache");
          break;
        }
        if (is_new) found.weights.push_back(weight);
        ++found.matmuls;
        in_block = shape[1] > shape[0];
      }
      if (!joins && found.members.empty()) break;
      for (const Use& use : uses_[i]) {
        if (!use.written) continue;
        Buffer& buffer = buffers_[use.layout.base];
        (joins && keeps_to_rows(use, rows) ? buffer.by_rows : buffer.unfinished) = search;
        if (joins) written_bytes += use.shape.numel() * size_of(program_[use.layout.base].dtype);
      }
      if (joins) found.members.push_back(i);
      skipped = joins ? 0 : skipped + 1;
    }
    return found;
  }

  codegen::Chain finish(std::size_t first, const Found& found, std::int64_t rows) {
    const std::size_t count = found.members.size();
    codegen::Chain chain{.first = static_cast<int>(first),
                         .count = static_cast<int>(count),
                         .rows = rows,
                         .passing = {},
                         .repeats_weights = found.repeats_weights(),
                         .keeps_weights = keeps_weights(found)};
    std::vector<Id> inside;
    for (std::size_t i = first; i < first + count; ++i) {
      Group& group = groups_[i];
      const std::int64_t width = group.numel / rows;
      if (!is_matmul(group) && rows > 1 && (group.cuts.empty() || group.cuts.front() != width))
        group.cuts.insert(group.cuts.begin(), width);
      for (const Use& use : uses_[i]) {
        if (keeps_to_rows(use, rows)) inside.push_back(use.layout.base);
      }
    }
    for (const Id id : inside) {
      Buffer& buffer = buffers_[id];
      if (++buffer.users_inside == buffer.users && buffer.by_rows == searches_) chain.passing.push_back(id);
    }
    for (const Id id : inside) buffers_[id].users_inside = 0;
    std::ranges::sort(chain.passing);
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
  PerNode<Buffer> buffers_;
  int searches_ = 0;
};

}  // namespace

void chain_rows(Work& work) {
  const Program& program = *work.program;
  if (std::ranges::count(program.nodes, Op::Matmul, &Node::op) >= (work.shared_inputs.empty() ? 2 : 1))
    work.chains = Chainer(program, work.schedule, work.shared_inputs).run();
}

}  // namespace warmfuse::passes
