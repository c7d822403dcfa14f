#include "passes/place_gathers.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <tuple>
#include <utility>

#include "ir/portions.h"
#include "ir/recompute.h"
#include "ir/reorder.h"

namespace warmfuse::passes {
namespace {

using namespace ir;

// While one weight is in use, so many further ones are on their way. With one, a small weight would hide little of
// the next one's journey.
constexpr std::size_t gathers_ahead = 2;

/// Copies a program, making each value that comes from a gather only when a node asks for it.
///
/// A phase is a run of nodes with one role. No such value outlives its phase, but for the last weight of a forward,
/// with which the backward begins.
class GatherPlacer {
 public:
  explicit GatherPlacer(const Program& program)
      : old_(program), gathers_(gathers_behind(program)), ways_(program.size()), ids_(program.size(), no_id) {
    const PerNode<bool> recomputed = choose_recomputed(program);
    for (Id id = 0; id < program.size(); ++id) {
      const Node& node = program[id];
      if (gathers_[id] != no_id) {
        ways_[id] = Way::OnDemand;
      } else if (std::ranges::any_of(node.inputs, [&](Id input) { return ways_[input] != Way::Once; })) {
        // What a checkpoint computes again must not read the forward's weights.
        if (recomputed[id]) ways_[id] = Way::Twice;
        const bool is_repeated = node.origin.role == Role::Backward && node.origin.saving == Saving::Recompute;
        if (is_repeated && !has(node.op, HasEffects)) ways_[id] = Way::OnDemand;
      }
    }
  }

  Program run() {
    for (Id id = 0; id < old_.size(); ++id) {
      if (ways_[id] == Way::OnDemand) continue;
      if (kind(old_[id].op) != OpKind::Source) enter(old_[id].origin);
      for (const Id input : old_[id].inputs) prepare(input);
      ids_[id] = add_copy(id, old_[id].origin);
    }
    const auto result = [&](Id id) {
      if (ways_[id] != Way::OnDemand) return ids_[id];
      prepare(id);
      return operand(id);
    };
    for (const Id output : old_.outputs) new_.outputs.push_back(result(output));
    for (const auto& [target, value] : old_.updates) new_.updates.push_back({ids_[target], result(value)});
    return std::move(new_);
  }

 private:
  enum class Way : std::uint8_t { Once, Twice, OnDemand };
  /// A value of the old program, as it is needed: in a chunk, and in a dtype.
  using Key = std::tuple<Id, std::int16_t, DType>;

  void enter(const Origin& user) {
    if (user.role != user_.role) {
      // In a pipeline, each micro-batch would keep its own.
      const bool keeps = user_.role == Role::Forward && user.role == Role::Backward && user.chunk == 0;
      made_.clear();
      std::erase_if(exchanges_, [&](const auto& entry) { return !keeps || entry.second != latest_; });
    }
    user_ = user;
  }

  bool is_made_here(Id id) const {
    return ways_[id] == Way::OnDemand || (ways_[id] == Way::Twice && user_.role == Role::Backward);
  }
  Key key_of(Id id, DType dtype) const { return {id, user_.chunk, dtype}; }
  Origin origin_here(Id id) const {
    return {
        .role = user_.role, .saving = old_[id].origin.saving, .chunk = user_.chunk, .module = old_[id].origin.module};
  }

  Id operand(Id id) {
    if (gathers_[id] != no_id) return gathered(id);
    return is_made_here(id) ? made_.at(key_of(id, old_[id].dtype)) : ids_[id];
  }

  Id add(Node node) {
    new_.nodes.push_back(std::move(node));
    return new_.size() - 1;
  }

  Id add_copy(Id id, const Origin& origin) {
    Node node = old_[id];
    node.origin = origin;
    for (Id& input : node.inputs) input = operand(input);
    return add(std::move(node));
  }

  /// Makes what `id` is computed from. The stack is explicit, as a checkpointed block can be deep.
  void prepare(Id id) {
    const auto is_missing = [&](Id each) {
      return gathers_[each] == no_id && is_made_here(each) && !made_.contains(key_of(each, old_[each].dtype));
    };
    for (std::vector<Id> stack{id}; !stack.empty();) {
      const Id top = stack.back();
      const IdList& inputs = old_[top].inputs;
      if (!is_missing(top)) {
        stack.pop_back();
      } else if (const auto input = std::ranges::find_if(inputs, is_missing); input != inputs.end()) {
        stack.push_back(*input);
      } else {
        const Id copy = add_copy(top, origin_here(top));
        made_[key_of(top, old_[top].dtype)] = copy;
      }
    }
  }

  /// A gather, or a view or cast of one. A cast that narrows is made before the exchange.
  Id gathered(Id id) {
    const Id gather = gathers_[id];
    std::vector<Id> chain;
    for (Id step = id; step != gather; step = old_[step].inputs[0]) chain.push_back(step);
    const auto is_cast = [&](Id step) { return old_[step].op == Op::Cast; };
    const auto first_cast = std::ranges::find_if(chain | std::views::reverse, is_cast);
    const DType dtype = first_cast != chain.rend() && size_of(old_[*first_cast].dtype) < size_of(old_[gather].dtype)
                            ? old_[*first_cast].dtype
                            : old_[gather].dtype;

    Id value = latest_ = exchange(gather, dtype);
    bool is_converted = false;
    for (const Id step : chain | std::views::reverse) {
      is_converted = is_converted || is_cast(step);
      if (is_cast(step) && old_[step].dtype == new_[value].dtype) continue;
      const auto [entry, is_new] = made_.try_emplace(key_of(step, dtype));
      if (is_new) {
        Node node = old_[step];
        if (!is_converted) node.dtype = dtype;
        node.inputs = {value};
        node.origin = origin_here(step);
        entry->second = add(std::move(node));
      }
      value = entry->second;
    }
    return value;
  }

  /// Each alias of a tensor has recorded a gather of its own, of the same portion.
  Id exchange(Id gather, DType dtype) {
    const Id old_portion = old_[gather].inputs[0];
    const auto [entry, is_new] = exchanges_.try_emplace(key_of(old_portion, dtype));
    if (!is_new) return entry->second;
    Node node = old_[gather];
    node.origin = origin_here(gather);
    prepare(old_portion);
    Id portion = operand(old_portion);
    if (dtype != node.dtype) {
      portion = add(
          {.op = Op::Cast, .dtype = dtype, .shape = new_[portion].shape, .inputs = {portion}, .origin = node.origin});
    }
    node.dtype = dtype;
    node.inputs = {portion};
    return entry->second = add(std::move(node));
  }

  const Program& old_;
  Program new_;
  PerNode<Id> gathers_;
  PerNode<Way> ways_;
  /// Of the nodes that stay where they were.
  PerNode<Id> ids_;
  /// In this phase; the exchanges go by their operands.
  std::map<Key, Id> made_;
  std::map<Key, Id> exchanges_;
  /// The exchange that was used last.
  Id latest_ = no_id;
  Origin user_;
};

/// Moves each gather, with the cast of its portion, to where an earlier one was.
Program start_gathers_ahead(Program program) {
  PerNode<std::int64_t> places(program.size(), -1);
  std::vector<Id> gathers;
  for (Id id = 0; id < program.size(); ++id) {
    if (kind(program[id].op) != OpKind::Source) places[id] = id;
    if (!is_gather_for_read(program[id])) continue;
    const Id operand = program[id].inputs[0];
    const bool has_cast = operand == id - 1 && program[operand].op == Op::Cast;
    std::int64_t place = places[has_cast ? program[operand].inputs[0] : operand];
    if (!gathers.empty()) {
      const Id earlier = gathers[gathers.size() - std::min(gathers.size(), gathers_ahead)];
      place = std::max({place, places[gathers.back()], std::int64_t{earlier}});
    }
    places[id] = place;
    if (has_cast) places[operand] = place;
    gathers.push_back(id);
  }
  return reorder(std::move(program), places);
}

}  // namespace

Program place_gathers(Program program) {
  if (!reads_portions(program)) return program;
  return start_gathers_ahead(GatherPlacer(program).run());
}

}  // namespace warmfuse::passes
