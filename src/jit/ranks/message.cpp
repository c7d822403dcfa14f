#include "jit/ranks/message.h"

#include <algorithm>
#include <cstring>

#include "jit/ranks/network.h"
#include "support/error.h"

namespace warmfuse::exec::ranks {
namespace {

/// The ranks' bytes in order, of which all give as many.
std::string gather_bytes(const Group& group, const std::string& signature, const std::string& own) {
  std::string all(own.size() * group.members.size(), '\0');
  const Message message{.group = &group, .op = ir::Op::AllGather, .count = std::ssize(own), .signature = signature};
  network::wait(network::start(message, reinterpret_cast<const std::byte*>(own.data()),
                               reinterpret_cast<std::byte*>(all.data())));
  return all;
}

std::string length_of(std::string_view bytes) {
  const std::size_t length = bytes.size();
  return {reinterpret_cast<const char*>(&length), sizeof length};
}

std::size_t take_length(std::string_view& bytes) {
  std::size_t length = 0;
  std::memcpy(&length, bytes.data(), sizeof length);
  bytes.remove_prefix(sizeof length);
  return length;
}

std::string take_field(std::string_view& bytes) {
  const std::size_t length = take_length(bytes);
  std::string field(bytes.substr(0, length));
  bytes.remove_prefix(length);
  return field;
}

}  // namespace

Message message_of(const ir::Program& program, ir::Id exchange) {
  const ir::Op op = program[exchange].op;
  const ir::Node& operand = program[program[exchange].inputs[0]];
  const auto attrs = program[exchange].attrs.as<ir::attr::Ranks>();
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

std::vector<Entries> gather_entries(const Group& group, const std::string& signature, const Entries& own) {
  if (group.size() == 1) return {own};
  std::string packed;
  for (const auto& [name, value] : own)
    packed.append(length_of(name)).append(name).append(length_of(value)).append(value);
  const std::string all_lengths = gather_bytes(group, signature, length_of(packed));
  std::vector<std::size_t> lengths;
  for (std::string_view rest = all_lengths; !rest.empty();) lengths.push_back(take_length(rest));
  packed.resize(std::ranges::max(lengths));
  const std::string all = gather_bytes(group, signature, packed);

  std::vector<Entries> result(lengths.size());
  for (std::size_t rank = 0; rank < lengths.size(); ++rank) {
    for (std::string_view rest = std::string_view(all).substr(rank * packed.size(), lengths[rank]); !rest.empty();) {
      std::string& value = result[rank][take_field(rest)];
      value = take_field(rest);
    }
  }
  return result;
}

}  // namespace warmfuse::exec::ranks
