// Floating-point arithmetic, conversions and comparisons. The approximate instructions are computed by the host's
// library, which is more exact than a device.
#include <algorithm>
#include <cfenv>
#include <cmath>
#include <limits>
#include <map>
#include <utility>

#include "simulator/halves.h"
#include "simulator/ptx/decoder.h"
#include "simulator/ptx/warp.h"

namespace warmfuse::simulator {
namespace {

using In = const Instruction&;

constexpr std::array rounding_modes = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};

template <class T>
T flushed(T x) {
  return std::abs(x) < std::numeric_limits<T>::min() ? std::copysign(T{0}, x) : x;
}

template <class T>
using BitsOf = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;

template <class T>
T read(bool flush, uint64_t bits) {
  const T x = std::bit_cast<T>(static_cast<BitsOf<T>>(bits));
  return flush ? flushed(x) : x;
}

template <class T>
uint64_t written(bool flush, T x) {
  const auto bits = std::bit_cast<BitsOf<T>>(flush ? flushed(x) : x);
  // A device gives one float32 NaN, whatever the inputs.
  return sizeof(T) == 4 && (bits & 0x7FFFFFFF) > 0x7F800000 ? 0x7FFFFFFF : bits;
}

template <class T>
uint64_t saturated(In in, uint64_t bits) {
  const T x = read<T>(in.flush, bits);
  return written(in.flush, x > 0 ? std::min(x, T{1}) : T{0});
}

void run_modified(Warp& warp, In in, Lanes lanes) {
  if (in.rounding != 0) std::fesetround(rounding_modes[in.rounding]);
  in.plain(warp, in, lanes);
  if (in.rounding != 0) std::fesetround(FE_TONEAREST);
  if (!in.saturate || !in.type.is_float()) return;
  uint64_t* out = warp[in.out[0]];
  for_lanes(lanes, [&](int lane) {
    out[lane] = in.type.bits == 32 ? saturated<float>(in, out[lane]) : saturated<double>(in, out[lane]);
  });
}

/// Wraps the handler if the instruction saturates or has a directed rounding, so that all others pay nothing.
void apply_modifiers(Instruction& instruction, int rounding) {
  instruction.rounding = std::max(rounding, 0);
  if (rounding > 0 || instruction.saturate) instruction.plain = std::exchange(instruction.run, run_modified);
}

template <class T>
T smaller(T a, T b) {
  return std::isnan(b) || a < b || (a == b && std::signbit(a)) ? a : b;
}

enum Modifiers : uint8_t { Rounds = 1, Approximates = 2, Saturates = 4 };

struct Arithmetic {
  int sources;
  int modifiers;
  std::array<Handler, 2> f32, f64;  ///< Without and with .ftz, so that the common one is vectorised.
};

template <class T, bool Flush, class F>
Handler typed() {
  return each_lane([](In, Inputs x) {
    return written<T>(Flush, F{}(read<T>(Flush, x.a), read<T>(Flush, x.b), read<T>(Flush, x.c)));
  });
}

template <class F>
Arithmetic arithmetic(int sources, int modifiers, F /*f*/) {
  return {sources,
          modifiers,
          {typed<float, false, F>(), typed<float, true, F>()},
          {typed<double, false, F>(), typed<double, true, F>()}};
}

/// Keyed by the opcode, with the modifier if that changes the function.
const std::map<std::string, Arithmetic, std::less<>>& arithmetic_opcodes() {
  static const auto& table = *new std::map<std::string, Arithmetic, std::less<>>{
      {"add", arithmetic(2, Rounds | Saturates, [](auto a, auto b, auto) { return a + b; })},
      {"sub", arithmetic(2, Rounds | Saturates, [](auto a, auto b, auto) { return a - b; })},
      {"mul", arithmetic(2, Rounds | Saturates, [](auto a, auto b, auto) { return a * b; })},
      {"fma", arithmetic(3, Rounds | Saturates, [](auto a, auto b, auto c) { return std::fma(a, b, c); })},
      {"div", arithmetic(2, Rounds, [](auto a, auto b, auto) { return a / b; })},
      {"div.full", arithmetic(2, 0, [](auto a, auto b, auto) { return a / b; })},
      // It multiplies by a reciprocal, which underflows for the largest divisors.
      {"div.approx",
       arithmetic(2, 0, [](auto a, auto b, auto) { return std::abs(b) > 0x1p126F ? a * flushed(1 / b) : a / b; })},
      {"rcp", arithmetic(1, Rounds | Approximates, [](auto a, auto, auto) { return 1 / a; })},
      {"sqrt", arithmetic(1, Rounds | Approximates, [](auto a, auto, auto) { return std::sqrt(a); })},
      {"rsqrt", arithmetic(1, Approximates, [](auto a, auto, auto) { return 1 / std::sqrt(double{a}); })},
      {"ex2", arithmetic(1, Approximates, [](auto a, auto, auto) { return std::exp2(a); })},
      {"lg2", arithmetic(1, Approximates, [](auto a, auto, auto) { return std::log2(a); })},
      {"sin", arithmetic(1, Approximates, [](auto a, auto, auto) { return std::sin(a); })},
      {"cos", arithmetic(1, Approximates, [](auto a, auto, auto) { return std::cos(a); })},
      {"tanh", arithmetic(1, Approximates, [](auto a, auto, auto) { return std::tanh(a); })},
      {"abs", arithmetic(1, 0, [](auto a, auto, auto) { return std::abs(a); })},
      {"neg", arithmetic(1, 0, [](auto a, auto, auto) { return -a; })},
      {"copysign", arithmetic(2, 0, [](auto a, auto b, auto) { return std::copysign(b, a); })},
      {"min", arithmetic(2, 0, [](auto a, auto b, auto) { return smaller(a, b); })},
      {"max", arithmetic(2, 0, [](auto a, auto b, auto) { return -smaller(-a, -b); })},
      {"min.NaN",
       arithmetic(2, 0, [](auto a, auto b, auto) { return std::isunordered(a, b) ? a + b : smaller(a, b); })},
      {"max.NaN",
       arithmetic(2, 0, [](auto a, auto b, auto) { return std::isunordered(a, b) ? a + b : -smaller(-a, -b); })},
  };
  return table;
}

Type take_full_width_type(Decoder& decoder) {
  const Type type = decoder.take_type();
  if (type.is_float() && type.bits < 32) decoder.reject("unknown for this type");
  return type;
}

void decode_arithmetic(Decoder& decoder) {
  Instruction& instruction = decoder.instruction;
  const Arithmetic* entry = &arithmetic_opcodes().find(decoder.opcode)->second;
  for (const char* variant : {"full", "approx", "NaN"}) {
    const auto found = arithmetic_opcodes().find(std::string(decoder.opcode) + '.' + variant);
    if (found != arithmetic_opcodes().end() && decoder.take(variant)) entry = &found->second;
  }
  instruction.type = take_full_width_type(decoder);
  instruction.flush = decoder.take("ftz");
  instruction.saturate = entry->modifiers & Saturates && decoder.take("sat");
  if (entry->modifiers & Approximates) decoder.take("approx");
  decoder.compute((instruction.type.bits == 32 ? entry->f32 : entry->f64)[instruction.flush], entry->sources,
                  instruction.type);
  if (entry->modifiers & Rounds) apply_modifiers(instruction, decoder.take_one_of({"rn", "rz", "rm", "rp"}));
}

HalfFormat half_format(Type type) { return type.kind == Type::BFloat ? bfloat16 : float16; }

/// Any float as a double, rounded to an integer if `mode` asks for it.
double widen(In in, uint64_t bits) {
  const Type type = in.source_type;
  const double x = type.bits == 64   ? std::bit_cast<double>(bits)
                   : type.bits == 32 ? read<float>(in.flush, bits)
                                     : half_format(type).decode(bits);
  return in.mode ? std::nearbyint(x) : x;
}

uint64_t narrow(In in, double x) {
  if (in.type.bits == 64) return written(in.flush, x);
  if (in.type.bits == 32) return written(in.flush, static_cast<float>(x));
  return half_format(in.type).encode(x);
}

uint64_t to_integer(In in, double x) {
  const int bits = in.type.bits;
  if (std::isnan(x)) return in.source_type.bits == 64 || bits == 64 ? extend(uint64_t{1} << (bits - 1), in.type) : 0;
  const bool is_signed = in.type.kind == Type::Signed;
  const double limit = HalfFormat::power_of_two(bits - is_signed);
  if (x >= limit) return ~uint64_t{0} >> (64 - bits + is_signed);
  return is_signed ? static_cast<uint64_t>(static_cast<int64_t>(std::max(x, -limit)))
                   : static_cast<uint64_t>(std::max(x, 0.0));
}

template <class T>
uint64_t from_integer(In in, uint64_t bits) {
  const uint64_t value = extend(bits, in.source_type);
  return written(in.flush, in.source_type.kind == Type::Signed ? static_cast<T>(static_cast<int64_t>(value))
                                                               : static_cast<T>(value));
}

void decode_conversion(Decoder& decoder) {
  Instruction& instruction = decoder.instruction;
  const Type to = instruction.type = decoder.take_type(), from = instruction.source_type = decoder.take_type();
  const bool to_half = to.is_float() && to.bits == 16;
  if (from.count != 1 || (to_half && !from.is_float())) decoder.reject("unknown for these types");
  int rounding = decoder.take_one_of({"rni", "rzi", "rmi", "rpi"});
  instruction.mode = rounding >= 0;
  if (rounding < 0) rounding = to_half ? decoder.take_one_of({"rn"}) : decoder.take_one_of({"rn", "rz", "rm", "rp"});
  instruction.flush = decoder.take("ftz");
  instruction.saturate = !to_half && decoder.take("sat");

  Handler handler = each_lane([](In in, Inputs x) { return narrow(in, widen(in, x.a)); });
  if (to.count == 2) {
    handler = each_lane([](In in, Inputs x) { return narrow(in, widen(in, x.a)) << 16 | narrow(in, widen(in, x.b)); });
  } else if (!to.is_float()) {
    handler = each_lane([](In in, Inputs x) { return to_integer(in, widen(in, x.a)); });
  } else if (!from.is_float()) {
    handler = each_lane([](In in, Inputs x) {
      return in.type.bits == 32 ? from_integer<float>(in, x.a) : from_integer<double>(in, x.a);
    });
  }
  decoder.compute(handler, to.count, from);
  apply_modifiers(instruction, rounding);
}

// A comparison is the set of outcomes for which it holds.
enum Outcome : uint8_t { Less = 1, Equal = 2, Greater = 4, Unordered = 8 };

template <class T>
int outcome(T a, T b) {
  return (a < b) * Less + (a == b) * Equal + (a > b) * Greater;
}

/// `count` is the truth table that combines the comparison with the third input.
uint64_t compared(In in, int found, Inputs x) {
  const bool holds = in.mode & (found == 0 ? Unordered : found);
  return -static_cast<uint64_t>(in.count >> (2 * holds + (x.c & 1)) & 1) & in.offset;
}

/// setp and set, for integers too.
void decode_comparison(Decoder& decoder) {
  Instruction& instruction = decoder.instruction;
  instruction.offset = -1;
  if (decoder.opcode == "set" && take_full_width_type(decoder).is_float())
    instruction.offset = std::bit_cast<int32_t>(1.0F);
  const Type type = instruction.type = take_full_width_type(decoder);
  // Listed so that the position plus one is the set of outcomes.
  const int position = decoder.require_one_of({"lt", "eq", "le", "gt", "ne", "ge", "num", "nan", "ltu", "equ", "leu",
                                               "gtu", "neu", "geu", "lo", "ls", "hi", "hs"});
  constexpr std::array<int, 4> unsigned_forms = {Less, Less | Equal, Greater, Greater | Equal};
  instruction.mode = position < 14 ? position + 1 : unsigned_forms[position - 14];
  instruction.flush = decoder.take("ftz");
  const int combination = decoder.take_one_of({"and", "or", "xor"});
  instruction.count = std::array{0b1100, 0b1000, 0b1110, 0b0110}[combination + 1];

  Handler handler = each_lane([](In in, Inputs x) {
    const int unused = 64 - in.type.bits;
    const uint64_t sign = in.type.kind == Type::Signed ? uint64_t{1} << 63 : 0;
    return compared(in, outcome(x.a << unused ^ sign, x.b << unused ^ sign), x);
  });
  if (type.is_float() && type.bits == 32) {
    handler = each_lane([](In in, Inputs x) {
      return compared(in, outcome(read<float>(in.flush, x.a), read<float>(in.flush, x.b)), x);
    });
  } else if (type.is_float()) {
    handler = each_lane([](In in, Inputs x) {
      return compared(in, outcome(read<double>(in.flush, x.a), read<double>(in.flush, x.b)), x);
    });
  }
  decoder.compute(handler, combination < 0 ? 2 : 3, type);
}

void decode_test(Decoder& decoder) {
  Instruction& instruction = decoder.instruction;
  instruction.type = take_full_width_type(decoder);
  instruction.mode = decoder.require_one_of({"finite", "infinite", "number", "notanumber"});
  const Handler test = each_lane([](In in, Inputs x) {
    const double value = in.type.bits == 32 ? read<float>(in.flush, x.a) : read<double>(in.flush, x.a);
    return std::array{std::isfinite(value), std::isinf(value), !std::isnan(value), std::isnan(value)}[in.mode];
  });
  decoder.compute(test, 1, instruction.type);
}

}  // namespace

bool decode_float(Decoder& decoder) {
  if (decoder.opcode == "setp" || decoder.opcode == "set") {
    decode_comparison(decoder);
    return true;
  }
  if (!decoder.has_float_type()) return false;
  if (decoder.opcode == "cvt") {
    decode_conversion(decoder);
  } else if (decoder.opcode == "testp") {
    decode_test(decoder);
  } else if (arithmetic_opcodes().contains(decoder.opcode)) {
    decode_arithmetic(decoder);
  } else {
    return false;
  }
  return true;
}

}  // namespace warmfuse::simulator
