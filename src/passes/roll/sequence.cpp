#include "passes/roll/sequence.h"

#include <algorithm>
#include <limits>
#include <span>
#include <unordered_map>
#include <utility>

#include "ir/queries.h"
#include "ir/saved_values.h"
#include "passes/batch/numbering.h"

namespace warmfuse::passes::roll {
namespace {

using namespace ir;

/// Notes the uses, the reach and what is observed. Returns whether the roots have a bit each.
bool gather_facts(const Program& program, const PerNode<bool>& needed, Sequence& sequence) {
  PerNode<Sequence::Facts>& facts = sequence.facts;
  int roots = 0;
  const auto new_root = [&] { return Reach{1} << (roots++ % std::numeric_limits<Reach>::digits); };
  for (const Id source : gradient_sources(program)) facts[source].is_observed = true;
  for (const Update& update : program.updates) ++facts[update.value].uses;
  for (const Id output : program.outputs) {
    ++facts[output].uses;
    if (!program[output].tracked) continue;
    facts[output].is_observed = true;
    sequence.outputs |= facts[output].reach = new_root();
  }
  for (Id id = program.size() - 1; id >= 0; --id) {
    if (!needed[id]) continue;
    const Node& node = program[id];
    std::span<const Id> passing(node.inputs);
    if (node.op == Op::Backward) {
      const std::int64_t seeded = node.attrs.as<attr::Backward>().outputs;
      for (const Id wanted : passing.subspan(2 * seeded)) facts[wanted].is_observed = true;
      passing = passing.first(seeded);
      facts[id].reach = new_root();
    }
    for (const Id input : node.inputs) ++facts[input].uses;
    for (const Id input : passing) facts[input].reach |= program[input].tracked ? facts[id].reach : 0;
  }
  return roots <= std::numeric_limits<Reach>::digits;
}

/// Numbers the steps by their forms.
class FormFinder {
 public:
  FormFinder(const Program& program, const Sequence& sequence)
      : program_(program), facts_(sequence.facts), guises_(program.size()) {}

  /// Must see every needed node, in order.
  void introduce(Id id) {
    const Node& node = program_[id];
    const bool is_source = kind(node.op) == OpKind::Source;
    start_words(node, is_source && !has(node.op, ReadsSlot));
    // What each turn reads, such as a weight, tells apart the layers that a turn runs through.
    words_.insert(words_.end(), {is_source ? static_cast<std::uint64_t>(node.op) + 1 : 0,
                                 facts_[id].uses >= min_turns ? static_cast<std::uint64_t>(id) + 1 : 0});
    guises_[id] = guise_numbers_(words_).first;
  }

  int form_of(Id id) {
    const Node& node = program_[id];
    start_words(node, node.op != Op::Slice && node.op != Op::Put);
    const auto add = [&](auto... fields) { (words_.push_back(static_cast<std::uint64_t>(fields)), ...); };
    add(node.op, node.origin.role, node.origin.saving, node.origin.chunk);
    add(facts_[id].reach, facts_[id].uses, facts_[id].is_observed);
    for (const Id input : node.inputs) add(guises_[input]);
    return form_numbers_(words_).first;
  }

 private:
  void start_words(const Node& node, bool with_attributes) {
    const int attributes = with_attributes ? node.attrs.size() : 0;
    words_.resize(1 + max_rank);
    words_[0] = static_cast<int>(node.dtype) << 24 | (node.tracked ? 1 << 16 : 0) | attributes << 8 | node.shape.size();
    node.attrs.append_to(words_.data() + 1);
    words_.resize(1 + attributes);
    words_.insert(words_.end(), node.shape.begin(), node.shape.end());
  }

  const Program& program_;
  const PerNode<Sequence::Facts>& facts_;
  /// What a node looks like as an operand.
  PerNode<int> guises_;
  batch::Numbering guise_numbers_;
  batch::Numbering form_numbers_;
  std::vector<std::uint64_t> words_;
};

}  // namespace

PerNode<bool> needed_nodes(const Program& program) {
  std::vector<Id> roots = gradient_sources(program);
  std::ranges::copy(result_nodes(program), std::back_inserter(roots));
  for (Id id = 0; id < program.size(); ++id) {
    const Op op = program[id].op;
    // A marker's derivative may exchange values, and a region's looks for its statistics.
    if (op == Op::Input || op == Op::Backward || op == Op::Result || has(op, HasEffects)) roots.push_back(id);
  }
  return ancestors(program, roots);
}

std::optional<Sequence> sequence_of(const Program& program) {
  const PerNode<bool> needed = needed_nodes(program);
  Sequence sequence;
  sequence.facts = PerNode<Sequence::Facts>(program.size());
  if (!gather_facts(program, needed, sequence)) return std::nullopt;
  FormFinder finder(program, sequence);
  for (Id id = 0; id < program.size(); ++id) {
    if (!needed[id]) continue;
    finder.introduce(id);
    if (kind(program[id].op) == OpKind::Source) continue;
    sequence.facts[id].position = static_cast<int>(sequence.steps.size());
    sequence.steps.push_back(id);
    sequence.forms.push_back(finder.form_of(id));
  }
  return sequence;
}

std::vector<Repeat> repeats_in(const std::vector<int>& forms) {
  const int size = static_cast<int>(forms.size());
  std::vector<Repeat> repeats;
  std::vector<int> latest(size, -1);
  std::unordered_map<int, int> compared_up_to;  // By period.
  // Nearly every loop has a form that comes once in a turn, and the distance between two of those is the period.
  for (int at = 0; at < size; ++at) {
    const int before = std::exchange(latest[forms[at]], at);
    const int period = at - before;
    if (before < 0 || period > (size - 1 - before) / (min_turns - 1)) continue;
    int turns = 2;
    while (turns < min_turns && forms[before + turns * period] == forms[at]) ++turns;
    if (turns < min_turns || compared_up_to[period] > at) continue;

    Repeat repeat{.first = before, .end = at, .period = period};
    while (repeat.first > 0 && forms[repeat.first - 1] == forms[repeat.first - 1 + period]) --repeat.first;
    while (repeat.end < size && forms[repeat.end] == forms[repeat.end - period]) ++repeat.end;
    compared_up_to[period] = repeat.end;
    if (repeat.end - repeat.first >= min_turns * period) repeats.push_back(repeat);
  }
  return repeats;
}

}  // namespace warmfuse::passes::roll
