// Loads, stores, atomics, asynchronous copies and fences. Every access is checked here.
#include <algorithm>
#include <cmath>

#include "simulator/fault.h"
#include "simulator/ptx/decoder.h"
#include "simulator/ptx/warp.h"

namespace warmfuse::simulator {
namespace {

using In = const Instruction&;

struct Place {
  Region* region = nullptr;
  Space space = Space::Local;  ///< A local region serves one thread only, so it is looked up each time.
  size_t offset = 0;

  std::byte* data() const { return region->data + offset; }
  bool can_race() const { return space == Space::Global || space == Space::Shared; }
};

Place find_variable(Block& block, Space space, uint32_t address) {
  const size_t index = (address >> Variable::window_bits) - size_t{1};
  if (index >= block.variables.size()) {
    fail(CUDA_ERROR_ILLEGAL_ADDRESS, "out of bounds: {:#x} is in no shared, local or parameter variable", address);
  }
  const Variable& variable = block.kernel.variables[index];
  // A callee may take the address of its parameter, which lives in local memory.
  if (space != Space::Generic && space != variable.space && (space != Space::Param || variable.space != Space::Local)) {
    fail(CUDA_ERROR_INVALID_ADDRESS_SPACE, "wrong state space: {:#x} is in {}", address, variable.name);
  }
  auto& region = block.variables[index][variable.space == Space::Local ? block.thread : 0];
  if (!region) region = std::make_unique<Region>("local " + variable.name, variable.address, variable.bytes);
  return {region.get(), variable.space, 0};
}

/// Checks the address, the bounds and the alignment of an access by the block's current thread. `place` comes in as
/// that of the lane before, if any, which is most often in the same region.
[[gnu::always_inline]] inline void locate(Place& place, Block& block, Space space, uint64_t address, size_t bytes,
                                          size_t alignment) {
  const bool is_variable = space == Space::Generic ? address >> 32 == Variable::generic_offset >> 32
                                                   : space != Space::Global && space != Space::Const;
  if (is_variable) address = static_cast<uint32_t>(address);
  if (place.space == Space::Local || address - place.region->base >= place.region->size) {
    place = is_variable ? find_variable(block, space, address) : Place{&block.memory.at(address), Space::Global, 0};
  }
  place.offset = place.region->offset_of(address, bytes);
  if (address & (alignment - 1)) {
    fail(CUDA_ERROR_MISALIGNED_ADDRESS, "misaligned access: {} bytes at {:#x}, which is offset {} of {}", bytes,
         address, place.offset, place.region->name);
  }
}

[[gnu::always_inline]] inline void record(Block& block, const Place& place, size_t bytes, Use use, In in,
                                          bool changes = true) {
  if (!place.can_race()) return;
  block.races.access(*place.region, place.space == Space::Shared, place.offset, bytes, use, block.thread, in.line,
                     changes);
}

template <size_t Bytes>
const std::byte* read(Place& place, Block& block, In in, uint64_t address, Use use) {
  locate(place, block, in.space, address, Bytes, Bytes);
  record(block, place, Bytes, use, in);
  place.region->require_written(place.offset, Bytes);
  return place.data();
}

[[gnu::always_inline]] inline void write(Place& place, Block& block, In in, uint64_t address, const void* value,
                                         size_t bytes) {
  locate(place, block, in.space, address, bytes, bytes);
  if (place.space == Space::Param) fail(CUDA_ERROR_ILLEGAL_ADDRESS, "write to read-only data: {}", place.region->name);
  const bool same = place.region->is_written(place.offset, bytes) && std::memcmp(place.data(), value, bytes) == 0;
  record(block, place, bytes, Use::Store, in, !same);
  std::memcpy(place.data(), value, bytes);
  place.region->mark(place.offset, bytes, ByteState::Written);
}

template <class T, size_t Count>
void load(Warp& warp, In in, Lanes lanes) {
  const uint64_t* addresses = warp[in.in[0]];
  const int last = static_cast<int>(std::bit_width(lanes)) - 1;
  Place place;
  uint64_t differences = 0;
  for (int lane = 0; lane < warp_size; ++lane) differences |= addresses[lane] ^ addresses[last];
  std::array<uint64_t, Count> values{};
  for_lanes(lanes, [&](int lane) {
    // Where all lanes read one address, the first and the last are enough to show any race.
    if (differences != 0 || place.space == Space::Local || lane == last) {
      warp.enter(lane);
      std::array<T, Count> loaded;
      std::memcpy(&loaded,
                  read<sizeof loaded>(place, *warp.block, in, addresses[lane] + in.offset, static_cast<Use>(in.mode)),
                  sizeof loaded);
      for (size_t i = 0; i < Count; ++i) values[i] = extend(loaded[i], in.type);
    }
    for (size_t i = 0; i < Count; ++i) warp[in.out[i]][lane] = values[i];
  });
}

template <class T, size_t Count>
void store(Warp& warp, In in, Lanes lanes) {
  Place place;
  for_lanes(lanes, [&](int lane) {
    std::array<T, Count> values;
    for (size_t i = 0; i < Count; ++i) values[i] = static_cast<T>(warp[in.in[i + 1]][lane]);
    warp.enter(lane);
    write(place, *warp.block, in, warp[in.in[0]][lane] + in.offset, &values, sizeof values);
  });
}

template <class T>
Handler transfer(bool is_load, int count) {
  if (count == 1) return is_load ? load<T, 1> : store<T, 1>;
  if (count == 2) return is_load ? load<T, 2> : store<T, 2>;
  if constexpr (sizeof(T) < 8) return is_load ? load<T, 4> : store<T, 4>;
  return nullptr;
}

void take_cache_hints(Decoder& decoder) {
  decoder.take_one_of({"ca", "cg", "cs", "lu", "cv", "wb", "wt"});
  decoder.take_one_of({"L1::no_allocate", "L1::evict_first", "L1::evict_last", "L1::evict_normal"});
  decoder.take_one_of({"L2::64B", "L2::128B", "L2::256B"});
}

void decode_transfer(Decoder& decoder) {
  Instruction& instruction = decoder.instruction;
  const bool is_load = decoder.opcode != "st";
  instruction.space = decoder.take_space();
  const Type type = instruction.type = decoder.take_type();
  const int count = 1 << (decoder.take_one_of({"v2", "v4"}) + 1);
  Use use = decoder.take("volatile") ? Use::VolatileLoad : Use::Load;
  if (decoder.opcode == "ldu" || (is_load && decoder.take("nc"))) use = Use::ReadOnlyLoad;
  instruction.mode = static_cast<int>(use);
  take_cache_hints(decoder);

  decode_address(decoder, is_load ? 1 : 0, 0);
  const auto values = decoder.elements(is_load ? 0 : 1);
  if (std::ssize(values) != count) decoder.reject("the vector has the wrong length");
  for (int i = 0; i < count; ++i)
    (is_load ? instruction.out[i] : instruction.in[i + 1]) = decoder.slot(values[i], type);
  if (type.bits == 8) instruction.run = transfer<uint8_t>(is_load, count);
  if (type.bits == 16) instruction.run = transfer<uint16_t>(is_load, count);
  if (type.bits == 32) instruction.run = transfer<uint32_t>(is_load, count);
  if (type.bits == 64) instruction.run = transfer<uint64_t>(is_load, count);
  if (!instruction.run || type.count != 1) decoder.reject("unknown for this type");
}

enum Update : uint8_t { Add, Min, Max, And, Or, Xor, Exchange, Increment, Decrement, CompareAndSwap };

uint64_t add_floats(In in, bool is_global, uint64_t a, uint64_t b) {
  if (in.type.bits == 64) return std::bit_cast<uint64_t>(std::bit_cast<double>(a) + std::bit_cast<double>(b));
  // In global memory the float32 form flushes subnormals.
  const auto flush = [&](float x) {
    return is_global && std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(0.0F, x) : x;
  };
  const auto value = [&](uint64_t bits) { return flush(std::bit_cast<float>(static_cast<uint32_t>(bits))); };
  return std::bit_cast<uint32_t>(flush(value(a) + value(b)));
}

uint64_t updated(In in, bool is_global, uint64_t old, uint64_t b, uint64_t c) {
  const bool less = in.type.kind == Type::Signed ? static_cast<int64_t>(old) < static_cast<int64_t>(b) : old < b;
  switch (static_cast<Update>(in.mode)) {
    case Add: return in.type.is_float() ? add_floats(in, is_global, old, b) : old + b;
    case Min: return less ? old : b;
    case Max: return less ? b : old;
    case And: return old & b;
    case Or: return old | b;
    case Xor: return old ^ b;
    case Exchange: return b;
    case Increment: return less ? old + 1 : 0;
    case Decrement: return old == 0 || old > b ? b : old - 1;
    case CompareAndSwap: return old == b ? c : old;
  }
  return old;
}

void fence(Warp& warp, In /*in*/, Lanes lanes) { warp.block->races.fence(warp.index, lanes); }

void atomic(Warp& warp, In in, Lanes lanes) {
  const size_t bytes = in.type.bits / 8;
  for_lanes(lanes, [&](int lane) {
    warp.enter(lane);
    Place place;
    locate(place, *warp.block, in.space, warp[in.in[0]][lane] + in.offset, bytes, bytes);
    if (!place.can_race())
      fail(CUDA_ERROR_INVALID_ADDRESS_SPACE, "wrong state space: an atomic on {}", place.region->name);
    record(*warp.block, place, bytes, Use::Atomic, in);
    place.region->require_written(place.offset, bytes);
    uint64_t old = 0;
    std::memcpy(&old, place.data(), bytes);
    const uint64_t value = updated(in, place.space == Space::Global, extend(old, in.type),
                                   extend(warp[in.in[1]][lane], in.type), warp[in.in[2]][lane]);
    std::memcpy(place.data(), &value, bytes);
    warp[in.out[0]][lane] = old;
  });
}

void decode_atomic(Decoder& decoder) {
  Instruction& instruction = decoder.instruction;
  instruction.space = decoder.take_space();
  const Type type = instruction.type = decoder.take_type();
  instruction.mode = decoder.require_one_of({"add", "min", "max", "and", "or", "xor", "exch", "inc", "dec", "cas"});
  if (type.is_float() && (type.bits < 32 || instruction.mode != Add)) decoder.reject("unknown for this type");
  decoder.take_one_of({"gpu", "sys"});
  const bool releases = decoder.take_one_of({"relaxed", "acquire", "release", "acq_rel"}) >= 2;
  const Handler fenced = [](Warp& warp, In in, Lanes lanes) {
    fence(warp, in, lanes);
    atomic(warp, in, lanes);
  };
  instruction.run = releases ? fenced : atomic;
  const size_t first = decoder.opcode == "atom" ? 1 : 0;
  if (first == 1) instruction.out[0] = decoder.slot(0);
  decode_address(decoder, first, 0);
  instruction.in[1] = decoder.slot(first + 1, type);
  if (instruction.mode == CompareAndSwap) instruction.in[2] = decoder.slot(first + 2, type);
}

/// The source is read at once. The destination holds no value until the copy is awaited.
void start_copy(Warp& warp, In in, Lanes lanes) {
  Block& block = *warp.block;
  for_lanes(lanes, [&](int lane) {
    warp.enter(lane);
    const size_t bytes = in.count, given = static_cast<uint32_t>(warp[in.in[2]][lane]);
    if (given > bytes) fail(CUDA_ERROR_LAUNCH_FAILED, "cp.async: a source of {} bytes for a copy of {}", given, bytes);
    PendingCopy copy{warp[in.in[0]][lane] + in.offset, {}, in.count, 0};
    if (given > 0) {
      Place source;
      locate(source, block, Space::Global, warp[in.in[1]][lane] + warp[in.in[3]][lane], given, bytes);
      const size_t piece = size_t{1} << std::countr_zero(given);
      for (size_t at = 0; at < given; at += piece)
        record(block, {source.region, source.space, source.offset + at}, piece, Use::Load, in);
      source.region->require_written(source.offset, given);
      std::memcpy(copy.data.data(), source.data(), given);
    }
    Place destination;
    locate(destination, block, Space::Shared, copy.address, bytes, bytes);
    record(block, destination, bytes, Use::Store, in);
    destination.region->mark(destination.offset, bytes, ByteState::InFlight);
    warp.copies[lane].push_back(copy);
  });
}

void commit_copies(Warp& warp, In /*in*/, Lanes lanes) {
  for_lanes(lanes, [&](int lane) {
    for (PendingCopy& copy : warp.copies[lane]) ++copy.age;
  });
}

/// Lands the copies that are older than `count` commits.
void await_copies(Warp& warp, In in, Lanes lanes) {
  for_lanes(lanes, [&](int lane) {
    warp.enter(lane);
    auto& copies = warp.copies[lane];
    auto copy = copies.begin();
    for (; copy != copies.end() && copy->age > in.count; ++copy) {
      Place place;
      write(place, *warp.block, in, copy->address, copy->data.data(), copy->bytes);
    }
    copies.erase(copies.begin(), copy);
  });
}

void decode_copy(Decoder& decoder) {
  Instruction& instruction = decoder.instruction;
  const auto literal = [&](size_t index) { return static_cast<int>(literal_bits(decoder.operand(index).text, {})); };
  decoder.require("async");
  if (decoder.take("commit_group")) {
    instruction.run = commit_copies;
  } else if (const int wait = decoder.take_one_of({"wait_group", "wait_all"}); wait >= 0) {
    instruction.run = await_copies;
    instruction.space = Space::Shared;
    instruction.count = wait == 0 ? literal(0) : -1;
  } else {
    if (decoder.take_space() != Space::Shared || decoder.take_space() != Space::Global)
      decoder.reject("unknown spaces");
    take_cache_hints(decoder);
    instruction.run = start_copy;
    decode_address(decoder, 1, 1);
    instruction.in[3] = decoder.names().constant(instruction.offset);
    decode_address(decoder, 0, 0);
    instruction.count = literal(2);
    const size_t source_size = decoder.operand_count() > 3 ? 3 : 2;
    if (decoder.names().is_predicate(decoder.operand(source_size))) decoder.reject("ignore-src is unknown");
    instruction.in[2] = decoder.slot(source_size);
  }
}

void decode_fence(Decoder& decoder) {
  decoder.take_one_of({"sc", "acq_rel"});
  // Within a block only barriers order accesses here, so a fence for the block adds nothing.
  const Handler nothing = [](Warp&, In, Lanes) {};
  decoder.instruction.run = decoder.require_one_of({"cta", "gl", "gpu", "sys"}) == 0 ? nothing : fence;
}

void decode_address_conversion(Decoder& decoder) {
  const bool to_space = decoder.take("to");
  const Space space = decoder.take_space();
  decoder.require("u64");
  const bool is_variable = space != Space::Global && space != Space::Const;
  decoder.instruction.offset = is_variable ? static_cast<int64_t>(Variable::generic_offset) : 0;
  const Handler flip = each_lane([](In in, Inputs x) { return x.a ^ in.offset; });
  const Handler widen = each_lane([](In, Inputs x) { return static_cast<uint32_t>(x.a) + Variable::generic_offset; });
  decoder.compute(is_variable && !to_space ? widen : flip, 1, {});
}

}  // namespace

const std::byte* load_matrix_row(Warp& warp, int lane, const Instruction& instruction) {
  warp.enter(lane);
  Place place;
  return read<16>(place, *warp.block, instruction, warp[instruction.in[0]][lane] + instruction.offset, Use::Load);
}

void decode_address(Decoder& decoder, size_t operand, size_t index) {
  const Operand& address = decoder.operand(operand);
  if (address.kind != Operand::Address) decoder.reject("expected an address");
  decoder.instruction.in[index] = decoder.slot(address.elements[0]);
  decoder.instruction.offset = address.offset;
  if (const Space space = decoder.names().space_of(address.elements[0]); space != Space::Register) {
    decoder.instruction.space = space;
  }
}

bool decode_memory(Decoder& decoder) {
  const std::string_view opcode = decoder.opcode;
  if (opcode == "ld" || opcode == "ldu" || opcode == "st") {
    decode_transfer(decoder);
  } else if (opcode == "atom" || opcode == "red") {
    decode_atomic(decoder);
  } else if (opcode == "cp") {
    decode_copy(decoder);
  } else if (opcode == "membar" || opcode == "fence") {
    decode_fence(decoder);
  } else if (opcode == "cvta") {
    decode_address_conversion(decoder);
  } else {
    return false;
  }
  return true;
}

}  // namespace warmfuse::simulator
