#include "jit/cpu/exchange_instruction.h"

#include <cstring>
#include <map>

#include "jit/cpu/instructions.h"
#include "jit/ranks/network.h"

namespace warmfuse::exec::cpu {
namespace {

/// By the exchange's node in the core that this thread is running.
thread_local std::map<ir::Id, ranks::network::Pending> under_way;

class StartInstruction final : public Instruction {
 public:
  StartInstruction(const Context& context, ir::Id id)
      : id_(id),
        message_(ranks::message_of(context.program, id)),
        from_(context.place_of(context.schedule.placement.layout(context.program[id].inputs[0]))),
        to_(context.places[id]) {}

  void run(Frame frame) const override {
    const auto* const from = pointer_to<const std::byte>(from_.in(frame));
    auto* const to = pointer_to<std::byte>(to_.in(frame));
    if (message_.group->size() == 1) {
      std::memmove(to, from, static_cast<std::size_t>(message_.bytes()));
    } else if (ranks::network::Pending pending = ranks::network::start(message_, from, to)) {
      under_way[id_] = std::move(pending);
    } else {
      std::memset(to, 0, static_cast<std::size_t>(size_of(message_.dtype)));  // A send's result.
    }
  }

 private:
  ir::Id id_;
  ranks::Message message_;
  Place from_;
  Place to_;
};

class AwaitInstruction final : public Instruction {
 public:
  explicit AwaitInstruction(ir::Id exchange) : exchange_(exchange) {}

  void run(Frame /*frame*/) const override {
    if (const auto entry = under_way.extract(exchange_)) ranks::network::wait(entry.mapped());
  }

 private:
  ir::Id exchange_;
};

}  // namespace

std::unique_ptr<Instruction> collective_instruction(const Context& context, ir::Id id) {
  const ir::Node& node = context.program[id];
  if (node.op == ir::Op::Await) return std::make_unique<AwaitInstruction>(node.inputs[0]);
  return std::make_unique<StartInstruction>(context, id);
}

void finish_exchanges() {
  for (const auto& [id, pending] : under_way) ranks::network::wait(pending);
  under_way.clear();
}

}  // namespace warmfuse::exec::cpu
