#include <algorithm>
#include <limits>
#include <optional>
#include <unordered_map>
#include <utility>

#include "ir/attention.h"
#include "ir/queries.h"
#include "ir/rewriter.h"
#include "passes/passes.h"
#include "passes/report.h"

namespace warmfuse::passes {
namespace {

using namespace ir;
constexpr double infinity = std::numeric_limits<double>::infinity();

/// A value that is `source` with each head repeated.
struct Repeat {
  Id source = no_id;
  std::int64_t times = 1;
};

struct Match {
  AttentionForm form;
  Id product = no_id;
  std::vector<Id> sides;
  /// Why a softmax between two matmuls cannot be fused; empty if it can.
  std::string_view refusal;
  /// They count only if both are repeated alike.
  Repeat key = {};
  Repeat value = {};
};

/// Reads a program backwards from the matmul with the values.
class Matcher {
 public:
  explicit Matcher(const Program& program) : program_(program), users_(program.size()) {
    // Dead users do not count, unless a marker reads them: that is still expanded.
    std::vector<Id> markers;
    for (Id id = 0; id < program.size(); ++id) {
      if (program[id].op == Op::Backward) markers.push_back(id);
    }
    const PerNode<bool> live = live_nodes(program);
    const PerNode<bool> marked = ancestors(program, markers);
    for (Id id = 0; id < program.size(); ++id) {
      if (!live[id] && !marked[id]) continue;
      for (const Id input : program[id].inputs) ++users_[input];
    }
    for (const Id result : result_nodes(program)) ++users_[result];
  }

  std::optional<Match> match(Id result) const {
    const auto after = steps_back_to(in(result, 0), false);
    if (!after) return std::nullopt;
    const Softmax softmax = softmax_at(after->start).value();
    const auto before = steps_back_to(softmax.scores, true);
    if (!before) return std::nullopt;

    Match found{.form = {.before = before->steps, .after = after->steps, .zero_empty_rows = softmax.zero_empty_rows},
                .product = before->start,
                .sides = before->sides,
                .refusal = {}};
    found.sides.insert(found.sides.end(), after->sides.begin(), after->sides.end());
    std::vector<Id> inner = before->values;
    inner.insert(inner.end(), after->values.begin(), after->values.end());
    inner.push_back(softmax.powers);
    found.refusal = refusal(found, result, inner, softmax);
    if (const Id keys = in(found.product, 1); is_transpose(keys) && passes_only_to(keys, found.product)) {
      found.key = repeat_at(in(keys, 0), keys);
      found.value = repeat_at(in(result, 1), result);
    }
    return found;
  }

 private:
  struct Softmax {
    Id scores;
    Id powers;
    bool zero_empty_rows;
  };
  /// The steps that lead from `start` to a value, with every value on the way.
  struct Chain {
    Id start;
    std::vector<AttentionStep> steps;
    std::vector<Id> sides;
    std::vector<Id> values;
  };

  Id in(Id id, std::size_t operand) const { return program_[id].inputs[operand]; }
  bool is(Id id, Op op) const { return program_[id].op == op; }
  Id behind(Id id, Op op) const { return is(id, op) ? in(id, 0) : id; }
  bool is_constant(Id id, double value) const { return ir::is_constant(program_[id], value); }
  bool is_row_reduction(Id id, Op op) const {
    const int rank = program_[id].shape.size();
    return is(id, op) && program_[id].attrs == attr::Axes{rank - 1, rank};
  }
  bool is_position(Id id, int from_end) const {
    const Shape& shape = program_[id].shape;
    const int axis = shape.size() - from_end;
    const Node& iota = program_[behind(id, Op::Broadcast)];
    return iota.op == Op::Iota && iota.shape == Shape::filled(shape.size(), 1).with(axis, shape[axis]);
  }
  bool is_transpose(Id id) const {
    if (!is(id, Op::Permute)) return false;
    const Shape& order = program_[id].attrs.as<attr::Order>().values;
    return order[-1] == order.size() - 2 && order[-2] == order.size() - 1 &&
           std::is_sorted(order.begin(), order.end() - 2);
  }
  /// Whether `user` alone reads `id`, and gradients pass straight through it.
  bool passes_only_to(Id id, Id user) const {
    return users_[id] == 1 && program_[id].tracked == program_[in(id, 0)].tracked &&
           program_[id].origin.chunk == program_[user].origin.chunk;
  }
  /// Finds reshapes around a broadcast along the axis before the matrices.
  Repeat repeat_at(Id id, Id user) const {
    const Shape& shape = program_[id].shape;
    const auto behind_reshapes = [&](Id at) {
      while (is(at, Op::Reshape) && passes_only_to(at, user)) at = in(at, 0);
      return at;
    };
    const Id stretched = behind_reshapes(id);
    if (shape.size() < 3 || shape.size() == max_rank || !is(stretched, Op::Broadcast) ||
        !passes_only_to(stretched, user)) {
      return {};
    }
    const Shape& grouped = program_[stretched].shape;
    if (grouped.size() < 3 || grouped.numel() == 0 || grouped.with(-3, 1) != program_[in(stretched, 0)].shape ||
        grouped[-2] != shape[-2] || grouped[-1] != shape[-1] || shape[-3] % grouped[-3] != 0) {
      return {};
    }
    return {.source = behind_reshapes(in(stretched, 0)), .times = grouped[-3]};
  }
  /// Looks through `x == from ? to : x`.
  Id behind_replacement(Id id, double from, double to) const {
    const bool replaces = is(id, Op::Select) && is(in(id, 0), Op::Equal) && in(in(id, 0), 0) == in(id, 2) &&
                          is_constant(in(in(id, 0), 1), from) && is_constant(in(id, 1), to);
    return replaces ? in(id, 2) : id;
  }

  /// The softmax over the last axis, as the op of that name records it.
  std::optional<Softmax> softmax_at(Id id) const {
    if (!is(id, Op::Mul) || !is(in(id, 0), Op::Exp) || !is(in(in(id, 0), 0), Op::Sub)) return std::nullopt;
    const Id powers = in(id, 0);
    const Id scores = in(in(powers, 0), 0);
    const Id scale = behind(in(id, 1), Op::Broadcast);
    if (!is(scale, Op::Div) || !is_constant(in(scale, 0), 1)) return std::nullopt;
    const Id total = behind_replacement(in(scale, 1), 0, 1);
    const Id shift = behind(in(in(powers, 0), 1), Op::Broadcast);
    const Id maximum = behind_replacement(shift, -infinity, 0);
    const bool guarded = total != in(scale, 1);
    if (!is_row_reduction(total, Op::Sum) || in(total, 0) != powers || guarded != (maximum != shift) ||
        !is_row_reduction(maximum, Op::Max) ||
        (in(maximum, 0) != scores && behind(in(maximum, 0), Op::Alias) != scores)) {
      return std::nullopt;
    }
    return Softmax{.scores = scores, .powers = powers, .zero_empty_rows = guarded};
  }

  /// The step that node `id` is, with its sides, if the chain runs through its operand number `through`.
  std::optional<std::pair<AttentionStep, std::vector<Id>>> step_at(Id id, std::size_t through, bool before) const {
    using enum AttentionStep;
    const auto step = [](AttentionStep which, std::vector<Id> sides) { return std::pair(which, std::move(sides)); };
    if (is(id, Op::Mul)) {
      const Id factor = in(id, 1 - through);
      if (is(factor, Op::Select) && is(in(factor, 0), Op::LessEqual) && is(in(in(factor, 0), 1), Op::Random) &&
          is_constant(in(factor, 2), 0)) {
        return step(Dropout, {in(in(factor, 0), 0), in(in(factor, 0), 1), in(factor, 1)});
      }
      return step(Multiply, {factor});
    }
    if (is(id, Op::Div) && through == 0) return step(Divide, {in(id, 1)});
    if (!before) return std::nullopt;  // The weights are normalised last, so what follows the softmax must be linear.
    if (is(id, Op::Add)) {
      const Id term = in(id, 1 - through);
      const bool masks = is(term, Op::Select) && is_constant(in(term, 1), 0) && is_constant(in(term, 2), -infinity);
      return masks ? step(Mask, {in(term, 0)}) : step(Add, {term});
    }
    if (is(id, Op::Select) && through > 0) return step(through == 1 ? Keep : Fill, {in(id, 0), in(id, 3 - through)});
    return std::nullopt;
  }

  bool is_causal_mask(Id id) const {
    return is(id, Op::Select) && is(in(id, 0), Op::LessEqual) && is_position(in(in(id, 0), 0), 1) &&
           is_position(in(in(id, 0), 1), 2) && is_constant(in(id, 2), -infinity);
  }

  /// Follows steps back to the first matmul if `before` the softmax, else to the softmax. Between two steps, it looks
  /// through the rounding that ends one op on 16-bit values and the widening that starts the next.
  std::optional<Chain> steps_back_to(Id id, bool before, std::size_t depth = 0, int casts = 0) const {
    if (is(id, Op::Cast) && casts < 2 && widened(program_[id].dtype) == widened(program_[in(id, 0)].dtype)) {
      std::optional<Chain> chain = steps_back_to(in(id, 0), before, depth, casts + 1);
      if (chain) chain->values.push_back(id);
      return chain;
    }
    if (before ? is(id, Op::Matmul) : softmax_at(id).has_value())
      return Chain{.start = id, .steps = {}, .sides = {}, .values = {id}};
    if (depth == AttentionForm::max_steps) return std::nullopt;
    for (std::size_t through = 0; through < program_[id].inputs.size(); ++through) {
      auto step = step_at(id, through, before);
      std::optional<Chain> chain = step ? steps_back_to(in(id, through), before, depth + 1) : std::nullopt;
      if (!step || !chain) continue;
      if (depth == 0 && is_causal_mask(id)) step = {AttentionStep::Causal, {}};
      chain->steps.push_back(step->first);
      chain->sides.insert(chain->sides.end(), step->second.begin(), step->second.end());
      chain->values.push_back(id);
      return chain;
    }
    return std::nullopt;
  }

  std::string_view refusal(const Match& found, Id result, const std::vector<Id>& inner, const Softmax& softmax) const {
    const auto tracked = [&](Id id) { return program_[id].tracked; };
    const bool scores_tracked = tracked(in(found.product, 0)) || tracked(in(found.product, 1));
    if (program_[result].shape.numel() == 0 || program_[in(found.product, 1)].shape.numel() == 0) return "it is empty";
    // Its weight is 1, so the gradients of query and key are exactly 0, which the region gives only to rounding.
    const Shape& scores = program_[found.product].shape;
    if (scores.back() == 1 || (found.form.is_causal() && scores[scores.size() - 2] == 1)) return "it sees only one key";
    if (std::ranges::any_of(found.sides, tracked)) return "a mask or a scale needs a gradient";
    const DType dtype = program_[in(result, 1)].dtype;
    if (program_[in(found.product, 0)].dtype != dtype) return "its two matmuls have different dtypes";
    for (const Id id : inner) {
      if (program_[id].dtype != dtype && program_[id].dtype != widened(dtype))
        return "it rounds to another dtype than its operands'";
      if (users_[id] != (id == softmax.scores || id == softmax.powers ? 2 : 1))
        return "its scores or weights have another use";
      if (tracked(id) != scores_tracked && tracked(result)) return "gradients are off for a part of it";
      if (program_[id].origin.chunk != program_[result].origin.chunk) return "it lies in two chunks";
    }
    return {};
  }

  const Program& program_;
  PerNode<int> users_;
};

/// By the matmul that ends them.
std::unordered_map<Id, Match> find_matches(const Program& program) {
  const Matcher matcher(program);
  std::unordered_map<Id, Match> matches;
  for (Id id = 0; id < program.size(); ++id) {
    std::optional<Match> match = program[id].op == Op::Matmul ? matcher.match(id) : std::nullopt;
    if (!match) continue;
    if (matches.contains(match->product)) match->refusal = "its scores are the result of another attention";
    if (!match->refusal.empty()) {
      report_refused("fuse_attention", program, id, match->refusal);
      continue;
    }
    report_fused("fuse_attention", program, id, match->form.is_causal() ? "causal attention" : "attention");
    matches.emplace(id, std::move(*match));
  }
  return matches;
}

/// Converts before stretching, so that nothing of the scores' size is stored.
Value widened_side(Value side) {
  const Node node = side.node();
  if (!is_half(node.dtype)) return side;
  Builder& builder = *side.builder;
  if (node.op == Op::Broadcast) side = builder[node.inputs[0]];
  if (has(node.op, Uniform)) side = builder.add(node.op, node.dtype, {}, {}, node.attrs);
  return broadcast(cast(side, DType::Float32), node.shape);
}

}  // namespace

Program fuse_attention(Program program) {
  if (std::ranges::count(program.nodes, Op::Matmul, &Node::op) < 2) return program;
  const std::unordered_map<Id, Match> matches = find_matches(program);
  if (matches.empty()) return program;
  Rewriter rewriter(std::move(program));
  Builder& builder = rewriter.builder();
  rewriter.visit([&](Id id, Node&& node) {
    if (!matches.contains(id)) return builder.append(std::move(node));
    const Match& match = matches.at(id);
    std::vector<Id> sides;
    sides.reserve(match.sides.size());
    for (const Id side : match.sides) sides.push_back(widened_side(rewriter[side]).id);
    const IdList factors = rewriter[match.product].node().inputs;
    builder.tracking = node.tracked;
    Value key = transpose(builder[factors[1]]);
    Value value = builder[node.inputs[1]];
    if (const std::int64_t times = match.key.times; times > 1 && times == match.value.times) {
      key = reshape(rewriter[match.key.source], key.shape().with(-3, key.shape()[-3] / times));
      value = reshape(rewriter[match.value.source], value.shape().with(-3, value.shape()[-3] / times));
    }
    return attention(match.form, builder[factors[0]], key, value, sides);
  });
  return rewriter.finish();
}

}  // namespace warmfuse::passes
