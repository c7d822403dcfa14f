// PTX text as a tree, with no meaning attached yet.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace warmfuse::simulator {

enum class Space : uint8_t { Generic, Global, Const, Shared, Local, Param, Register };

struct Type {
  enum Kind : uint8_t { Bits, Unsigned, Signed, Float, BFloat, Predicate };
  Kind kind = Bits;
  int bits = 64;
  int count = 1;  ///< 2 for the packed pairs.

  bool is_float() const { return kind == Float || kind == BFloat; }
};

std::optional<Type> type_named(std::string_view name);
std::optional<Space> space_named(std::string_view name);
/// The bits of a literal, read as a value of the type.
uint64_t literal_bits(std::string_view text, Type type);

struct Operand {
  enum Kind : uint8_t { Name, Literal, Address, List, Pair };
  Kind kind = Name;
  std::string text;
  bool negated = false;
  int64_t offset = 0;             ///< Added to a name or an address.
  std::vector<Operand> elements;  ///< An address has one, its base.
};

struct Declaration {
  Space space = Space::Register;
  Type type;
  std::string name;
  size_t alignment = 0;
  size_t bytes = 0;
  int registers = 0;  ///< The n of %r<n>.
  bool is_extern = false;
  std::vector<uint64_t> values;
};

struct Statement {
  enum Kind : uint8_t { Instruction, Label, Targets, Declare, Block };
  Kind kind = Instruction;
  int line = 0;
  std::string name;  ///< The opcode with its modifiers, or the label.
  std::optional<Operand> guard;
  std::vector<Operand> operands;
  std::vector<Declaration> declarations;
  std::vector<Statement> body;
};

struct FunctionSyntax {
  std::string name;
  bool is_entry = false;
  std::vector<Declaration> results;
  std::vector<Declaration> parameters;
  int max_threads = 1024;
  std::vector<Statement> body;
};

struct ModuleSyntax {
  int architecture = 0;
  std::vector<Declaration> variables;
  std::vector<FunctionSyntax> functions;
};

/// Fails with CUDA_ERROR_INVALID_PTX on anything that it does not know.
ModuleSyntax parse_ptx(std::string_view text);

}  // namespace warmfuse::simulator
