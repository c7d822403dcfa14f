#include "jit/ranks/message.h"

#include "ir/collective.h"
#include "jit/ranks/network.h"
#include "support/error.h"

namespace warmfuse::exec::ranks {

Message message_of(const ir::Program& program, ir::Id exchange) {
  const ir::Op op = program[exchange].op;
  const ir::Node& operand = program[program[exchange].inputs[0]];
  const ir::Ranks attrs = ir::Ranks::of(program[exchange]);
  Message message{.group = &group(static_cast<int>(attrs.group)),
                  .op = op,
                  .peer = static_cast<int>(attrs.peer),
                  .dtype = operand.dtype,
                  .count = operand.shape.numel(),
                  .signature = {}};
  const std::string_view name = op == ir::Op::FromRoot ? "broadcast" : message.is_transfer() ? "send" : info(op).name;
  message.signature = fmt::format("{} of {}{}", name, operand.dtype, operand.shape);
  if (op == ir::Op::FromRoot) message.signature += fmt::format(" from rank {}", message.group->members[message.peer]);
  if (attrs.label != 0) message.signature += fmt::format(" ({})", ir::text_of(attrs.label));
  return message;
}

std::string describe(const Message& message) {
  if (!message.is_transfer()) return fmt::format("{} among {}", message.signature, to_string(*message.group));
  const int peer = message.group->members[message.peer];
  return message.op == ir::Op::Send ? fmt::format("{} to rank {}", message.signature, peer)
                                    : fmt::format("recv of rank {}'s {}", peer, message.signature);
}

void agree(Message message) { exchange_bytes(std::move(message), {}); }

void exchange_bytes(Message message, std::span<std::byte> bytes) {
  if (message.group->size() == 1) return;
  message.dtype = DType::UInt8;
  message.count = std::ssize(bytes);
  if (const network::Pending pending = network::start(std::move(message), bytes.data(), bytes.data()))
    network::wait(pending);
}

}  // namespace warmfuse::exec::ranks
