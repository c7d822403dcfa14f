#include <algorithm>

#include "ir/check.h"
#include "ir/queries.h"
#include "jit/cpu/argsort.h"
#include "jit/cpu/dispatch.h"
#include "jit/cpu/instructions.h"
#include "jit/cpu/thread_pool.h"
#include "support/arithmetic.h"

namespace warmfuse::exec::cpu {
namespace {

using ir::Op;

template <class T>
void cumsum(const T* from, T* to, std::int64_t length, std::int64_t stride) {
  Accumulator<T> sum = 0;
  for (std::int64_t i = 0; i < length * stride; i += stride) {
    sum += static_cast<Accumulator<T>>(from[i]);
    to[i] = static_cast<T>(sum);
  }
}

class HostInstruction final : public Instruction {
 public:
  HostInstruction(const Context& context, ir::Id id)
      : node_(context.program[id]),
        operand_dtype_(context.program[node_.inputs[0]].dtype),
        from_(context.place_of(context.schedule.placement.layout(node_.inputs[0]))),
        to_(context.places[id]),
        sorted_(node_.op == Op::Argsort ? context.positions_read.at(id) : 0) {}

  void run(Frame frame) const override {
    if (node_.op == Op::Check)
      return check(pointer_to<std::int64_t>(from_.in(frame)), pointer_to<std::int64_t>(to_.in(frame)));
    with_wide_type(operand_dtype_, [&]<class T>(T) { along_axis(pointer_to<T>(from_.in(frame)), to_.in(frame)); });
  }

 private:
  void check(const std::int64_t* from, std::int64_t* to) const {
    const auto rule = node_.attrs.as<ir::attr::Check>();
    const bool of_index = rule.kind == ir::attr::Check::Kind::Index;
    for (std::int64_t i = 0, count = node_.shape.numel(); i < count; ++i) {
      to[i] = from[i];
      const bool plainly_good = of_index ? to[i] >= 0 && to[i] < rule.bound : to[i] != 0;
      if (!plainly_good) ir::check_element(rule, to[i]);
    }
  }

  template <class T>
  void along_axis(const T* from, Address to) const {
    const std::int64_t axis =
        node_.op == Op::Cumsum ? node_.attrs.as<ir::attr::Axis>().axis : node_.attrs.as<ir::attr::Sort>().axis;
    const std::int64_t length = node_.shape[axis];
    const std::int64_t stride = node_.shape.product(axis + 1, node_.shape.size());
    const std::int64_t lines = node_.shape.numel() / length;
    const std::int64_t lines_per_task = divide_up(8192, length);
    parallel_for(divide_up(lines, lines_per_task), [&](std::int64_t task) {
      for (std::int64_t line = task * lines_per_task; line < std::min(lines, (task + 1) * lines_per_task); ++line) {
        const std::int64_t first = line / stride * length * stride + line % stride;
        if (node_.op == Op::Cumsum) {
          cumsum(from + first, pointer_to<T>(to) + first, length, stride);
        } else {
          argsort(from + first, pointer_to<std::int64_t>(to) + first, length, stride,
                  node_.attrs.as<ir::attr::Sort>().descending, sorted_);
        }
      }
    });
  }

  ir::Node node_;
  DType operand_dtype_;
  Place from_;
  Place to_;
  std::int64_t sorted_;  ///< Of each line of an Argsort.
};

}  // namespace

PositionsRead find_positions_read(const ir::Program& program) {
  PositionsRead counts;
  const auto note_read = [&](ir::Id id, const ir::Node* reader) {
    if (program[id].op != Op::Argsort) return;
    const std::int64_t axis = program[id].attrs.as<ir::attr::Sort>().axis;
    std::int64_t end = program[id].shape[axis];
    if (reader != nullptr && reader->op == Op::Slice) {
      const auto slice = reader->attrs.as<ir::attr::Slice>();
      if (slice.axis == axis && slice.step == 1) end = slice.start + reader->shape[axis];
    }
    counts[id] = std::max(counts[id], end);
  };
  for (ir::Id id = 0; id < program.size(); ++id) {
    if (program[id].op == Op::Argsort) counts[id] = 0;
    for (const ir::Id input : program[id].inputs) note_read(input, &program[id]);
  }
  for (const ir::Id result : result_nodes(program)) note_read(result, nullptr);
  return counts;
}

std::unique_ptr<Instruction> host_instruction(const Context& context, ir::Id id) {
  return std::make_unique<HostInstruction>(context, id);
}

}  // namespace warmfuse::exec::cpu
