// Integer and bit instructions, and those that only move bits. All widths are computed in 64 bits.
#include <algorithm>
#include <map>

#include "simulator/fault.h"
#include "simulator/ptx/decoder.h"
#include "simulator/ptx/warp.h"

namespace warmfuse::simulator {
namespace {

__extension__ using Wide = __int128;
__extension__ using UnsignedWide = unsigned __int128;
using In = const Instruction&;

/// The value as a number, so that signed and unsigned types compare and divide alike.
Wide number(uint64_t bits, Type type) {
  const uint64_t value = extend(bits, type);
  return type.kind == Type::Signed ? Wide{static_cast<int64_t>(value)} : Wide{value};
}
uint64_t unsigned_bits(uint64_t bits, Type type) { return extend(bits, {Type::Bits, type.bits}); }
uint64_t low_bits(uint64_t count) { return count >= 64 ? ~uint64_t{0} : (uint64_t{1} << count) - 1; }

uint64_t high_product(uint64_t a, uint64_t b, Type type) {
  return static_cast<uint64_t>(
      static_cast<UnsignedWide>(number(a, type)) * static_cast<UnsignedWide>(number(b, type)) >> type.bits);
}

/// A device gives an unspecified value for a zero divisor, and the compiler may divide before it tests; so no fault.
uint64_t divide(In in, Inputs x, bool remainder) {
  const uint64_t a = extend(x.a, in.type), b = extend(x.b, in.type);
  if (b == 0) return ~uint64_t{0};
  if (in.type.kind != Type::Signed) return remainder ? a % b : a / b;
  if (static_cast<int64_t>(b) == -1) return remainder ? 0 : -a;
  const auto numerator = static_cast<int64_t>(a), divisor = static_cast<int64_t>(b);
  return remainder ? numerator % divisor : numerator / divisor;
}

uint64_t shift_right(In in, Inputs x) {
  const auto count = static_cast<uint32_t>(x.b);
  if (in.type.kind == Type::Signed) return static_cast<int64_t>(extend(x.a, in.type)) >> std::min(count, 63U);
  return count >= 64 ? 0 : extend(x.a, in.type) >> count;
}

uint64_t extract_field(In in, Inputs x) {
  const uint64_t position = x.b & 0xFF, length = x.c & 0xFF;
  const uint64_t field = shift_right(in, {x.a, position, 0, 0}) & low_bits(length);
  const bool negative =
      in.type.kind == Type::Signed && length != 0 && (field >> (std::min<uint64_t>(length, 64) - 1) & 1);
  return negative ? field | ~low_bits(length) : field;
}

uint64_t insert_field(Inputs x) {
  const uint64_t position = x.c & 0xFF;
  if (position >= 64) return x.b;
  const uint64_t mask = low_bits(x.d & 0xFF) << position;
  return (x.b & ~mask) | (x.a << position & mask);
}

uint64_t permute(Inputs x) {
  const uint64_t bytes = x.b << 32 | static_cast<uint32_t>(x.a);
  uint64_t result = 0;
  for (int i = 0; i < 4; ++i) {
    const uint64_t selector = x.c >> 4 * i, byte = bytes >> 8 * (selector & 7) & 0xFF;
    result |= (selector & 8 ? (byte >> 7) * 0xFF : byte) << 8 * i;
  }
  return result;
}

uint64_t look_up(Inputs x) {
  uint64_t result = 0;
  for (int row = 0; row < 8; ++row) {
    if (x.d >> row & 1) result |= (row & 4 ? x.a : ~x.a) & (row & 2 ? x.b : ~x.b) & (row & 1 ? x.c : ~x.c);
  }
  return result;
}

uint64_t reverse_bits(In in, uint64_t bits) {
  uint64_t result = 0;
  for (int i = 0; i < in.type.bits; ++i) result = result << 1 | (bits >> i & 1);
  return result;
}

struct Simple {
  int sources;
  Handler handler;
};

/// The opcodes that take a type and no other modifier.
const std::map<std::string_view, Simple>& simple_opcodes() {
  static const auto& table = *new std::map<std::string_view, Simple>{
      {"and", {2, each_lane([](In, Inputs x) { return x.a & x.b; })}},
      {"or", {2, each_lane([](In, Inputs x) { return x.a | x.b; })}},
      {"xor", {2, each_lane([](In, Inputs x) { return x.a ^ x.b; })}},
      {"not", {1, each_lane([](In, Inputs x) { return ~x.a; })}},
      {"neg", {1, each_lane([](In, Inputs x) { return -x.a; })}},
      {"abs", {1, each_lane([](In in, Inputs x) { return number(x.a, in.type) < 0 ? -x.a : x.a; })}},
      {"min", {2, each_lane([](In in, Inputs x) { return number(x.a, in.type) < number(x.b, in.type) ? x.a : x.b; })}},
      {"max", {2, each_lane([](In in, Inputs x) { return number(x.a, in.type) > number(x.b, in.type) ? x.a : x.b; })}},
      {"div", {2, each_lane([](In in, Inputs x) { return divide(in, x, false); })}},
      {"rem", {2, each_lane([](In in, Inputs x) { return divide(in, x, true); })}},
      {"shl", {2, each_lane([](In, Inputs x) { return static_cast<uint32_t>(x.b) >= 64 ? 0 : x.a << (x.b & 63); })}},
      {"shr", {2, each_lane([](In in, Inputs x) { return shift_right(in, x); })}},
      {"selp", {3, each_lane([](In, Inputs x) { return x.c & 1 ? x.a : x.b; })}},
      {"popc", {1, each_lane([](In in, Inputs x) { return std::popcount(extend(x.a, in.type)); })}},
      {"clz", {1, each_lane([](In in, Inputs x) { return in.type.bits - std::bit_width(extend(x.a, in.type)); })}},
      {"brev", {1, each_lane([](In in, Inputs x) { return reverse_bits(in, x.a); })}},
      {"bfe", {3, each_lane([](In in, Inputs x) { return extract_field(in, x); })}},
      {"bfi", {4, each_lane([](In, Inputs x) { return insert_field(x); })}},
      {"prmt", {3, each_lane([](In, Inputs x) { return permute(x); })}},
      {"lop3", {4, each_lane([](In, Inputs x) { return look_up(x); })}},
  };
  return table;
}

enum Sum : uint8_t { Add, Subtract, LowProduct, HighProduct };

/// The forms that read the carry flag from in[3] or write it to out[1].
void sum_with_carry(Warp& warp, In in, Lanes lanes) {
  for_lanes(lanes, [&](int lane) {
    uint64_t a = warp[in.in[0]][lane], b = warp[in.in[1]][lane];
    if (in.mode >= LowProduct) {
      a = in.mode == LowProduct ? a * b : high_product(a, b, in.type);
      b = warp[in.in[2]][lane];
    }
    const Wide addend = Wide{unsigned_bits(b, in.type)} + (warp[in.in[3]][lane] & 1);
    const Wide sum = Wide{unsigned_bits(a, in.type)} + (in.mode == Subtract ? -addend : addend);
    warp[in.out[0]][lane] = static_cast<uint64_t>(sum);
    warp[in.out[1]][lane] = sum >> in.type.bits != 0;
  });
}

/// add, sub, mul and mad. A product without an addend adds the zero slot.
void decode_sum(Decoder& decoder) {
  Instruction& instruction = decoder.instruction;
  const bool multiplies = decoder.opcode[0] == 'm';
  const int part = multiplies ? decoder.require_one_of({"lo", "hi", "wide"}) : 0;
  const int sum = multiplies ? LowProduct + part : decoder.opcode[0] == 'a' ? Add : Subtract;
  static const std::array handlers = {
      each_lane([](In, Inputs x) { return x.a + x.b; }),
      each_lane([](In, Inputs x) { return x.a - x.b; }),
      each_lane([](In, Inputs x) { return x.a * x.b + x.c; }),
      each_lane([](In in, Inputs x) { return high_product(x.a, x.b, in.type) + x.c; }),
      each_lane([](In in, Inputs x) { return extend(x.a, in.type) * extend(x.b, in.type) + x.c; }),
  };
  decoder.compute(handlers[sum], decoder.opcode.starts_with("mad") ? 3 : 2, instruction.type);
  const bool carry_in = decoder.opcode.ends_with('c'), carry_out = sum <= HighProduct && decoder.take("cc");
  if (carry_in) instruction.in[3] = carry_slot;
  if (carry_out) instruction.out[1] = carry_slot;
  if (carry_in || carry_out) instruction.run = sum_with_carry;
  instruction.mode = sum;
}

void pack(Warp& warp, In in, Lanes lanes) {
  const int width = in.type.bits / in.count;
  for_lanes(lanes, [&](int lane) {
    uint64_t whole = 0;
    for (int i = 0; i < in.count; ++i) whole |= (warp[in.in[i]][lane] & low_bits(width)) << i * width;
    warp[in.out[0]][lane] = whole;
  });
}

void unpack(Warp& warp, In in, Lanes lanes) {
  const int width = in.type.bits / in.count;
  for_lanes(lanes, [&](int lane) {
    const uint64_t whole = warp[in.in[0]][lane];
    for (int i = 0; i < in.count; ++i) warp[in.out[i]][lane] = whole >> i * width;
  });
}

void decode_move(Decoder& decoder) {
  Instruction& instruction = decoder.instruction;
  const auto results = decoder.elements(0), sources = decoder.elements(1);
  instruction.count = static_cast<int>(results.size() * sources.size());
  if (instruction.count > 4 || std::min(results.size(), sources.size()) != 1) decoder.reject("unknown vector form");
  for (size_t i = 0; i < results.size(); ++i) instruction.out[i] = decoder.slot(results[i]);
  for (size_t i = 0; i < sources.size(); ++i) instruction.in[i] = decoder.slot(sources[i], instruction.type);
  instruction.run = sources.size() > 1   ? pack
                    : results.size() > 1 ? unpack
                                         : each_lane([](In, Inputs x) { return x.a; });
}

void decode_conversion(Decoder& decoder) {
  Instruction& instruction = decoder.instruction;
  instruction.source_type = decoder.take_type();
  const Handler cut = each_lane([](In in, Inputs x) { return extend(extend(x.a, in.source_type), in.type); });
  const Handler clamp = each_lane([](In in, Inputs x) {
    const Wide largest = low_bits(in.type.bits - (in.type.kind == Type::Signed));
    const Wide least = in.type.kind == Type::Signed ? -largest - 1 : 0;
    return static_cast<uint64_t>(std::clamp(number(x.a, in.source_type), least, largest));
  });
  decoder.compute(decoder.take("sat") ? clamp : cut, 1, instruction.source_type);
}

void decode_funnel_shift(Decoder& decoder) {
  decoder.instruction.mode = decoder.require_one_of({"l", "r"});
  decoder.instruction.saturate = decoder.require_one_of({"wrap", "clamp"}) == 1;
  const Handler shift = each_lane([](In in, Inputs x) {
    const uint32_t count = in.saturate ? std::min(static_cast<uint32_t>(x.c), 32U) : x.c & 31;
    const uint64_t both = x.b << 32 | static_cast<uint32_t>(x.a);
    return in.mode == 0 ? both << count >> 32 : both >> count;
  });
  decoder.compute(shift, 3, decoder.instruction.type);
}

void decode_find(Decoder& decoder) {
  decoder.instruction.mode = decoder.take("shiftamt");
  const Handler find = each_lane([](In in, Inputs x) {
    const int position = static_cast<int>(std::bit_width(extend(number(x.a, in.type) < 0 ? ~x.a : x.a, in.type))) - 1;
    return in.mode && position >= 0 ? in.type.bits - 1 - position : position;
  });
  decoder.compute(find, 1, decoder.instruction.type);
}

}  // namespace

void negate_predicate(Warp& warp, const Instruction& instruction, Lanes lanes) {
  simple_opcodes().at("not").handler(warp, instruction, lanes);
}

bool decode_integer(Decoder& decoder) {
  static const auto& others = *new std::map<std::string_view, void (*)(Decoder&)>{
      {"add", decode_sum},        {"addc", decode_sum},         {"sub", decode_sum},   {"subc", decode_sum},
      {"mul", decode_sum},        {"mad", decode_sum},          {"madc", decode_sum},  {"mov", decode_move},
      {"cvt", decode_conversion}, {"shf", decode_funnel_shift}, {"bfind", decode_find}};
  const auto simple = simple_opcodes().find(decoder.opcode);
  if (simple == simple_opcodes().end() && !others.contains(decoder.opcode)) return false;
  const Type type = decoder.instruction.type = decoder.take_type();
  if (type.is_float() && decoder.opcode != "mov" && decoder.opcode != "selp") decoder.reject("unknown for this type");
  if (simple != simple_opcodes().end()) {
    decoder.compute(simple->second.handler, simple->second.sources, type);
  } else {
    others.at(decoder.opcode)(decoder);
  }
  return true;
}

}  // namespace warmfuse::simulator
