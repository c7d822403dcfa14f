#include "passes/roll/roll_loops.h"

#include <algorithm>
#include <string>
#include <unordered_set>
#include <utility>

#include "ir/layout.h"
#include "ir/rewriter.h"
#include "ir/scan_checks.h"
#include "passes/batch/feed_writer.h"
#include "passes/roll/joins.h"
#include "passes/roll/turn.h"

namespace warmfuse::passes {
namespace roll {
namespace {

using namespace ir;

// The host draws these one by one, so a kernel is quicker for more of them.
constexpr std::int64_t max_packed_draws = 1024;

/// The innermost module that has all matmuls of a turn.
Label module_of(const Program& recorded, const Loop& loop) {
  std::optional<std::string> path;
  for (int slot = 0; slot < loop.period(); ++slot) {
    for (const int turn : {0, loop.turns - 1}) {
      const Node& node = recorded[loop.at(turn, slot)];
      if (node.op != Op::Matmul) continue;
      const std::string own = std::string(text_of(node.origin.module)) + '.';
      if (!path) path = own;
      path->erase(std::ranges::mismatch(*path, own).in1, path->end());
    }
  }
  const std::size_t dot = path.value().rfind('.');
  return intern(path->substr(0, dot == std::string::npos ? 0 : dot));
}

/// Copies a program, with a scan in the place of each loop.
class LoopWriter {
 public:
  LoopWriter(const Program& recorded, const Sequence& sequence)
      : recorded_(recorded),
        sequence_(sequence),
        map_(recorded.size(), no_id),
        feed_(recorded, inputs_of(recorded), builder_) {
    builder_.tracking = true;
  }

  void write(const Loop& loop) {
    copy_up_to(loop.at(0, 0));
    std::vector<Id> late;
    for (const Id last = loop.at(loop.turns - 1, loop.period() - 1); next_ <= last; ++next_) {
      const int offset = sequence_.facts[next_].position - loop.first;
      const Slot::Place place = offset < 0 ? Slot::Place::Before : loop.slots[offset % loop.period()].place;
      if (place == Slot::Place::After) {
        late.push_back(next_);
      } else if (place == Slot::Place::Once && offset >= loop.period()) {
        map_[next_] = map_[loop.at(0, offset % loop.period())];
      } else if (place != Slot::Place::Inside) {
        copy(next_);
      }
    }
    add_scan(loop);
    for (const Id id : late) copy(id);
  }

  RolledProgram finish() {
    copy_up_to(recorded_.size());
    Program& program = builder_.program;
    for (const Id output : recorded_.outputs) program.outputs.push_back(map_[output]);
    for (const auto& [target, value] : recorded_.updates) program.updates.push_back({map_[target], map_[value]});

    const PerNode<bool> needed = needed_nodes(program);
    Rewriter rewriter(std::move(program));
    rewriter.visit(
        [&](Id id, Node&& node) { return needed[id] ? rewriter.builder().append(std::move(node)) : Value(); });
    RolledProgram rolled{.program = rewriter.finish(), .feed = {}};
    if (InputFeed feed = feed_.finish(); !feed.parts.empty()) rolled.feed = std::move(feed);
    return rolled;
  }

 private:
  Value new_value(Id id) { return builder_[map_[id]]; }

  void copy_up_to(Id end) {
    for (; next_ < end; ++next_) copy(next_);
  }

  void copy(Id id) {
    const Sequence::Facts& facts = sequence_.facts[id];
    const bool is_source = kind(recorded_[id].op) == OpKind::Source;
    if (facts.position < 0 && !is_source) return;
    builder_.origin = recorded_[id].origin;
    map_[id] = (is_source ? feed_.copy_source(id) : copy_step(recorded_[id])).id;
    if (facts.is_observed) observed_.insert(map_[id]);
  }

  Value copy_step(Node node) {
    for (Id& input : node.inputs) input = map_[input];
    if (node.op == Op::Concat && std::ssize(node.inputs) >= min_turns) {
      std::vector<Value> parts;
      for (const Id input : std::exchange(node.inputs, {})) parts.push_back(builder_[input]);
      for (const Value part : merged(parts, node.attrs.as<attr::Axis>().axis)) node.inputs.push_back(part.id);
    }
    return builder_.append(std::move(node));
  }

  std::vector<Value> merged(std::span<const Value> parts, std::int64_t axis) const {
    return merge_slices(parts, axis, [&](Id id) { return observed_.contains(id); });
  }

  /// Whether the call can write such sources side by side, so that the core needs no instruction for each.
  static bool can_pack(const Node& source) {
    if (source.op == Op::Input && !source.tracked)
      return is_dense(source.shape, source.attrs.as<attr::Strides>().values);
    return is_number(source) ||
           (source.op == Op::Random && !source.tracked && source.shape.numel() <= max_packed_draws);
  }

  /// `nodes` is one of the operands of a `Turn`.
  Value operand_for(std::span<const Id> nodes) {
    const Node& first = recorded_[nodes[0]];
    if (nodes.size() == 1)
      return is_number(first) ? builder_.add(first.op, first.dtype, {}, {}, first.attrs) : new_value(nodes[0]);
    const std::int64_t width = is_number(first) ? 1 : first.shape.numel();
    if (can_pack(first)) {
      const Value pack = feed_.add_pack(first.dtype, {std::ssize(nodes), width});
      for (const Id id : nodes) feed_.add_part(id, 0, width, width);
      return pack;
    }
    std::vector<Value> rows;
    rows.reserve(nodes.size());
    for (const Id id : nodes) rows.push_back(reshape(new_value(id), {1, width}));
    return concat(merged(rows, 0), 0);
  }

  void add_scan(const Loop& loop) {
    const Turn turn = make_turn(recorded_, loop);
    builder_.origin = recorded_[loop.at(0, 0)].origin;
    builder_.origin.module = module_of(recorded_, loop);
    std::vector<Value> operands;
    operands.reserve(turn.operands.size());
    for (const std::vector<Id>& nodes : turn.operands) operands.push_back(operand_for(nodes));
    const Value made = scan(builder_, turn.body, operands, {.length = loop.turns, .reverse = false});

    std::vector<std::pair<int, Value>> stacks;
    std::vector<StackedCheck> checks;
    for (int slot = 0; slot < loop.period(); ++slot) {
      if (turn.stacked[slot] != no_id) stacks.emplace_back(slot, stack_of(made, turn.stacked[slot]));
      if (turn.checked[slot] != no_id)
        checks.push_back({stack_of(made, turn.checked[slot]), recorded_[loop.at(0, slot)].attrs.as<attr::Check>()});
      const Slot& own = loop.slots[slot];
      for (int age = 0; own.place == Slot::Place::Inside && !own.is_stacked && age < own.lags; ++age)
        map_[loop.at(loop.turns - 1 - age, slot)] = final_carry(made, turn.carries[slot] + age).id;
    }
    check_turns(checks);
    for (const auto& [slot, stack] : stacks) {
      for (int row = 0; row < loop.turns; ++row)
        map_[loop.at(row, slot)] = reshape(slice(stack, 0, row, 1), recorded_[loop.at(row, slot)].shape).id;
    }
  }

  const Program& recorded_;
  const Sequence& sequence_;
  /// The recorded node that comes next, and the new node of each earlier one.
  Id next_ = 0;
  PerNode<Id> map_;

  Builder builder_;
  FeedWriter feed_;
  std::unordered_set<Id> observed_;
};

}  // namespace
}  // namespace roll

bool may_have_loops(const ir::Program& recorded) {
  return std::ranges::count(recorded.nodes, ir::Op::Matmul, &ir::Node::op) >= roll::min_turns;
}

std::optional<RolledProgram> roll_loops(const ir::Program& recorded, std::vector<LoopReport>& report) {
  const std::optional<roll::Sequence> sequence = roll::sequence_of(recorded);
  if (!sequence) return std::nullopt;
  std::optional<roll::LoopWriter> writer;
  for (const roll::Loop& loop : find_loops(recorded, *sequence)) {
    report.push_back({roll::module_of(recorded, loop), loop.turns, loop.period(), loop.refusal});
    if (!loop.refusal.empty()) continue;
    if (!writer) writer.emplace(recorded, *sequence);
    writer->write(loop);
  }
  return writer ? std::optional(writer->finish()) : std::nullopt;
}

}  // namespace warmfuse::passes
