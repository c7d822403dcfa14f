#include <algorithm>
#include <map>
#include <ranges>

#include "ir/queries.h"
#include "ir/rewriter.h"
#include "passes/passes.h"

namespace warmfuse::passes {
namespace {

using namespace ir;

/// A term of a sum that is a product or a column sum, and the casts and views that lead from that to the term.
struct SumTerm {
  Id core = no_id;
  /// For a column sum: what is summed. A single row is its own sum, and then this is the core.
  Id summed = no_id;
  std::vector<Id> wrappers;
};

class SumMerger {
 public:
  explicit SumMerger(Program program)
      : old_(std::move(program)),
        rewriter_(old_),
        uses_(count_uses(old_)),
        inside_(old_.size()),
        factors_(old_.size()) {}

  Program run() {
    find_sums();
    for (const Op op : {Op::Matmul, Op::Sum}) {
      for (auto& [root, sum] : sums_) choose_terms(sum, op);
    }
    std::erase_if(sums_, [](const auto& entry) { return entry.second.merged.empty(); });
    for (const auto& [root, sum] : sums_) {
      for (const Id add : sum.adds) inside_[add] = add != root;
    }

    rewriter_.visit([&](Id id, Node&& node) -> Value {
      if (inside_[id]) return {};
      if (node.op != Op::Add) return builder().append(std::move(node));
      if (const auto sum = sums_.find(id); sum != sums_.end()) return write_sum(sum->second);
      return add(old_[id].inputs[0], old_[id].inputs[1]);
    });
    return rewriter_.finish();
  }

 private:
  struct Sum {
    std::vector<Id> adds;
    std::vector<Id> plain;
    /// Each list becomes one term.
    std::vector<std::vector<SumTerm>> merged;
  };

  Builder& builder() { return rewriter_.builder(); }

  void find_sums() {
    PerNode<bool> seen(old_.size());
    for (Id root = old_.size() - 1; root >= 0; --root) {
      if (old_[root].op != Op::Add || seen[root]) continue;
      Sum& sum = sums_[root];
      for (std::vector<Id> left{root}; !left.empty();) {
        const Id id = left.back();
        left.pop_back();
        if (id != root && (old_[id].op != Op::Add || uses_[id] > 1)) {
          sum.plain.push_back(id);
          continue;
        }
        seen[id] = true;
        sum.adds.push_back(id);
        std::ranges::copy(old_[id].inputs | std::views::reverse, std::back_inserter(left));
      }
    }
  }

  SumTerm unwrap(Id id, Op op) const {
    if (op == Op::Sum && factors_[id] && old_[id].shape[0] == 1) return {.core = id, .summed = id, .wrappers = {}};
    SumTerm term;
    const auto is_wrapper = [&](const Node& node) {
      return has(node.op, Rearranges) || (node.op == Op::Cast && is_floating(old_[node.inputs[0]].dtype));
    };
    for (; uses_[id] == 1 && is_wrapper(old_[id]); id = old_[id].inputs[0]) term.wrappers.push_back(id);
    term.core = id;
    if (op == Op::Sum && old_[id].op == Op::Sum) term.summed = old_[id].inputs[0];
    return term;
  }

  /// The matrix with a row for each step of a product's depth, if its first operand is the transpose of one.
  Id rows_behind(Id operand) const { return old_[operand].op == Op::Permute ? old_[operand].inputs[0] : no_id; }

  bool can_merge(const SumTerm& term, Op op) const {
    if (term.summed == term.core) return !inside_[term.core];
    const Node& node = old_[term.core];
    if (node.op != op || uses_[term.core] > 1 || node.shape.size() != 2) return false;
    // A column sum is merged only where its operand is copied for a product anyway.
    if (op == Op::Sum) return factors_[term.summed] && node.attrs == attr::Axes{0, 1};
    const std::int64_t depth = old_[node.inputs[0]].shape[1];
    return rows_behind(node.inputs[0]) != no_id || depth * (node.shape[0] + node.shape[1]) <= node.shape.numel();
  }

  bool are_alike(const SumTerm& a, const SumTerm& b) const {
    const auto same = [&](Id x, Id y) {
      return old_[x].op == old_[y].op && old_[x].dtype == old_[y].dtype && old_[x].shape == old_[y].shape &&
             old_[x].attrs == old_[y].attrs;
    };
    const auto matrix_of = [&](const SumTerm& term) -> const Node& {
      return old_[term.summed != no_id ? term.summed : old_[term.core].inputs[0]];
    };
    return old_[a.core].shape == old_[b.core].shape && matrix_of(a).dtype == matrix_of(b).dtype &&
           std::ranges::equal(a.wrappers, b.wrappers, same);
  }

  void choose_terms(Sum& sum, Op op) {
    constexpr std::size_t max_lists = 8;  // It keeps the search for a term's list short.
    std::vector<std::vector<SumTerm>> lists;
    std::vector<Id> plain;
    for (const Id id : sum.plain) {
      SumTerm term = unwrap(id, op);
      if (!can_merge(term, op)) {
        plain.push_back(id);
        continue;
      }
      const auto list = std::ranges::find_if(lists, [&](const auto& each) { return are_alike(each[0], term); });
      if (list != lists.end()) {
        list->push_back(std::move(term));
      } else if (lists.size() < max_lists) {
        lists.push_back({std::move(term)});
      } else {
        plain.push_back(id);
      }
    }
    for (std::vector<SumTerm>& list : lists) {
      if (list.size() == 1) {
        plain.push_back(list[0].wrappers.empty() ? list[0].core : list[0].wrappers[0]);
        continue;
      }
      for (const SumTerm& term : list) {
        if (term.summed != term.core) inside_[term.core] = true;
        for (const Id wrapper : term.wrappers) inside_[wrapper] = true;
        if (op != Op::Matmul) continue;
        factors_[old_[term.core].inputs[1]] = true;
        if (const Id rows = rows_behind(old_[term.core].inputs[0]); rows != no_id) factors_[rows] = true;
      }
      sum.merged.push_back(std::move(list));
    }
    sum.plain = std::move(plain);
  }

  Value write_terms(const std::vector<SumTerm>& terms) {
    builder().origin.module = old_[terms[0].core].origin.module;
    std::vector<Value> left;
    std::vector<Value> right;
    for (const SumTerm& term : terms) {
      const IdList& inputs = old_[term.core].inputs;
      right.push_back(rewriter_[term.summed != no_id ? term.summed : inputs[1]]);
      if (term.summed != no_id) continue;
      const Id rows = rows_behind(inputs[0]);
      left.push_back(rows != no_id ? rewriter_[rows] : transpose(rewriter_[inputs[0]]));
    }
    Value value = concat(right, 0);
    value = left.empty() ? reduce(Op::Sum, value, {0}) : wide_matmul(transpose(concat(left, 0)), value);
    for (const Id id : terms[0].wrappers | std::views::reverse) {
      const Node& wrapper = old_[id];
      value = builder().add(wrapper.op, wrapper.dtype, wrapper.shape, {value.id}, wrapper.attrs);
    }
    return value;
  }

  Value write_sum(const Sum& sum) {
    Value total;
    const auto include = [&](Value term) { total = total ? total + term : term; };
    for (const Id id : sum.plain) include(rewriter_[id]);
    for (const std::vector<SumTerm>& terms : sum.merged) include(write_terms(terms));
    return total;
  }

  bool scatters_into_zeros(Id id) const {
    return old_[id].op == Op::ScatterAdd && uses_[id] == 1 && is_constant(old_[old_[id].inputs[0]], 0);
  }

  Value add(Id a, Id b) {
    if (!scatters_into_zeros(b)) std::swap(a, b);
    if (!scatters_into_zeros(b)) return rewriter_[b] + rewriter_[a];
    const Node scatter = rewriter_[b].node();
    return builder().add(Op::ScatterAdd, {rewriter_[a].id, scatter.inputs[1], scatter.inputs[2]}, scatter.attrs);
  }

  Program old_;
  Rewriter rewriter_;
  PerNode<int> uses_;
  /// The nodes that a merged sum replaces.
  PerNode<bool> inside_;
  /// The matrices whose rows a merged product joins.
  PerNode<bool> factors_;
  /// By their last Add.
  std::map<Id, Sum> sums_;
};

}  // namespace

Program merge_sums(Program program) { return SumMerger(std::move(program)).run(); }

}  // namespace warmfuse::passes
