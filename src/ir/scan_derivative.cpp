#include "ir/scan_derivative.h"

#include <algorithm>
#include <array>
#include <map>

#include "ir/batching.h"
#include "ir/differentiate.h"
#include "ir/excerpt.h"
#include "ir/layout.h"
#include "ir/recompute.h"

namespace warmfuse::ir {
namespace {

// A product of less depth spends much of its time on reading and writing the sum that it is added to.
constexpr std::int64_t worthwhile_depth = 128;

/// Differentiates one turn, and then makes a scan of that.
///
/// A shared operand's gradient is a sum over the turns. Mostly the new scan carries that sum. But where a turn adds a
/// shallow product or scatters a few rows, the scan only stacks the operands, and one op after it takes all turns.
class Reverser {
 public:
  Reverser(const Node& scan, std::span<const Taken> seeded, const std::vector<bool>& wanted, bool tracking)
      : body_(*scan.body),
        turns_(scan.attrs.as<attr::Scan>()),
        recomputed_(choose_recomputed(body_.program)),
        turn_(Program{.nodes = body_.program.nodes, .outputs = {}, .updates = {}}) {
    turn_.tracking = tracking;
    outer_.tracking = true;
    for (std::size_t i = 0; i < body_.inputs.size(); ++i) {
      const Id input = body_.inputs[i];
      const Value operand = body_.feed(i) == Feed::Scanned ? stack_input(input) : value_input(input);
      if (body_.feed(i) != Feed::Carried) operands_[input] = operand;
      if (body_.feed(i) == Feed::Shared) shared_.push_back(input);
    }
    differentiate_turn(seeded, wanted);
    if (turns_.length > 1) plan_sums();
    make_scan();
    for (std::size_t i = 0; i < wanted.size(); ++i) {
      if (wanted[i]) outer_.program.outputs.push_back(gradient_of(i).id);
    }
  }

  ScanDerivatives::Reversal finish() { return {.program = std::move(outer_.program), .saved = std::move(saved_)}; }

 private:
  const Node& node(Id id) const { return turn_.program[id]; }
  bool is_forward(Id id) const { return id < body_.program.size(); }
  Shape stack_shape(Id id) const { return {turns_.length, node(id).shape.numel()}; }

  Value outer_input(DType dtype, const Shape& shape) {
    const Value input = outer_.input(dtype, shape, dense_strides(shape));
    outer_.program.nodes.back().tracked = is_floating(dtype);
    return input;
  }
  Value value_input(Id like) { return outer_input(node(like).dtype, node(like).shape); }
  Value stack_input(Id of) { return outer_input(node(of).dtype, stack_shape(of)); }

  /// A further input of the turn, which `operand` feeds.
  Value turn_input(DType dtype, const Shape& shape, Value operand) {
    const Value input = turn_.input(dtype, shape, dense_strides(shape));
    turn_.program.nodes.back().tracked = turn_.tracking;
    operands_[input.id] = operand;
    return input;
  }

  /// The carries through which a gradient both arrives and goes on to something wanted.
  std::vector<bool> live_carries(std::span<const Taken> seeded, const std::vector<bool>& wanted) const {
    std::vector<bool> live = inputs_reached(body_, seeded);
    for (const auto& [op, number] : seeded) {
      if (op == Op::ScanCarry) live[number] = true;
    }
    const PerNode<bool> leads = leading_to_inputs(body_, wanted);
    for (std::size_t i = 0; i < body_.carried; ++i) live[i] = live[i] && leads[body_.inputs[i]];
    return live;
  }

  void differentiate_turn(std::span<const Taken> seeded, const std::vector<bool>& wanted) {
    std::vector<Seed> seeds;
    std::vector<Value> last_grads(body_.carried);
    for (const auto& [op, number] : seeded) {
      if (op == Op::ScanStack) {
        const Shape shape = node(number).shape;
        seeds.push_back({.value = number, .grad = turn_input(node(number).dtype, shape, stack_input(number)).id});
      } else {
        const Value grad = value_input(body_.inputs[number]);
        last_grads[number] = last_grads[number] ? last_grads[number] + grad : grad;
      }
    }

    const std::vector<bool> live = live_carries(seeded, wanted);
    std::vector<std::size_t> positions;
    std::vector<Id> inputs;
    for (std::size_t i = 0; i < body_.inputs.size(); ++i) {
      if (!(i < body_.carried ? live[i] : wanted[i])) continue;
      positions.push_back(i);
      inputs.push_back(body_.inputs[i]);
      if (i >= body_.carried) continue;
      const Node& carry = body_.program[body_.inputs[i]];
      const Value first = last_grads[i] ? last_grads[i] : outer_.constant(0, carry.dtype, carry.shape);
      carried_.push_back(turn_input(carry.dtype, carry.shape, first).id);
      seeds.push_back({.value = body_.program.outputs[i], .grad = carried_.back()});
    }

    const std::vector<Value> grads = differentiate(turn_, seeds, inputs);
    grads_.assign(body_.inputs.size(), no_id);
    for (std::size_t i = 0; i < grads.size(); ++i) {
      grads_[positions[i]] = grads[i].id;
      if (positions[i] < body_.carried) {
        carry_of_[positions[i]] = next_.size();
        next_.push_back(grads[i] ? grads[i].id : constant_like(turn_[inputs[i]], 0).id);
      } else if (grads[i] && (body_.feed(positions[i]) == Feed::Scanned || turns_.length == 1)) {
        stacks_[grads[i].id] = {};
      }
    }
  }

  /// The nodes of the derivative whose sum over the turns is found after the scan, from their operands.
  PerNode<bool> summed_later() const {
    std::vector<Id> in_turn = next_;
    for (const auto& [id, stack] : stacks_) in_turn.push_back(id);
    const PerNode<bool> needed_in_turn = ancestors(turn_.program, in_turn);
    // Whoever has a turn computed again wants to keep nothing of it.
    const bool may_stack = std::ranges::none_of(
        body_.program.nodes, [](const Node& each) { return each.origin.saving == Saving::Recompute; });

    PerNode<bool> varies(turn_.program.size());
    PerNode<bool> later(turn_.program.size());
    for (Id id = 0; may_stack && id < turn_.program.size(); ++id) {
      const Node& own = node(id);
      const auto any_operand = [&](const PerNode<bool>& marked) {
        return std::ranges::any_of(own.inputs, [&](Id input) { return marked[input]; });
      };
      varies[id] = own.op == Op::Input ? !std::ranges::binary_search(shared_, id) : any_operand(varies);
      if (is_forward(id) || needed_in_turn[id] || own.shape.size() == max_rank) continue;
      if (own.op == Op::Matmul) {
        later[id] =
            varies[own.inputs[0]] && varies[own.inputs[1]] && node(own.inputs[0]).shape.back() < worthwhile_depth;
      } else if (own.op == Op::ScatterAdd) {
        later[id] = is_constant(node(own.inputs[0]), 0) && node(own.inputs[2]).shape.numel() < own.shape.numel();
      } else {
        later[id] = has(own.op, Linear) && any_operand(later);
      }
    }
    return later;
  }

  void plan_sums() {
    const PerNode<bool> later = summed_later();
    for (std::size_t i = body_.carried + body_.scanned; i < grads_.size(); ++i) {
      if (grads_[i] != no_id) sums_[grads_[i]] = {};
    }
    // NOLINTNEXTLINE(modernize-loop-convert): a node adds entries, which come before its own.
    for (auto entry = sums_.rbegin(); entry != sums_.rend(); ++entry) {
      const Node own = node(entry->first);
      if (is_constant(own, 0)) continue;
      if (!later[entry->first]) {
        carry_sum(entry->first);
      } else if (has(own.op, Linear)) {
        for (const Id input : own.inputs) sums_[input] = {};
      } else {
        for (const Id input : std::span(own.inputs).last(2)) ask_for_turns(input);
      }
    }
  }

  void carry_sum(Id id) {
    const DType dtype = widened(node(id).dtype);
    const Shape shape = node(id).shape;
    const Value sum = turn_input(dtype, shape, outer_.constant(0, dtype, shape));
    sum_carry_of_[id] = next_.size();
    carried_.push_back(sum.id);
    next_.push_back((sum + cast(turn_[id], dtype)).id);
  }

  bool is_view_of_turn(Id id) const {
    return kind(node(id).op) == OpKind::View && !has(node(id).op, KeepsValue) &&
           node(node(id).inputs[0]).shape.size() < max_rank;
  }

  /// Sees to it that `turns_of` finds a stack. The forward's and the seeds' serve where they have the value.
  void ask_for_turns(Id id) {
    while (is_view_of_turn(id)) id = node(id).inputs[0];
    if (cut(id) != Cut::Scanned || std::ranges::find(carried_, id) != carried_.end()) stacks_[id] = {};
  }

  Value turns_of(Id id) {
    if (is_view_of_turn(id)) {
      const std::array operand{BatchOperand{.value = turns_of(node(id).inputs[0]), .is_stacked = true}};
      return batch(outer_, node(id), operand, turns_.length);
    }
    return by_turn(stacks_.contains(id) ? stacks_.at(id) : operand_for(id), node(id).shape);
  }

  Cut cut(Id id) const {
    if (std::ranges::binary_search(shared_, id)) return Cut::Shared;
    return node(id).op == Op::Input || (is_forward(id) && !recomputed_[id]) ? Cut::Scanned : Cut::Inside;
  }

  Value operand_for(Id id) {
    const auto [entry, is_new] = operands_.try_emplace(id);
    if (is_new) {
      entry->second = stack_input(id);
      saved_.push_back(id);
    }
    return entry->second;
  }

  void make_scan() {
    std::vector<Id> outputs = next_;
    for (const auto& [id, stack] : stacks_) outputs.push_back(id);
    Outline part = outline(turn_.program, carried_, outputs, [&](Id id) { return cut(id); });
    std::vector<Value> operands;
    operands.reserve(part.sources.size());
    for (const Id source : part.sources) operands.push_back(operand_for(source));
    const BodyPtr body = make_body(std::move(part.program), carried_.size(), part.scanned);

    const Value reversed = scan(outer_, body, operands, {.length = turns_.length, .reverse = !turns_.reverse});
    for (std::size_t i = 0; i < carried_.size(); ++i) finals_.push_back(final_carry(reversed, i));
    auto stacked = body->further_outputs().begin();
    for (auto& [id, stack] : stacks_) stack = stack_of(reversed, *stacked++);
    for (auto& [id, sum] : sums_) sum = sum_of(id);
  }

  /// Needs the sums of earlier nodes.
  Value sum_of(Id id) {
    const Node& own = node(id);
    if (sum_carry_of_.contains(id)) return cast(finals_[sum_carry_of_.at(id)], own.dtype);
    if (own.op == Op::Matmul) {
      const Value left = join_examples(turns_of(own.inputs[0]), own.shape.size() - 1);
      return wide_matmul(left, join_examples(turns_of(own.inputs[1]), own.shape.size() - 2));
    }
    if (own.op == Op::ScatterAdd) {
      const std::int64_t axis = own.attrs.as<attr::Axis>().axis;
      const Value index = join_examples(turns_of(own.inputs[1]), axis);
      const Value source = join_examples(turns_of(own.inputs[2]), axis);
      return scatter_add(outer_.constant(0, own.dtype, own.shape), index, source, axis);
    }
    IdList operands;
    for (const Id input : own.inputs) operands.push_back(sums_.at(input).id);
    return outer_.add(own.op, own.dtype, own.shape, std::move(operands), own.attrs);
  }

  Value gradient_of(std::size_t input) {
    const Id own = body_.inputs[input];
    const Id grad = grads_[input];
    const bool is_scanned = body_.feed(input) == Feed::Scanned;
    if (carry_of_.contains(input)) return finals_[carry_of_.at(input)];
    if (grad == no_id) return outer_.constant(0, node(own).dtype, is_scanned ? stack_shape(own) : node(own).shape);
    if (is_scanned) return stacks_.at(grad);
    return turns_.length == 1 ? reshape(stacks_.at(grad), node(own).shape) : sums_.at(grad);
  }

  const Body& body_;
  attr::Scan turns_;
  PerNode<bool> recomputed_;

  /// The body, and after it the derivative of one turn. The ids below are its nodes.
  Builder turn_;
  std::vector<Id> shared_;
  /// The new scan's carried inputs, and their next values.
  std::vector<Id> carried_;
  std::vector<Id> next_;
  /// Per input of the body: its gradient in one turn, if it has one, and which of the new carries that is.
  std::vector<Id> grads_;
  std::unordered_map<std::size_t, std::size_t> carry_of_;
  std::unordered_map<Id, std::size_t> sum_carry_of_;
  std::vector<Id> saved_;

  /// The result. The values below are its nodes.
  Builder outer_;
  std::unordered_map<Id, Value> operands_;
  std::vector<Value> finals_;
  std::map<Id, Value> stacks_;
  std::map<Id, Value> sums_;
};

/// Those that follow the scan at once, by the body's node.
std::unordered_map<Id, Id> stacks_at_hand(Value scan) {
  const Program& program = scan.builder->program;
  std::unordered_map<Id, Id> stacks;
  for (Id id = scan.id + 1; id < program.size() && has(program[id].op, OfScan); ++id) {
    if (program[id].op == Op::ScanStack && program[id].inputs[0] == scan.id) stacks.emplace(number_of(program[id]), id);
  }
  return stacks;
}

}  // namespace

std::vector<Value> ScanDerivatives::operator()(Value scan, std::span<const ScanSeed> seeds,
                                               FunctionRef<bool(Id)> is_wanted) {
  Builder& builder = *scan.builder;
  const Node node = scan.node();  // NOLINT(performance-unnecessary-copy-initialization): adding nodes moves it.
  std::vector<Value> inputs;
  for (const Id operand : node.inputs) inputs.push_back(builder[operand]);
  std::vector<Taken> seeded;
  cache::Hasher request;
  node.attrs.hash_into(request);
  request.add(node.body->id).add(builder.tracking);
  for (const auto& [result, grad] : seeds) {
    seeded.push_back(Taken::by(builder.program[result]));
    request.add(seeded.back().op).add(seeded.back().number);
    inputs.push_back(grad);
  }
  std::vector<bool> wanted = inputs_reached(*node.body, seeded);
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    wanted[i] = wanted[i] && is_wanted(node.inputs[i]);
    request.add(static_cast<bool>(wanted[i]));
  }
  const auto [entry, is_new] = known_.try_emplace(request.finish());
  if (is_new) entry->second = Reverser(node, seeded, wanted, builder.tracking).finish();

  const std::unordered_map<Id, Id> at_hand = stacks_at_hand(scan);
  for (const Id saved : entry->second.saved)
    inputs.push_back(at_hand.contains(saved) ? builder[at_hand.at(saved)] : stack_of(scan, saved));
  const std::vector<Value> found = splice(builder, entry->second.program, inputs);
  std::vector<Value> grads(wanted.size());
  auto next = found.begin();
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    if (wanted[i]) grads[i] = *next++;
  }
  return grads;
}

std::vector<Id> saved_by_scan(const Node& scan) {
  const Body& body = *scan.body;
  std::vector<Taken> seeded;
  for (std::size_t i = 0; i < body.program.outputs.size(); ++i) {
    const Id output = body.program.outputs[i];
    if (!body.program[output].tracked) continue;
    seeded.push_back(i < body.carried ? Taken{Op::ScanCarry, static_cast<Id>(i)} : Taken{Op::ScanStack, output});
  }
  std::vector<bool> wanted;
  wanted.reserve(body.inputs.size());
  for (const Id input : body.inputs) wanted.push_back(body.program[input].tracked);
  return Reverser(scan, seeded, wanted, false).finish().saved;
}

}  // namespace warmfuse::ir
