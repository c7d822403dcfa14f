#pragma once

#include <cstdint>
#include <span>

#include "ir/program.h"

namespace warmfuse::exec {

/// An address as an integer: the place of an Iota or Random value is a count from 0, which no pointer may be.
using Address = std::int64_t;

inline Address address_of(const void* pointer) { return reinterpret_cast<Address>(pointer); }
template <class T>
T* pointer_to(Address address) {
  return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr): see Address.
}

/// The base addresses of one run: those below, then each input, then each result buffer.
using Frame = std::span<const Address>;
inline constexpr int zero_slot = 0;
inline constexpr int scalars_slot = 1;
inline constexpr int workspace_slot = 2;
inline constexpr int first_input_slot = 3;

/// An address that is known up to the frame.
struct Place {
  int slot = zero_slot;
  std::int64_t offset = 0;

  Address in(Frame frame) const { return frame[static_cast<std::size_t>(slot)] + offset; }
  Place operator+(std::int64_t bytes) const { return {.slot = slot, .offset = offset + bytes}; }
};

/// Where each node that owns memory has it.
using Places = ir::PerNode<Place>;

/// One step of a core, with its kernels and offsets resolved. Many threads may run it at once.
class Instruction {
 public:
  Instruction() = default;
  Instruction(const Instruction&) = delete;
  Instruction& operator=(const Instruction&) = delete;
  virtual ~Instruction() = default;

  virtual void run(Frame frame) const = 0;
};

}  // namespace warmfuse::exec
