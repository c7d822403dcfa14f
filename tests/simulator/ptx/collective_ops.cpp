// Instructions that lanes or threads run together: shuffles, votes, barriers and the tensor-core ones.
#include <algorithm>

#include "simulator/fault.h"
#include "simulator/halves.h"
#include "simulator/ptx/decoder.h"
#include "simulator/ptx/warp.h"

namespace warmfuse::simulator {
namespace {

using In = const Instruction&;
using Register = std::array<uint64_t, warp_size>;

/// A result may overwrite an input that another lane still needs.
Register copy_of(const Warp& warp, Slot slot) {
  Register result;
  std::copy_n(warp[slot], warp_size, result.begin());
  return result;
}

Lanes partners(const Warp& warp, In in, Lanes lanes, int lane) { return lanes & warp[in.members][lane]; }

enum Shuffle : uint8_t { Up, Down, Butterfly, Indexed };

void shuffle(Warp& warp, In in, Lanes lanes) {
  const Register values = copy_of(warp, in.in[0]);
  for_lanes(lanes, [&](int lane) {
    const int b = static_cast<int>(warp[in.in[1]][lane] & 31), c = static_cast<int>(warp[in.in[2]][lane]);
    const int segment = c >> 8 & 31, limit = (lane & segment) | (c & 31 & ~segment);
    const int wanted = std::array{lane - b, lane + b, lane ^ b, (lane & segment) | (b & ~segment)}[in.mode];
    const bool in_range = in.mode == Up ? wanted >= limit : wanted <= limit;
    const int source = in_range ? wanted : lane;
    if (!(partners(warp, in, lanes, lane) >> source & 1)) {
      warp.enter(lane);
      fail(CUDA_ERROR_LAUNCH_FAILED, "shuffle from an absent lane: lane {} has exited or is outside the mask", source);
    }
    warp[in.out[0]][lane] = values[source];
    warp[in.out[1]][lane] = in_range;
  });
}

void vote(Warp& warp, In in, Lanes lanes) {
  Lanes ayes = 0;
  for_lanes(lanes, [&](int lane) { ayes |= (warp[in.in[0]][lane] & 1) << lane; });
  for_lanes(lanes, [&](int lane) {
    const Lanes voters = partners(warp, in, lanes, lane), ballot = ayes & voters;
    warp[in.out[0]][lane] =
        std::array<Lanes, 4>{ballot == voters, ballot != 0, ballot == voters || ballot == 0, ballot}[in.mode];
  });
}

void reduce(Warp& warp, In in, Lanes lanes) {
  const Register values = copy_of(warp, in.in[0]);
  for_lanes(lanes, [&](int lane) {
    auto a = static_cast<int64_t>(extend(values[lane], in.type));
    for_lanes(partners(warp, in, lanes, lane) & ~(Lanes{1} << lane), [&](int other) {
      const auto b = static_cast<int64_t>(extend(values[other], in.type));
      a = std::array{a + b, std::min(a, b), std::max(a, b), a & b, a | b, a ^ b}[in.mode];
    });
    warp[in.out[0]][lane] = a;
  });
}

void match(Warp& warp, In in, Lanes lanes) {
  const Register values = copy_of(warp, in.in[0]);
  for_lanes(lanes, [&](int lane) {
    Lanes equal = 0;
    for_lanes(partners(warp, in, lanes, lane),
              [&](int other) { equal |= Lanes{extend(values[lane] ^ values[other], in.type) == 0} << other; });
    warp[in.out[0]][lane] = equal;
  });
}

void sync_warp(Warp& warp, In in, Lanes lanes) {
  while (lanes != 0) {
    const Lanes group = partners(warp, in, lanes, std::countr_zero(lanes));
    warp.block->races.sync_lanes(warp.index, group);
    lanes &= ~group;
  }
}

void require_whole_warp(Lanes lanes) {
  if (lanes != all_lanes) fail(CUDA_ERROR_LAUNCH_FAILED, "partial warp: it needs all 32 lanes and has {:#010x}", lanes);
}

/// Lane 8m + r gives the address of row r of matrix m. Lane l receives, from each matrix, elements 2(l % 4) and the
/// next of row l / 4, or with .trans of that column.
void load_matrices(Warp& warp, In in, Lanes lanes) {
  require_whole_warp(lanes);
  uint16_t rows[warp_size][8];
  for (int lane = 0; lane < 8 * in.count; ++lane) {
    std::memcpy(rows[lane], load_matrix_row(warp, lane, in), 16);
  }
  for (int matrix = 0; matrix < in.count; ++matrix) {
    const auto element = [&](int line, int at) -> uint32_t {
      return in.mode ? rows[8 * matrix + at][line] : rows[8 * matrix + line][at];
    };
    for (int lane = 0; lane < warp_size; ++lane) {
      warp[in.out[matrix]][lane] = element(lane / 4, lane % 4 * 2) | element(lane / 4, lane % 4 * 2 + 1) << 16;
    }
  }
}

/// The layouts are those of the PTX ISA, "Matrix Fragments for mma.m16n8k16 with floating point type".
void multiply_matrices(Warp& warp, In in, Lanes lanes) {
  require_whole_warp(lanes);
  const HalfFormat format = in.type.kind == Type::BFloat ? bfloat16 : float16;
  double a[16][16], b[16][8], product[16][8] = {};
  for (int lane = 0; lane < warp_size; ++lane) {
    const int group = lane / 4, pair = lane % 4 * 2;
    const auto element = [&](int first, int i) {
      return format.decode(warp[in.in[first + i / 2]][lane] >> i % 2 * 16);
    };
    for (int i = 0; i < 8; ++i) a[group + (i & 2 ? 8 : 0)][pair + i % 2 + (i >= 4 ? 8 : 0)] = element(0, i);
    for (int i = 0; i < 4; ++i) b[pair + i % 2 + (i >= 2 ? 8 : 0)][group] = element(4, i);
  }
  for (int row = 0; row < 16; ++row) {
    for (int k = 0; k < 16; ++k) {
      for (int column = 0; column < 8; ++column) product[row][column] += a[row][k] * b[k][column];
    }
  }
  for (int lane = 0; lane < warp_size; ++lane) {
    std::array<float, 4> c;
    for (int i = 0; i < 4; ++i) c[i] = std::bit_cast<float>(static_cast<uint32_t>(warp[in.in[6 + i]][lane]));
    for (int i = 0; i < 4; ++i) {
      const double sum = c[i] + product[lane / 4 + (i >= 2 ? 8 : 0)][lane % 4 * 2 + i % 2];
      warp[in.out[i]][lane] = std::bit_cast<uint32_t>(static_cast<float>(sum));
    }
  }
}

/// Takes the results, `sources` inputs, and the mask of members that follows them.
void collective(Decoder& decoder, Handler handler, int sources) {
  Instruction& instruction = decoder.instruction;
  decoder.require("sync");
  instruction.type = decoder.take_type();
  instruction.flow = Flow::Collective;
  instruction.run = handler;
  const auto results = decoder.elements(0);
  if (results.size() > (handler == shuffle ? 2 : 1)) decoder.reject("too many results");
  for (size_t i = 0; i < results.size(); ++i) instruction.out[i] = decoder.slot(results[i]);
  for (int i = 0; i < sources; ++i) instruction.in[i] = decoder.slot(i + 1);
  instruction.members = decoder.slot(sources + 1);
}

void whole_warp(Decoder& decoder, Handler handler) {
  decoder.require("sync");
  decoder.require("aligned");
  decoder.instruction.flow = Flow::Collective;
  decoder.instruction.run = handler;
  decoder.instruction.members = decoder.names().constant(all_lanes);
}

void take_vector(Decoder& decoder, size_t operand, int count, Slot* slots) {
  const auto elements = decoder.elements(operand);
  if (std::ssize(elements) != count) decoder.reject("a vector has the wrong length");
  for (int i = 0; i < count; ++i) slots[i] = decoder.slot(elements[i], {Type::Float, 32});
}

void decode_matrix_load(Decoder& decoder) {
  Instruction& instruction = decoder.instruction;
  whole_warp(decoder, load_matrices);
  decoder.require("m8n8");
  decoder.require("b16");
  instruction.count = 1 << decoder.require_one_of({"x1", "x2", "x4"});
  instruction.mode = decoder.take("trans");
  instruction.space = decoder.take_space();
  take_vector(decoder, 0, instruction.count, instruction.out.data());
  decode_address(decoder, 1, 0);
}

void decode_matrix_product(Decoder& decoder) {
  Instruction& instruction = decoder.instruction;
  whole_warp(decoder, multiply_matrices);
  const bool is_bfloat = decoder.require_one_of({"f16", "bf16"}) == 1;
  instruction.type = {is_bfloat ? Type::BFloat : Type::Float, 16};
  for (const char* modifier : {"m16n8k16", "row", "col", "f32", is_bfloat ? "bf16" : "f16", "f32"})
    decoder.require(modifier);
  take_vector(decoder, 0, 4, instruction.out.data());
  take_vector(decoder, 1, 4, instruction.in.data());
  take_vector(decoder, 2, 2, &instruction.in[4]);
  take_vector(decoder, 3, 4, &instruction.in[6]);
}

/// Only barriers of the whole block. `mode` is 0 for a plain one, and then counts popc, and, or.
void decode_barrier(Decoder& decoder) {
  Instruction& instruction = decoder.instruction;
  if (decoder.take("warp")) {
    decoder.require("sync");
    instruction.flow = Flow::Collective;
    instruction.run = sync_warp;
    instruction.members = decoder.slot(0);
    return;
  }
  instruction.flow = Flow::Barrier;
  decoder.take("cta");
  decoder.take("aligned");
  const bool reduces = decoder.require_one_of({"sync", "red"}) == 1;
  if (decoder.operand_count() != (reduces ? 3 : 1)) decoder.reject("a barrier for part of a block is unknown");
  decoder.operand(reduces ? 1 : 0);
  if (!reduces) return;
  instruction.mode = decoder.require_one_of({"popc", "and", "or"}) + 1;
  decoder.take_type();
  instruction.out[0] = decoder.slot(0);
  instruction.in[0] = decoder.slot(2);
}

}  // namespace

bool decode_collective(Decoder& decoder) {
  const std::string_view opcode = decoder.opcode;
  if (opcode == "shfl") {
    decoder.instruction.mode = decoder.require_one_of({"up", "down", "bfly", "idx"});
    collective(decoder, shuffle, 3);
  } else if (opcode == "vote") {
    decoder.instruction.mode = decoder.require_one_of({"all", "any", "uni", "ballot"});
    collective(decoder, vote, 1);
  } else if (opcode == "redux" && !decoder.has_float_type()) {
    decoder.instruction.mode = decoder.require_one_of({"add", "min", "max", "and", "or", "xor"});
    collective(decoder, reduce, 1);
  } else if (opcode == "match") {
    decoder.require("any");
    collective(decoder, match, 1);
  } else if (opcode == "activemask") {
    const Handler active = [](Warp& warp, In in, Lanes lanes) {
      for_lanes(lanes, [&](int lane) { warp[in.out[0]][lane] = lanes; });
    };
    decoder.compute(active, 0, decoder.take_type());
  } else if (opcode == "bar" || opcode == "barrier") {
    decode_barrier(decoder);
  } else if (opcode == "ldmatrix") {
    decode_matrix_load(decoder);
  } else if (opcode == "mma") {
    decode_matrix_product(decoder);
  } else {
    return false;
  }
  return true;
}

}  // namespace warmfuse::simulator
