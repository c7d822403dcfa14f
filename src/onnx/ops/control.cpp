// Branches and loops, which run on the host as those of a C++ model do; and the sequences that loops fill.

#include <algorithm>
#include <array>

#include "onnx/operator.h"

namespace warmfuse::onnx {
namespace {

constexpr std::int64_t most_turns = 100'000;

bool is_true(const Value& condition) { return condition.item().integer() != 0; }

/// The values that the turns of a loop leave beside its carries.
class TurnRows {
 public:
  TurnRows(Run& run, const Graph& body, std::size_t first) : run_(run), body_(body), first_(first) {
    if (body.outputs.size() < first) fail("its body has {} outputs, and needs {}", body.outputs.size(), first);
    rows_.resize(body.outputs.size() - first);
  }

  /// Takes them from the end of a turn's outputs.
  void take(Values& outputs) {
    for (std::size_t i = 0; i < rows_.size(); ++i) rows_[i].push_back(outputs[first_ + i]);
    outputs.resize(first_);
    // Each turn is recorded, so a loop that never ends would fill the memory.
    if (++run_.turns > most_turns) fail("the loops of one call may take {} turns", most_turns);
  }

  void add_stacks(Values& results, const Integers& axes = {}, const Integers& reversed = {}) {
    for (std::size_t i = 0; i < rows_.size(); ++i) {
      if (i < reversed.size() && reversed[i] != 0) std::ranges::reverse(rows_[i]);
      const Port& port = body_.outputs[first_ + i];
      Shape shape = rows_[i].empty() ? port.shape.value_or(Shape()) : rows_[i][0].shape();
      for (std::int64_t& size : shape) size = std::max<std::int64_t>(size, 0);
      const std::int64_t axis = axis_among(i < axes.size() ? axes[i] : 0, shape.size() + 1);
      results.push_back(rows_[i].empty() ? zeros(shape.inserted(axis, 0), port.dtype.value_or(DType::Float32))
                                         : stacked(rows_[i], axis));
    }
  }

 private:
  Run& run_;
  const Graph& body_;
  std::size_t first_;
  std::vector<Values> rows_;
};

Outputs run_loop(const Call& c) {
  if (!c.has(0) && !c.has(1)) fail("it has neither a count nor a condition, and would never end");
  const Graph& body = c.graph("body");
  const std::int64_t most = c.has(0) ? c.value(0).item().integer() : to_end;
  Values state = c.values(2);
  state.insert(state.begin(), c.has(1) ? c.value(1) : Value::of(true, DType::Bool));
  TurnRows rows(c.run, body, state.size());
  for (std::int64_t turn = 0; turn < most && (!c.has(1) || is_true(state[0])); ++turn) {
    // It has been read now, so a body that passes it on makes no further turn wait.
    if (c.has(1)) state[0] = reshaped(Value::of(true, DType::Bool), state[0].shape());
    state.insert(state.begin(), Value::of(turn, DType::Int64));
    state = c.run(body, state);
    rows.take(state);
  }
  state.erase(state.begin());
  rows.add_stacks(state);
  return state;
}

Outputs run_scan(const Call& c) {
  const Graph& body = c.graph("body");
  const std::int64_t count = c.integer("num_scan_inputs");
  Values state = c.values();
  if (count < 1 || count > std::ssize(state)) fail("cannot scan {} of {} inputs", count, state.size());
  const Values scanned(state.end() - count, state.end());
  state.resize(state.size() - count);
  Integers axes = c.integers("scan_input_axes");
  Integers reversed = c.integers("scan_input_directions");
  axes.resize(count);
  reversed.resize(count);
  for (std::int64_t i = 0; i < count; ++i) axes[i] = axis_among(axes[i], scanned[i].dim());
  const std::int64_t length = scanned[0].shape()[axes[0]];
  for (std::int64_t i = 0; i < count; ++i) {
    if (scanned[i].shape()[axes[i]] != length)
      fail("{} and {} differ in length", scanned[0].shape(), scanned[i].shape());
  }
  TurnRows rows(c.run, body, state.size());
  for (std::int64_t turn = 0; turn < length; ++turn) {
    for (std::int64_t i = 0; i < count; ++i)
      state.push_back(selected(scanned[i], axes[i], reversed[i] != 0 ? length - 1 - turn : turn));
    state = c.run(body, state);
    rows.take(state);
  }
  rows.add_stacks(state, c.integers("scan_output_axes"), c.integers("scan_output_directions"));
  return state;
}

/// The place in the first input that another names, or else the last one. To insert there is one more.
std::int64_t place_in_sequence(const Call& c, std::size_t input, bool inserts) {
  const std::int64_t size = std::ssize(c.value(0).items());
  const std::int64_t last = inserts ? size : size - 1;
  const std::int64_t place = c.has(input) ? c.value(input).item().integer() : last;
  if (place < -size || place > last) fail("a sequence of {} has no position {}", size, place);
  return place < 0 ? place + size : place;
}

Outputs run_sequence_insert(const Call& c) {
  Values items = c.value(0).items();
  items.insert(items.begin() + place_in_sequence(c, 2, true), c.value(1));
  return Value::sequence(std::move(items));
}

Outputs run_sequence_erase(const Call& c) {
  Values items = c.value(0).items();
  items.erase(items.begin() + place_in_sequence(c, 1, false));
  return Value::sequence(std::move(items));
}

Outputs run_concat_from_sequence(const Call& c) {
  const Values& items = c.value(0).items();
  if (items.empty()) fail("the sequence is empty");
  return c.flag("new_axis") ? stacked(items, c.axis(items[0].dim() + 1)) : joined(items, c.axis(items[0].dim()));
}

constexpr auto control_table = std::to_array<Operator>({
    {"If",
     [](const Call& c) -> Outputs { return c.run(c.graph(is_true(c.value(0)) ? "then_branch" : "else_branch"), {}); },
     "then_branch else_branch"},
    {"Loop", run_loop, "body"},
    {"Scan", run_scan,
     "body num_scan_inputs scan_input_axes scan_input_directions scan_output_axes scan_output_directions"},
    {"SequenceEmpty", [](const Call& /*call*/) -> Outputs { return Value::sequence({}); }, "dtype"},
    {"SequenceConstruct", [](const Call& c) -> Outputs { return Value::sequence(c.values()); }},
    {"SequenceLength", [](const Call& c) -> Outputs { return Value::of(c.value(0).items().size(), DType::Int64); }},
    {"SequenceAt", [](const Call& c) -> Outputs { return c.value(0).items()[place_in_sequence(c, 1, false)]; }},
    {"SequenceInsert", run_sequence_insert},
    {"SequenceErase", run_sequence_erase},
    {"ConcatFromSequence", run_concat_from_sequence, "axis new_axis"},
});

}  // namespace

std::span<const Operator> control_operators() { return control_table; }

}  // namespace warmfuse::onnx
