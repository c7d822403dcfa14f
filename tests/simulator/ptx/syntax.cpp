#include "simulator/ptx/syntax.h"

#include <algorithm>
#include <bit>
#include <cctype>

#include "simulator/fault.h"

namespace warmfuse::simulator {
namespace {

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool in_word(char c) {
  return std::isalnum(static_cast<unsigned char>(c)) || c == '_' || c == '$' || c == '%' || c == '.';
}

class Parser {
 public:
  explicit Parser(std::string_view text) : text_(text) { next(); }

  ModuleSyntax module() {
    ModuleSyntax result;
    while (!token_.empty()) {
      if (accept(".version") || accept(".address_size")) {
        next();
      } else if (accept(".target")) {
        if (!token_.starts_with("sm_")) unexpected();
        result.architecture = std::stoi(std::string(next().substr(3)));
      } else if (token_ == ".file" || token_ == ".section") {
        skip_debug_directive();
      } else if (!accept(".visible") && !accept(".weak")) {
        const bool is_extern = accept(".extern");
        if (token_ == ".entry" || token_ == ".func") {
          function(result);
        } else {
          result.variables.push_back(declarator(specifiers()));
          result.variables.back().is_extern = is_extern;
          expect(";");
        }
      }
    }
    return result;
  }

 private:
  void skip_blanks() {
    while (at_ < text_.size()) {
      const std::string_view rest = text_.substr(at_);
      size_t length = std::isspace(static_cast<unsigned char>(rest[0])) ? 1 : 0;
      if (rest.starts_with("//")) length = std::min(rest.find('\n'), rest.size());
      if (rest.starts_with("/*")) length = std::min(rest.find("*/"), rest.size() - 2) + 2;
      if (length == 0) return;
      line_ += static_cast<int>(std::count(rest.begin(), rest.begin() + length, '\n'));
      at_ += length;
    }
  }

  /// Moves on, and returns the token that was current.
  std::string_view next() {
    const std::string_view current = token_;
    skip_blanks();
    const size_t start = at_;
    while (at_ < text_.size() && (in_word(text_[at_]) || text_.substr(at_, 2) == "::"))
      at_ += text_[at_] == ':' ? 2 : 1;
    if (at_ == start && at_ < text_.size()) {
      at_ = text_[at_] == '"' ? std::min(text_.find('"', at_ + 1), text_.size() - 1) + 1 : at_ + 1;
    }
    token_ = text_.substr(start, at_ - start);
    return current;
  }

  [[noreturn]] void unexpected() const { fail(CUDA_ERROR_INVALID_PTX, "PTX line {}: unexpected '{}'", line_, token_); }
  bool accept(std::string_view token) { return token_ == token && (next(), true); }
  void expect(std::string_view token) {
    if (!accept(token)) unexpected();
  }
  std::string word() {
    if (token_.empty() || !in_word(token_[0])) unexpected();
    return std::string(next());
  }
  std::string literal() {
    const std::string sign = accept("-") ? "-" : "";
    if (token_.empty() || !is_digit(token_[0])) unexpected();
    return sign + word();
  }
  int64_t integer() { return static_cast<int64_t>(literal_bits(literal(), Type{})); }

  void skip_debug_directive() {
    const int line = line_;
    const bool has_body = token_ == ".section";
    while (!token_.empty() && (has_body ? token_ != "}" : line_ == line)) next();
    if (has_body) expect("}");
  }

  Declaration specifiers() {
    Declaration result;
    const auto space = token_.starts_with('.') ? space_named(token_.substr(1)) : std::nullopt;
    if (!space) unexpected();
    result.space = *space;
    next();
    if (accept(".align")) result.alignment = integer();
    const auto type = token_.starts_with('.') ? type_named(token_.substr(1)) : std::nullopt;
    if (!type) unexpected();
    result.type = *type;
    next();
    // What a pointer parameter points to has no bearing on the parameter.
    if (accept(".ptr")) {
      accept(".global");
      if (accept(".align")) integer();
    }
    result.bytes = type->bits * type->count / 8;
    result.alignment = std::max(result.alignment, result.bytes);
    return result;
  }

  Declaration declarator(Declaration result) {
    result.name = word();
    if (accept("<")) {
      result.registers = static_cast<int>(integer());
      expect(">");
    }
    while (accept("[")) {
      result.bytes *= token_ == "]" ? 0 : integer();
      expect("]");
    }
    if (accept("=")) {
      const bool is_list = accept("{");
      do {
        result.values.push_back(literal_bits(literal(), result.type));
      } while (is_list && accept(","));
      if (is_list) expect("}");
    }
    return result;
  }

  std::vector<Declaration> parameters() {
    std::vector<Declaration> result;
    if (!accept("(")) return result;
    while (!accept(")")) {
      if (!result.empty()) expect(",");
      result.push_back(declarator(specifiers()));
    }
    return result;
  }

  void function(ModuleSyntax& module) {
    FunctionSyntax result;
    result.is_entry = next() == ".entry";
    result.results = parameters();
    result.name = word();
    result.parameters = parameters();
    while (token_.starts_with('.')) {
      if (accept(".maxntid")) {
        result.max_threads = static_cast<int>(integer());
        while (accept(",")) result.max_threads *= static_cast<int>(integer());
      } else if (accept(".minnctapersm") || accept(".maxnreg")) {
        integer();
      } else {
        expect(".noreturn");
      }
    }
    if (accept(";")) return;
    result.body = block();
    module.functions.push_back(std::move(result));
  }

  std::vector<Statement> block() {
    std::vector<Statement> result;
    expect("{");
    while (!accept("}")) {
      if (token_ == ".loc") {
        skip_debug_directive();
      } else if (accept(".pragma")) {
        next();
      } else if (!accept(";")) {
        result.push_back(statement());
      }
    }
    return result;
  }

  Statement statement() {
    Statement result;
    result.line = line_;
    if (token_ == "{") {
      result.kind = Statement::Block;
      result.body = block();
      return result;
    }
    if (token_.starts_with('.')) {
      result.kind = Statement::Declare;
      const Declaration common = specifiers();
      do {
        result.declarations.push_back(declarator(common));
      } while (accept(","));
    } else {
      if (accept("@")) result.guard = operand();
      result.name = word();
      if (accept(":")) {
        result.kind = accept(".branchtargets") ? Statement::Targets : Statement::Label;
        if (result.kind == Statement::Label) return result;
      }
      result.operands = operands(";");
      return result;
    }
    expect(";");
    return result;
  }

  std::vector<Operand> operands(std::string_view end) {
    std::vector<Operand> result;
    while (!accept(end)) {
      if (!result.empty()) expect(",");
      result.push_back(operand());
    }
    return result;
  }

  Operand operand() {
    Operand result;
    if (token_ == "{" || token_ == "(") {
      result.kind = Operand::List;
      result.elements = operands(next() == "{" ? "}" : ")");
    } else if (accept("[")) {
      result.kind = Operand::Address;
      result.elements = {operand()};
      std::swap(result.offset, result.elements[0].offset);
      expect("]");
    } else if (token_ == "-" || (!token_.empty() && is_digit(token_[0]))) {
      result.kind = Operand::Literal;
      result.text = literal();
    } else {
      result.negated = accept("!");
      result.text = word();
      if (accept("+")) result.offset = integer();
      if (accept("|")) {
        Operand pair;
        pair.kind = Operand::Pair;
        pair.elements = {result, operand()};
        return pair;
      }
    }
    return result;
  }

  std::string_view text_;
  std::string_view token_;
  size_t at_ = 0;
  int line_ = 1;
};

}  // namespace

ModuleSyntax parse_ptx(std::string_view text) { return Parser(text).module(); }

std::optional<Type> type_named(std::string_view name) {
  if (name == "pred") return Type{Type::Predicate, 1};
  if (name == "bf16" || name == "bf16x2") return Type{Type::BFloat, 16, name == "bf16" ? 1 : 2};
  if (name == "f16x2") return Type{Type::Float, 16, 2};
  const size_t kind = name.empty() ? std::string_view::npos : std::string_view("busf").find(name[0]);
  if (kind == std::string_view::npos || name == "f8") return std::nullopt;
  const std::string_view width = name.substr(1);
  const int bits = width == "8" ? 8 : width == "16" ? 16 : width == "32" ? 32 : width == "64" ? 64 : 0;
  if (bits == 0) return std::nullopt;
  return Type{static_cast<Type::Kind>(kind), bits};
}

std::optional<Space> space_named(std::string_view name) {
  if (name == "global") return Space::Global;
  if (name == "const") return Space::Const;
  if (name == "shared" || name == "shared::cta") return Space::Shared;
  if (name == "local") return Space::Local;
  if (name == "param") return Space::Param;
  if (name == "reg") return Space::Register;
  return std::nullopt;
}

uint64_t literal_bits(std::string_view text, Type type) {
  const std::string digits(text.ends_with('U') ? text.substr(0, text.size() - 1) : text);
  const char form = digits.size() > 2 && digits[0] == '0' ? static_cast<char>(std::tolower(digits[1])) : '\0';
  char* end = nullptr;
  uint64_t bits = 0;
  std::optional<double> real;
  if (form == 'f' || form == 'd') {
    bits = std::strtoull(digits.c_str() + 2, &end, 16);
    if (type.kind == Type::Float && form == 'f' && type.bits == 64)
      real = std::bit_cast<float>(static_cast<uint32_t>(bits));
    if (type.kind == Type::Float && form == 'd' && type.bits == 32) real = std::bit_cast<double>(bits);
  } else if (type.kind == Type::Float && type.bits >= 32) {
    real = std::strtod(digits.c_str(), &end);
  } else {
    bits = std::strtoull(digits.c_str(), &end, 0);
  }
  if (*end != '\0') fail(CUDA_ERROR_INVALID_PTX, "unknown literal '{}'", text);
  if (!real) return bits;
  return type.bits == 32 ? std::bit_cast<uint32_t>(static_cast<float>(*real)) : std::bit_cast<uint64_t>(*real);
}

}  // namespace warmfuse::simulator
