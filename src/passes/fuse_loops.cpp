#include <algorithm>
#include <optional>
#include <queue>
#include <unordered_map>
#include <utility>

#include "ir/queries.h"
#include "passes/edges.h"
#include "passes/passes.h"
#include "support/disjoint_sets.h"

namespace warmfuse::passes {
namespace {

using namespace ir;
using codegen::Group;
using codegen::ReductionForm;

// Beyond these a kernel spills registers, and takes longer to compile than its fusion saves.
constexpr std::size_t max_nodes = 96;
constexpr int max_streams = 32;

/// A group that may still grow. It is closed once a node outside it reads one of its values, and it reads only
/// closed groups, so merging open ones never makes a cycle.
struct Candidate {
  Group group;
  bool open = true;
  bool epilogue = true;  ///< Whether all its nodes may follow a matmul.
  bool plain = false;    ///< Whether it has only elementwise nodes, and so could run once per row of another.
  int streams = 0;       ///< An upper bound on the operands that it reads from memory.
};

void add_cut(Group& group, std::int64_t cut) {
  const auto place = std::ranges::lower_bound(group.cuts, cut);
  if (cut > 1 && cut < group.numel && (place == group.cuts.end() || *place != cut)) group.cuts.insert(place, cut);
}

void add_cuts(Group& group, const Shape& shape, const Shape& strides) {
  const Shape sizes = collapse(shape, strides).sizes;
  for (int i = 1; i < sizes.size(); ++i) add_cut(group, sizes.product(i, sizes.size()));
}

/// The same loop, run once per row of a larger one.
Candidate once_per_row(Candidate candidate, std::int64_t row) {
  Group& group = candidate.group;
  candidate.plain = false;
  group.numel *= row;
  group.row = row;
  for (std::int64_t& cut : group.cuts) cut *= row;
  add_cut(group, row);
  return candidate;
}

/// A matmul's loops are its own dimensions, which an epilogue cannot split.
bool follows_matmul(const Group& group, const Shape& shape) {
  const auto on_dimension = [&](std::int64_t cut) {
    for (int i = 0; i < shape.size(); ++i) {
      if (shape.product(i, shape.size()) == cut) return true;
    }
    return false;
  };
  const bool one_matrix = shape.product(0, shape.size() - 2) == 1;
  return std::ranges::all_of(group.cuts, on_dimension) &&
         (group.span == 0 || (one_matrix && group.span == group.numel));
}

class Fuser {
 public:
  Fuser(const Program& program, bool fuse)
      : program_(program),
        fuse_(fuse),
        placement_(program),
        sets_(program.size()),
        candidates_(program.size()),
        per_row_(program.size()),
        stored_(program.size()) {}

  codegen::Schedule run() {
    for (Id id = 0; id < program_.size(); ++id) {
      if (computes(id)) place(id);
    }
    std::vector<Group> groups = ordered_groups();
    return {.placement = std::move(placement_),
            .groups = std::move(groups),
            .per_row = std::move(per_row_),
            .stored = std::move(stored_)};
  }

 private:
  bool computes(Id id) const {
    return kind(program_[id].op) != OpKind::Source && kind(program_[id].op) != OpKind::View;
  }
  bool is_operand_sum(Id id) const {
    return program_[id].op == Op::Result && program_[program_[id].inputs[0]].op == Op::Matmul;
  }
  Candidate& candidate_of(Id id) { return candidates_[sets_.find(id)]; }

  /// The computed nodes whose results `id` needs.
  std::vector<Id> producers(Id id) const {
    std::vector<Id> found;
    const std::span<const Id> operands = program_[id].op == Op::Copy ? placement_.operands(id) : program_[id].inputs;
    for (const Id operand : operands) {
      if (const Id base = placement_.layout(operand).base; computes(base)) found.push_back(base);
    }
    return found;
  }

  Candidate alone(Id id) const {
    const Node& node = program_[id];
    const Shape& domain = placement_.domain(id);
    Candidate result{.group = {.nodes = {id}, .numel = domain.numel(), .cuts = {}}, .epilogue = node.epilogue};
    Group& group = result.group;
    if (!is_loop_node(node)) {
      group.anchor = id;
      result.open = result.epilogue = has(node.op, AnchorsEpilogue);
      if (result.epilogue) group.row = domain.back();
      if (node.op != Op::ScatterAdd) return result;
    }
    for (std::size_t i = 0; i < placement_.operands(id).size(); ++i) {
      const Layout layout = placement_.read_layout(id, i);
      add_cuts(group, domain, layout.strides);
      if (program_[layout.base].op != Op::Constant) ++result.streams;
    }
    if (kind(node.op) == OpKind::Reduction) {
      const ReductionForm form = codegen::reduction_form(node, domain);
      group.row = form.row;
      group.span = form.span;
      add_cut(group, form.row);
      add_cut(group, form.span);
    } else {
      add_cuts(group, domain, placement_.write_layout(id).strides);
      result.plain = group.anchor == no_id;
    }
    return result;
  }

  std::optional<Candidate> merged(const Candidate& a, const Candidate& b) const {
    const auto agree = [](std::int64_t x, std::int64_t y) { return x == 0 || y == 0 || x == y; };
    if (a.group.numel != b.group.numel || !agree(a.group.row, b.group.row) || !agree(a.group.span, b.group.span) ||
        (a.group.anchor != no_id && b.group.anchor != no_id) ||
        a.group.nodes.size() + b.group.nodes.size() > max_nodes || a.streams + b.streams > max_streams) {
      return std::nullopt;
    }
    Candidate both = a;
    Group& group = both.group;
    both.epilogue = a.epilogue && b.epilogue;
    both.plain = a.plain && b.plain;
    both.streams += b.streams;
    group.anchor = std::max(group.anchor, b.group.anchor);
    group.row = std::max(group.row, b.group.row);
    group.span = std::max(group.span, b.group.span);
    for (const std::int64_t cut : b.group.cuts) add_cut(group, cut);

    const auto misaligned = [](std::int64_t inner, std::int64_t outer) { return outer % inner != 0; };
    if (std::ssize(group.cuts) >= max_rank || std::ranges::adjacent_find(group.cuts, misaligned) != group.cuts.end() ||
        (!group.cuts.empty() && group.cuts.front() < group.row)) {
      return std::nullopt;
    }
    if (group.anchor != no_id && (!both.epilogue || !follows_matmul(group, program_[group.anchor].shape))) {
      return std::nullopt;
    }
    group.nodes.insert(group.nodes.end(), b.group.nodes.begin(), b.group.nodes.end());
    return both;
  }

  /// An open group that a node could join, and whether it would run there once per row.
  struct Offer {
    Id producer;
    bool per_row;
  };

  /// Closes the groups that `id` must read through memory, and offers all: those per row first, then the latest.
  std::vector<Offer> offers(Id id) {
    std::vector<Offer> found;
    for (std::size_t i = 0; i < placement_.operands(id).size(); ++i) {
      const Edge edge = edge_of(program_, placement_, id, i);
      if (!computes(edge.producer)) continue;
      if (is_operand_sum(edge.producer)) candidate_of(program_[edge.producer].inputs[0]).open = false;
      Candidate& candidate = candidate_of(edge.producer);
      const bool from_row = per_row_[edge.producer];
      const Offer offer{.producer = edge.producer, .per_row = from_row && edge.kind == Edge::Kind::Same};
      const bool lines_up =
          edge.kind == Edge::Kind::PerRow ? from_row && edge.row == candidate.group.row : edge.kind == Edge::Kind::Same;
      if (!fuse_ || !lines_up || (offer.per_row && kind(program_[id].op) == OpKind::Reduction)) candidate.open = false;
      found.push_back(offer);
    }
    std::ranges::sort(found, std::greater(),
                      [](const Offer& offer) { return std::pair(offer.per_row, offer.producer); });
    return found;
  }

  /// A ScatterAdd onto another's result can work in place only if what has gathered from that runs first.
  void order_around_scatters(Id id) {
    const Node& node = program_[id];
    if ((node.op != Op::Gather && node.op != Op::Copy) || program_[node.inputs[0]].op != Op::ScatterAdd) return;
    std::vector<Id>& gathers = gathers_of_[node.inputs[0]];
    if (node.op == Op::Gather) return gathers.push_back(id);
    for (const Id gather : std::exchange(gathers, {})) candidate_of(gather).open = false;
  }

  void place(Id id) {
    candidates_[id] = alone(id);
    if (is_operand_sum(id)) return;  // It does not read the product.
    order_around_scatters(id);
    if (program_[id].op == Op::ScatterAdd) candidate_of(placement_.layout(program_[id].inputs[0]).base).open = false;
    std::optional<bool> per_row;  // Settled by the first group that it joins.
    for (const Offer& offer : offers(id)) {
      Candidate& other = candidate_of(offer.producer);
      Candidate& own = candidates_[id];
      if (&other == &own) {
        --own.streams;
        continue;
      }
      std::optional<Candidate> both;
      const bool other_per_row = other.open && other.plain && per_row.value_or(false);
      if (other_per_row) {
        both = merged(once_per_row(other, own.group.row), own);
      } else if (other.open && per_row.value_or(offer.per_row) == offer.per_row) {
        both = merged(other, offer.per_row && !per_row ? once_per_row(own, other.group.row) : own);
      }
      if (!both) {
        other.open = false;
        continue;
      }
      if (other_per_row) {
        for (const Id member : other.group.nodes) per_row_[member] = true;
      }
      own = std::move(*both);
      --own.streams;
      other = {};
      sets_.merge(id, offer.producer);
      per_row = offer.per_row || other_per_row;
    }
    const Node& node = program_[id];
    per_row_[id] = per_row.value_or(false) ||
                   (kind(node.op) == OpKind::Reduction &&
                    codegen::reduction_form(node, placement_.domain(id)).kind == ReductionForm::Kind::Row);
  }

  /// Orders groups by their last node as far as dependencies allow, and notes which values cross between them.
  std::vector<Group> ordered_groups() {
    PerNode<std::vector<Id>> readers(program_.size());
    PerNode<int> waiting(program_.size());
    for (Id id = 0; id < program_.size(); ++id) {
      if (!computes(id)) continue;
      for (const Id producer : producers(id)) {
        if (sets_.find(producer) == sets_.find(id)) continue;
        if (!is_operand_sum(id)) stored_[producer] = true;
        readers[sets_.find(producer)].push_back(sets_.find(id));
        ++waiting[sets_.find(id)];
      }
    }
    for (const Id result : result_nodes(program_)) stored_[placement_.layout(result).base] = true;

    std::priority_queue<Id, std::vector<Id>, std::greater<>> ready;
    for (Id id = 0; id < program_.size(); ++id) {
      if (computes(id) && sets_.find(id) == id && waiting[id] == 0) ready.push(id);
    }
    std::vector<Group> groups;
    while (!ready.empty()) {
      const Id id = ready.top();
      ready.pop();
      for (const Id reader : readers[id]) {
        if (--waiting[reader] == 0) ready.push(reader);
      }
      const bool written_by_others = program_[id].op == Op::Concat || has(program_[id].op, FurtherResult);
      if (written_by_others || candidates_[id].group.numel == 0) continue;
      groups.push_back(std::move(candidates_[id].group));
      std::ranges::sort(groups.back().nodes);
    }
    return groups;
  }

  const Program& program_;
  bool fuse_;
  codegen::Placement placement_;
  DisjointSets sets_;  ///< A group is represented by its last node.
  PerNode<Candidate> candidates_;
  PerNode<bool> per_row_;
  PerNode<bool> stored_;
  std::unordered_map<Id, std::vector<Id>> gathers_of_;
};

}  // namespace

codegen::Schedule fuse_loops(const Program& program, bool fuse) { return Fuser(program, fuse).run(); }

}  // namespace warmfuse::passes
