#include "jit/scan_plan.h"

#include <algorithm>
#include <cstring>

#include "ir/layout.h"
#include "ir/queries.h"
#include "ir/rewriter.h"
#include "ir/scan.h"
#include "support/arithmetic.h"

namespace warmfuse::exec {
namespace {

using ir::Id;

constexpr std::int64_t scratch_alignment = 256;  // Enough for every back end's workspace.

/// The body with these strides for its inputs, and one more input for each of the `stacked` nodes.
ir::Program turn_program(const ir::Body& body, std::span<const Shape> strides, const std::vector<Id>& stacked) {
  ir::Rewriter rewriter(body.program);
  ir::Builder& builder = rewriter.builder();
  // An input is copied to its stack at once, which lets a carry's next value be computed in its place.
  std::vector<ir::Value> values(stacked.size());
  auto stride = strides.begin();
  rewriter.visit([&](Id id, ir::Node&& node) {
    const bool is_input = node.op == ir::Op::Input;
    if (is_input) node.attrs = ir::attr::Strides{*stride++};
    node.tracked = false;
    const ir::Value value = builder.append(std::move(node));
    for (std::size_t i = 0; is_input && i < stacked.size(); ++i) {
      if (stacked[i] == id) values[i] = apply(ir::Op::Copy, {value});
    }
    return value;
  });

  ir::Program& program = builder.program;
  for (std::size_t i = 0; i < body.carried; ++i) {
    const Id input = rewriter[body.inputs[i]].id;
    if (program.outputs[i] != input) program.updates.push_back({.target = input, .value = program.outputs[i]});
  }
  for (std::size_t i = 0; i < stacked.size(); ++i) {
    const ir::Value value = values[i] ? values[i] : rewriter[stacked[i]];
    const ir::Value row = builder.input(value.dtype(), value.shape(), ir::dense_strides(value.shape()));
    program.updates.push_back({.target = row.id, .value = value.id});
  }
  program.outputs.clear();
  return rewriter.finish();
}

}  // namespace

ScanPlan::ScanPlan(const Planned& planned, Id scan, Place scratch)
    : turns_((*planned.work.program)[scan].attrs.as<ir::attr::Scan>()),
      alignment_(planned.building.backend.input_alignment),
      scratch_(scratch) {
  const ir::Program& program = *planned.work.program;
  const codegen::Placement& placement = planned.work.schedule.placement;
  const ir::Body& body = *program[scan].body;
  std::vector<std::optional<Place>> final_carries(body.carried);
  std::vector<Id> stacks;
  for (const Id result : placement.results(scan)) {
    if (program[result].op == ir::Op::ScanStack) stacks.push_back(result);
    if (program[result].op == ir::Op::ScanCarry)
      final_carries[number_of(program[result])] = planned.plan.places[result];
  }

  cache::Hasher form;
  std::vector<Shape> strides;
  std::vector<int> shared;
  for (std::size_t i = 0; i < body.inputs.size(); ++i) {
    ir::Node input = body.program[body.inputs[i]];
    const ir::Layout& layout = placement.layout(program[scan].inputs[i]);
    const Place operand = planned.plan.places[layout.base] + layout.offset * size_of(input.dtype);
    if (body.feed(i) == ir::Feed::Carried) {
      const Place carry = final_carries[i] ? *final_carries[i] : take_scratch(size_in_bytes(input));
      if (carry.slot != operand.slot || carry.offset != operand.offset)
        at_start_.push_back({.to = {carry}, .from = {operand}, .bytes = size_in_bytes(input)});
      ports_.push_back({carry});
    } else if (body.feed(i) == ir::Feed::Scanned) {
      add_port({.place = operand, .step = layout.strides[0] * size_of(input.dtype)}, input, before_turn_);
    } else {
      input.attrs = ir::attr::Strides{layout.strides};
      add_port({operand}, input, at_start_);
      if (body.guarded && i + 1 == body.inputs.size() && !planned.building.backend.queues_work)
        guard_ = {.place = operand, .step = layout.strides[0] * size_of(input.dtype)};
      if (turns_.length > 1) shared.push_back(static_cast<int>(i));
    }
    form.add_all(strides.emplace_back(input.attrs.as<ir::attr::Strides>().values));
  }
  std::vector<Id> stacked;
  for (const Id stack : stacks) {
    ir::Node row = body.program[stacked.emplace_back(number_of(program[stack]))];
    row.attrs = ir::attr::Strides{ir::dense_strides(row.shape)};
    const Port port{.place = planned.plan.places[stack], .step = turns_.length > 1 ? size_in_bytes(row) : 0};
    add_port(port, row, after_turn_);
    if (guard_) stack_rows_.emplace_back(port, size_in_bytes(row));
  }
  for (Transfer& transfer : after_turn_) std::swap(transfer.to, transfer.from);

  std::shared_ptr<const Built>& built =
      planned.building.turns[form.add(body.id).add_all(stacked).add_all(shared).finish()];
  if (!built)
    built = std::make_shared<const Built>(build(planned.building, turn_program(body, strides, stacked), shared));
  turn_ = built;
  workspace_ = take_scratch(turn_->report.workspace_bytes);
}

void ScanPlan::add_to(CoreReport& report) const {
  report.matmuls += turns_.length * turn_->report.matmuls;
  report.bytes += turn_->report.bytes + turn_->report.instructions * instruction_bytes;
}

Place ScanPlan::take_scratch(std::int64_t bytes) {
  return scratch_ + std::exchange(scratch_bytes_, scratch_bytes_ + round_up(bytes, scratch_alignment));
}

void ScanPlan::add_port(Port port, const ir::Node& input, std::vector<Transfer>& transfers) {
  // The scalar table itself is aligned only to its words.
  const std::int64_t table = port.place.slot == scalars_slot ? sizeof(Bits) : 0;
  if ((table | port.place.offset | port.step) % alignment_ == 0) return ports_.push_back(port);
  const ir::Reach reach = ir::reach_of(input.shape, input.attrs.as<ir::attr::Strides>().values);
  const std::int64_t before = reach.before * size_of(input.dtype);
  const std::int64_t after = reach.after * size_of(input.dtype);
  const Place first = take_scratch(round_up(before, alignment_) + after) + round_up(before, alignment_);
  transfers.push_back({.to = {first + -before}, .from = {port.place + -before, port.step}, .bytes = before + after});
  ports_.push_back({first});
}

void ScanPlan::run(Frame frame, const RunContext& context, Copy copy) const {
  const auto make = [&](const std::vector<Transfer>& transfers, std::int64_t row) {
    for (const auto& [to, from, bytes] : transfers) {
      if (bytes > 0) copy(to.at(frame, row), from.at(frame, row), bytes);
    }
  };
  std::vector<Address> inner(first_input_slot + ports_.size());
  inner[workspace_slot] = workspace_.in(frame);
  make(at_start_, 0);
  for (std::int64_t turn = 0; turn < turns_.length; ++turn) {
    const std::int64_t row = turns_.reverse ? turns_.length - 1 - turn : turn;
    if (guard_ && *pointer_to<const std::int32_t>(guard_->at(frame, row)) == 0) {
      for (const auto& [port, bytes] : stack_rows_)
        std::memset(pointer_to<void>(port.at(frame, row)), 0, static_cast<std::size_t>(bytes));
      continue;
    }
    for (std::size_t i = 0; i < ports_.size(); ++i) inner[first_input_slot + i] = ports_[i].at(frame, row);
    make(before_turn_, row);
    turn_->executable->execute(inner, context);
    make(after_turn_, row);
  }
}

}  // namespace warmfuse::exec
