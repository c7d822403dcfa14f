#include "simulator/ptx/decoder.h"

#include <algorithm>

#include "simulator/fault.h"

namespace warmfuse::simulator {

Decoder::Decoder(const Statement& statement, Names& names) : statement_(statement), names_(names) {
  std::string_view rest = statement.name;
  opcode = rest.substr(0, rest.find('.'));
  for (rest.remove_prefix(opcode.size()); !rest.empty(); rest.remove_prefix(modifiers_.back().size() + 1)) {
    modifiers_.push_back(rest.substr(1, rest.find('.', 1) - 1));
  }
  instruction.line = statement.line;
}

bool Decoder::take(std::string_view modifier) {
  const auto found = std::find(modifiers_.begin(), modifiers_.end(), modifier);
  if (found == modifiers_.end()) return false;
  modifiers_.erase(found);
  return true;
}

int Decoder::take_one_of(std::initializer_list<std::string_view> choices) {
  int position = 0;
  for (const std::string_view choice : choices) {
    if (take(choice)) return position;
    ++position;
  }
  return -1;
}

int Decoder::require_one_of(std::initializer_list<std::string_view> choices) {
  const int position = take_one_of(choices);
  if (position < 0) reject(fmt::format("expected a modifier such as .{}", *choices.begin()));
  return position;
}

Type Decoder::take_type() {
  for (const std::string_view modifier : modifiers_) {
    if (const auto type = type_named(modifier)) return take(modifier), *type;
  }
  reject("expected a known type");
}

Space Decoder::take_space() {
  for (const std::string_view modifier : modifiers_) {
    if (const auto space = space_named(modifier)) return take(modifier), *space;
  }
  return Space::Generic;
}

bool Decoder::has_float_type() const {
  return std::any_of(modifiers_.begin(), modifiers_.end(),
                     [](std::string_view modifier) { return type_named(modifier).value_or(Type{}).is_float(); });
}

const Operand& Decoder::operand(size_t index) {
  if (index >= operand_count()) reject("too few operands");
  operands_taken_ = std::max(operands_taken_, index + 1);
  return statement_.operands[index];
}

std::span<const Operand> Decoder::elements(size_t index) {
  const Operand& whole = operand(index);
  if (whole.kind == Operand::List || whole.kind == Operand::Pair) return whole.elements;
  return {&whole, 1};
}

void Decoder::compute(Handler handler, int sources, Type type) {
  instruction.run = handler;
  instruction.out[0] = slot(0);
  for (int i = 0; i < sources; ++i) instruction.in[i] = slot(i + 1, type);
}

void Decoder::reject(std::string_view reason) const { fail(CUDA_ERROR_INVALID_PTX, "{}: {}", statement_.name, reason); }

void Decoder::finish() const {
  if (!modifiers_.empty()) reject(fmt::format("unknown modifier .{}", modifiers_[0]));
  if (operands_taken_ < operand_count()) reject("too many operands");
}

}  // namespace warmfuse::simulator
