#include "passes/roll/turn.h"

#include <map>
#include <unordered_map>

#include "ir/layout.h"
#include "ir/scan_checks.h"

namespace warmfuse::passes::roll {
namespace {

using namespace ir;

class TurnMaker {
 public:
  TurnMaker(const Program& recorded, const Loop& loop)
      : recorded_(recorded), loop_(loop), values_(loop.period(), no_id) {
    builder_.tracking = true;
    turn_.stacked = turn_.checked = values_;
  }

  Turn run() {
    for (int slot = 0; slot < loop_.period(); ++slot) {
      turn_.carries.push_back(carried_.size());
      for (int lag = 1; lag <= loop_.slots[slot].lags; ++lag) carried_.push_back(add_input({loop_.at(-lag, slot)}));
    }
    for (int slot = 0; slot < loop_.period(); ++slot) {
      if (is_in_body(slot)) add_step(slot);
    }
    std::vector<Id> outputs;
    for (int slot = 0; slot < loop_.period(); ++slot) {
      for (int lag = 0; lag < loop_.slots[slot].lags; ++lag) outputs.push_back(value_of(slot, lag));
    }
    std::vector<Id*> further;
    for (int slot = 0; slot < loop_.period(); ++slot) {
      if (loop_.slots[slot].is_stacked) turn_.stacked[slot] = values_[slot];
      for (Id* const node : {&turn_.stacked[slot], &turn_.checked[slot]}) {
        if (*node != no_id) outputs.push_back(*further.emplace_back(node));
      }
    }

    Outline part = outline(builder_.program, carried_, outputs, [&](Id id) {
      if (builder_.program[id].op != Op::Input) return Cut::Inside;
      return feeds_.at(id).size() > 1 ? Cut::Scanned : Cut::Shared;
    });
    for (const Id source : part.sources) turn_.operands.push_back(feeds_.at(source));
    turn_.body = make_body(std::move(part.program), carried_.size(), part.scanned);
    for (std::size_t i = 0; i < further.size(); ++i) *further[i] = turn_.body->further_outputs()[i];
    return std::move(turn_);
  }

 private:
  /// A view that shows all of a weight costs nothing in each turn, and tells the derivative how the weight lies.
  bool is_in_body(int slot) const {
    const Op op = recorded_[loop_.at(0, slot)].op;
    const Slot::Place place = loop_.slots[slot].place;
    return place == Slot::Place::Inside || (place == Slot::Place::Once && (has(op, Rearranges) || op == Op::Broadcast));
  }

  Id add_input(const std::vector<Id>& feed) {
    const Node& like = recorded_[feed[0]];
    const Shape shape = is_number(like) ? Shape() : like.shape;
    const Id input = builder_.input(like.dtype, shape, dense_strides(shape)).id;
    builder_.program.nodes.back().tracked = like.tracked;
    feeds_.emplace(input, feed);
    return input;
  }

  /// What stands for a shared node, or for one in each turn.
  Id fed_by(const std::vector<Id>& feed) {
    const auto [entry, is_new] = inputs_.try_emplace(feed);
    if (!is_new) return entry->second;
    const Node& like = recorded_[feed[0]];
    return entry->second =
               is_literal(like) ? builder_.append(Node(like)).id : broadcast(builder_[add_input(feed)], like.shape).id;
  }

  Id value_of(int slot, int lag) {
    if (lag > 0) return carried_[turn_.carries[slot] + lag - 1];
    if (values_[slot] != no_id) return values_[slot];
    std::vector<Id> feed(loop_.slots[slot].place == Slot::Place::Once ? 1 : loop_.turns);
    for (int turn = 0; turn < std::ssize(feed); ++turn) feed[turn] = loop_.at(turn, slot);
    return values_[slot] = fed_by(feed);
  }

  Id operand_of(int slot, std::size_t operand) {
    const Link& link = loop_.slots[slot].links[operand];
    if (link.kind == Link::Kind::Near) return value_of(link.slot, link.lag);
    std::vector<Id> feed(link.kind == Link::Kind::Same ? 1 : loop_.turns);
    for (int turn = 0; turn < std::ssize(feed); ++turn) feed[turn] = recorded_[loop_.at(turn, slot)].inputs[operand];
    return fed_by(feed);
  }

  void add_step(int slot) {
    Node node = recorded_[loop_.at(0, slot)];
    builder_.origin = node.origin;
    for (std::size_t i = 0; i < node.inputs.size(); ++i) node.inputs[i] = operand_of(slot, i);
    if (node.op == Op::Check) {
      turn_.checked[slot] = node.inputs[0];
      values_[slot] = harmless(builder_[node.inputs[0]], node.attrs.as<attr::Check>()).id;
    } else {
      values_[slot] = builder_.append(std::move(node)).id;
    }
  }

  const Program& recorded_;
  const Loop& loop_;
  Turn turn_;

  /// The body, with its inputs in any order. The values below are its nodes.
  Builder builder_;
  std::vector<Id> carried_;
  std::vector<Id> values_;
  std::map<std::vector<Id>, Id> inputs_;
  /// Per input: the recorded nodes.
  std::unordered_map<Id, std::vector<Id>> feeds_;
};

}  // namespace

Turn make_turn(const Program& recorded, const Loop& loop) { return TurnMaker(recorded, loop).run(); }

}  // namespace warmfuse::passes::roll
