// Turns one statement into an instruction. Each family of opcodes takes the modifiers that it knows, and any that is
// left over is an error.
#pragma once

#include <initializer_list>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "simulator/ptx/kernel.h"

namespace warmfuse::simulator {

/// What the names in a statement stand for.
class Names {
 public:
  /// A literal, or the address of a variable, gets a slot that holds it.
  virtual Slot slot_of(const Operand& operand, Type type) = 0;
  virtual Slot constant(uint64_t bits) = 0;
  /// The space of the variable so named, or Space::Register.
  virtual Space space_of(const Operand& operand) = 0;
  virtual bool is_predicate(const Operand& operand) = 0;

 protected:
  ~Names() = default;
};

class Decoder {
 public:
  Decoder(const Statement& statement, Names& names);

  bool take(std::string_view modifier);
  /// The position in `choices` of the first that is present, or -1.
  int take_one_of(std::initializer_list<std::string_view> choices);
  /// The same, where one must be present.
  int require_one_of(std::initializer_list<std::string_view> choices);
  void require(std::string_view modifier) { require_one_of({modifier}); }
  Type take_type();
  Space take_space();
  bool has_float_type() const;

  size_t operand_count() const { return statement_.operands.size(); }
  const Operand& operand(size_t index);
  /// The elements of a vector or of a pair, or the operand alone.
  std::span<const Operand> elements(size_t index);
  Slot slot(const Operand& operand, Type type = {}) { return names_.slot_of(operand, type); }
  Slot slot(size_t index, Type type = {}) { return slot(operand(index), type); }
  Names& names() { return names_; }

  /// Takes operand 0 as the result and the next `sources` as the inputs.
  void compute(Handler handler, int sources, Type type);

  [[noreturn]] void reject(std::string_view reason) const;
  /// Rejects modifiers and operands that nothing took.
  void finish() const;

  std::string_view opcode;
  Instruction instruction;

 private:
  const Statement& statement_;
  Names& names_;
  std::vector<std::string_view> modifiers_;
  size_t operands_taken_ = 0;
};

// Each returns whether the opcode is one of its family.
bool decode_integer(Decoder& decoder);
bool decode_float(Decoder& decoder);
bool decode_memory(Decoder& decoder);
bool decode_collective(Decoder& decoder);

/// Sets `in[index]`, `offset` and, where the base names a variable, `space`, from an operand in brackets.
void decode_address(Decoder& decoder, size_t operand, size_t index);
/// The handler for an operand written `!p`.
void negate_predicate(Warp& warp, const Instruction& instruction, Lanes lanes);

}  // namespace warmfuse::simulator
