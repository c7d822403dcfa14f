// Resolves names and control flow. A call is replaced by the callee's body, whose parameters become local variables,
// so that running needs no stack and lanes meet again in the order of the code.
#include "simulator/ptx/kernel.h"

#include <algorithm>
#include <deque>
#include <ranges>
#include <unordered_map>
#include <utility>

#include "simulator/fault.h"
#include "simulator/ptx/decoder.h"

namespace warmfuse::simulator {
namespace {

constexpr int max_call_depth = 16;

struct Symbol {
  enum Kind : uint8_t { Register, Memory, Label };
  Kind kind = Register;
  Space space = Space::Register;
  uint64_t value = 0;  ///< A slot, an address, or a position in the kernel's targets.
  int count = 1;       ///< The number of labels in a table.
  bool is_predicate = false;
};

struct Scope {
  std::unordered_map<std::string, Symbol> symbols;
  std::unordered_map<std::string, const Declaration*> register_ranges;
};

class KernelBuilder final : public Names {
 public:
  KernelBuilder(const ModuleSyntax& module, const std::map<std::string, uint64_t>& globals)
      : module_(module), globals_(globals) {}

  Kernel build(const FunctionSyntax& entry) {
    kernel_.name = entry.name;
    kernel_.max_threads = entry.max_threads;
    kernel_.constants[0] = zero_slot;
    for (Slot i = 0; i < special_registers.size(); ++i) {
      module_scope_.symbols[special_registers[i]] = {Symbol::Register, Space::Register, i};
    }
    module_scope_.symbols["_"] = {Symbol::Register, Space::Register, sink_slot};

    Scope scope;
    size_t end = 0;
    for (const Declaration& parameter : entry.parameters) {
      const size_t offset = (end + parameter.alignment - 1) / parameter.alignment * parameter.alignment;
      kernel_.parameters.push_back({offset, parameter.bytes});
      end = offset + parameter.bytes;
      scope.symbols[parameter.name] = add_variable(parameter, Space::Param);
    }
    inline_function(entry, std::move(scope));
    Instruction exit;
    exit.flow = Flow::Exit;
    kernel_.code.push_back(exit);
    for (const auto& [copy, original] : table_entries_) kernel_.targets[copy] = kernel_.targets[original];
    return std::move(kernel_);
  }

  int line() const { return line_; }

  Slot slot_of(const Operand& operand, Type type) override {
    if (operand.kind == Operand::Literal) return constant(literal_bits(operand.text, type));
    const Symbol symbol = lookup(operand);
    if (symbol.kind == Symbol::Memory) return constant(symbol.value + operand.offset);
    if (symbol.kind == Symbol::Label || operand.offset != 0)
      fail(CUDA_ERROR_INVALID_PTX, "{} is no value", operand.text);
    if (!operand.negated) return static_cast<Slot>(symbol.value);
    Instruction negation;
    negation.run = negate_predicate;
    negation.in[0] = static_cast<Slot>(symbol.value);
    negation.out[0] = kernel_.slots++;
    kernel_.code.push_back(negation);
    return negation.out[0];
  }

  Slot constant(uint64_t bits) override {
    const auto [entry, is_new] = kernel_.constants.try_emplace(bits, kernel_.slots);
    if (is_new) ++kernel_.slots;
    return entry->second;
  }

  Space space_of(const Operand& operand) override {
    return operand.kind == Operand::Name ? lookup(operand).space : Space::Register;
  }

  bool is_predicate(const Operand& operand) override {
    return operand.kind == Operand::Name && lookup(operand).is_predicate;
  }

 private:
  struct Frame {
    std::deque<Scope> scopes;
    uint64_t return_label;
    bool is_entry;
  };

  Symbol new_register(const Declaration& declaration) {
    return {Symbol::Register, Space::Register, kernel_.slots++, 1, declaration.type.kind == Type::Predicate};
  }

  Symbol add_variable(const Declaration& declaration, Space space) {
    const size_t window = kernel_.variables.size() + 1;
    if (window >> (32 - Variable::window_bits) || declaration.bytes >> (Variable::window_bits - 1)) {
      fail(CUDA_ERROR_INVALID_PTX, "no room for the variable {}", declaration.name);
    }
    // As aligned as it was declared, and no more.
    const auto address = static_cast<uint32_t>((window << Variable::window_bits) + 4096 + declaration.alignment);
    kernel_.variables.push_back({declaration.name, space, address, declaration.bytes, declaration.is_extern});
    if (space == Space::Shared) kernel_.static_shared_bytes += declaration.bytes;
    if (declaration.space == Space::Local) kernel_.local_bytes += declaration.bytes;
    return {Symbol::Memory, space, address};
  }

  /// All dynamic shared arrays are one, and a function's static ones are the same at each of its calls.
  Symbol shared_variable(const Declaration& declaration) {
    const auto [entry, is_new] = shared_.try_emplace(declaration.is_extern ? nullptr : &declaration);
    if (is_new) {
      Declaration placed = declaration;
      if (placed.is_extern) placed.alignment = std::max<size_t>(placed.alignment, 16);
      entry->second = add_variable(placed, Space::Shared);
    }
    return entry->second;
  }

  Symbol lookup(const Operand& operand) {
    if (operand.kind != Operand::Name) fail(CUDA_ERROR_INVALID_PTX, "expected a name or a literal");
    const std::string& name = operand.text;
    const size_t digits = name.find_last_not_of("0123456789") + 1;
    for (Scope& scope : std::views::reverse(frames_.back().scopes)) {
      if (const auto found = scope.symbols.find(name); found != scope.symbols.end()) return found->second;
      const auto range = scope.register_ranges.find(name.substr(0, digits));
      if (range != scope.register_ranges.end() && digits < name.size() &&
          std::stoi(name.substr(digits)) < range->second->registers) {
        return scope.symbols[name] = new_register(*range->second);
      }
    }
    if (const auto found = module_scope_.symbols.find(name); found != module_scope_.symbols.end()) return found->second;
    for (const Declaration& variable : module_.variables) {
      if (variable.name != name) continue;
      if (variable.space == Space::Shared) return shared_variable(variable);
      return {Symbol::Memory, variable.space, globals_.at(name)};
    }
    fail(CUDA_ERROR_INVALID_PTX, "unknown name {}", name);
  }

  Symbol label(const Operand& operand) {
    const Symbol symbol = lookup(operand);
    if (symbol.kind != Symbol::Label) fail(CUDA_ERROR_INVALID_PTX, "{} is no label", operand.text);
    return symbol;
  }

  Symbol new_labels(size_t count) {
    kernel_.targets.resize(kernel_.targets.size() + count);
    return {Symbol::Label, Space::Register, kernel_.targets.size() - count, static_cast<int>(count)};
  }
  void place(uint64_t target) { kernel_.targets[target] = static_cast<uint32_t>(kernel_.code.size()); }

  void declare(const Declaration& declaration, Scope& scope) {
    if (declaration.registers > 0) {
      scope.register_ranges[declaration.name] = &declaration;
    } else if (declaration.space == Space::Register) {
      scope.symbols[declaration.name] = new_register(declaration);
    } else if (declaration.space == Space::Shared) {
      scope.symbols[declaration.name] = shared_variable(declaration);
    } else if (declaration.space == Space::Local || declaration.space == Space::Param) {
      scope.symbols[declaration.name] = add_variable(declaration, Space::Local);
    } else {
      fail(CUDA_ERROR_INVALID_PTX, "{} must be declared outside functions", declaration.name);
    }
  }

  void inline_function(const FunctionSyntax& function, Scope parameters) {
    if (frames_.size() == max_call_depth) fail(CUDA_ERROR_INVALID_PTX, "{} is recursive", function.name);
    frames_.push_back({{std::move(parameters)}, new_labels(1).value, function.is_entry});
    add_block(function.body);
    place(frames_.back().return_label);
    frames_.pop_back();
  }

  void add_block(const std::vector<Statement>& body) {
    Scope& scope = frames_.back().scopes.emplace_back();
    for (const Statement& statement : body) {
      if (statement.kind == Statement::Label) scope.symbols[statement.name] = new_labels(1);
      if (statement.kind == Statement::Targets) scope.symbols[statement.name] = new_labels(statement.operands.size());
    }
    for (const Statement& statement : body) {
      line_ = statement.line;
      switch (statement.kind) {
        case Statement::Instruction: add_instruction(statement); break;
        case Statement::Label: place(scope.symbols[statement.name].value); break;
        case Statement::Block: add_block(statement.body); break;
        case Statement::Declare:
          for (const Declaration& declaration : statement.declarations) declare(declaration, scope);
          break;
        case Statement::Targets:
          for (size_t i = 0; i < statement.operands.size(); ++i) {
            table_entries_.emplace_back(scope.symbols[statement.name].value + i, label(statement.operands[i]).value);
          }
          break;
      }
    }
    frames_.back().scopes.pop_back();
  }

  static void branch(Instruction& instruction, uint64_t target, int count = 1) {
    instruction.flow = Flow::Branch;
    instruction.mode = static_cast<int>(target);
    instruction.count = count;
  }

  /// Makes the lanes that fail the guard jump to a new label, which the caller places.
  uint64_t skip_unless_guard(Instruction& guarded) {
    const uint64_t after = new_labels(1).value;
    if (guarded.guard != 0) {
      Instruction skip;
      skip.guard = std::exchange(guarded.guard, 0);
      skip.guard_value = !guarded.guard_value;
      branch(skip, after);
      kernel_.code.push_back(skip);
    }
    return after;
  }

  void add_call(Decoder& decoder) {
    size_t next = 0;
    const auto results =
        decoder.operand(0).kind == Operand::List ? decoder.elements(next++) : std::span<const Operand>();
    const std::string& name = decoder.operand(next++).text;
    const auto arguments = next < decoder.operand_count() ? decoder.elements(next) : std::span<const Operand>();
    decoder.finish();
    const auto callee = std::find_if(module_.functions.begin(), module_.functions.end(),
                                     [&](const FunctionSyntax& function) { return function.name == name; });
    if (callee == module_.functions.end()) decoder.reject(name + " has no body in this module");
    if (results.size() != callee->results.size() || arguments.size() != callee->parameters.size()) {
      decoder.reject("the arguments do not match " + name);
    }
    Scope scope;
    for (size_t i = 0; i < results.size(); ++i) scope.symbols[callee->results[i].name] = lookup(results[i]);
    for (size_t i = 0; i < arguments.size(); ++i) scope.symbols[callee->parameters[i].name] = lookup(arguments[i]);
    const uint64_t after = skip_unless_guard(decoder.instruction);
    inline_function(*callee, std::move(scope));
    place(after);
  }

  bool decode_control(Decoder& decoder) {
    Instruction& instruction = decoder.instruction;
    if (decoder.opcode == "bra") {
      branch(instruction, label(decoder.operand(0)).value);
    } else if (decoder.opcode == "brx") {
      decoder.require("idx");
      const Symbol table = label(decoder.operand(1));
      branch(instruction, table.value, table.count);
      instruction.in[0] = decoder.slot(0);
    } else if (decoder.opcode == "ret" && !frames_.back().is_entry) {
      branch(instruction, frames_.back().return_label);
    } else if (decoder.opcode == "ret" || decoder.opcode == "exit") {
      instruction.flow = Flow::Exit;
    } else if (decoder.opcode == "trap") {
      instruction.run = [](Warp&, const Instruction&, Lanes) { fail(CUDA_ERROR_LAUNCH_FAILED, "trap"); };
    } else {
      return false;
    }
    decoder.take("uni");
    return true;
  }

  void add_instruction(const Statement& statement) {
    Decoder decoder(statement, *this);
    Instruction& instruction = decoder.instruction;
    if (statement.guard) {
      instruction.guard = static_cast<Slot>(lookup(*statement.guard).value);
      instruction.guard_value = !statement.guard->negated;
    }
    if (decoder.opcode == "call") {
      decoder.take("uni");
      add_call(decoder);
      return;
    }
    if (!decode_control(decoder) && !decode_memory(decoder) && !decode_collective(decoder) && !decode_float(decoder) &&
        !decode_integer(decoder)) {
      decoder.reject("unknown opcode");
    }
    decoder.finish();
    if (instruction.flow == Flow::Collective || instruction.flow == Flow::Barrier) {
      const uint64_t after = skip_unless_guard(instruction);
      kernel_.code.push_back(instruction);
      place(after);
    } else {
      kernel_.code.push_back(instruction);
    }
  }

  const ModuleSyntax& module_;
  const std::map<std::string, uint64_t>& globals_;
  Kernel kernel_;
  Scope module_scope_;
  std::deque<Frame> frames_;
  std::map<const Declaration*, Symbol> shared_;
  std::vector<std::pair<uint64_t, uint64_t>> table_entries_;
  int line_ = 0;
};

}  // namespace

Kernel decode_kernel(const ModuleSyntax& module, const FunctionSyntax& entry,
                     const std::map<std::string, uint64_t>& globals) {
  KernelBuilder builder(module, globals);
  try {
    return builder.build(entry);
  } catch (const Fault& fault) {
    fail(fault.code, "kernel {}, PTX line {}: {}", entry.name, builder.line(), fault.what());
  }
}

}  // namespace warmfuse::simulator
