#pragma once

#include <cstdint>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace warmfuse::exec::cpu {

/// How a thread rounds, and whether it treats subnormal numbers as zero.
class FloatMode {
 public:
  static FloatMode current() {
    FloatMode mode;
    mode.bits_ = read() & ~status_bits;
    return mode;
  }

  FloatMode flushing(bool flushes) const {
    FloatMode mode;
    mode.bits_ = flushes ? bits_ | flush_bits : bits_ & ~flush_bits;
    return mode;
  }

  /// Makes it the calling thread's.
  void enter() const {
    const std::uint64_t now = read();
    if ((now & ~status_bits) != bits_) write(bits_ | (now & status_bits));
  }

 private:
#ifdef __x86_64__
  static constexpr std::uint64_t status_bits = 0x3F;
  static constexpr std::uint64_t flush_bits = 0x8040;  // For results and for operands.
  static std::uint64_t read() { return _mm_getcsr(); }
  static void write(std::uint64_t bits) { _mm_setcsr(static_cast<unsigned>(bits)); }
#else
  static constexpr std::uint64_t status_bits = 0;
  static constexpr std::uint64_t flush_bits = 1 << 24;
  static std::uint64_t read() {
    std::uint64_t bits = 0;
    asm volatile("mrs %0, fpcr" : "=r"(bits));
    return bits;
  }
  static void write(std::uint64_t bits) { asm volatile("msr fpcr, %0" : : "r"(bits)); }
#endif

  std::uint64_t bits_ = 0;
};

/// Puts this thread, and its parallel loops, in a mode until the end of the scope.
class FloatModeScope {
 public:
  explicit FloatModeScope(FloatMode mode) { mode.enter(); }
  FloatModeScope(const FloatModeScope&) = delete;
  FloatModeScope& operator=(const FloatModeScope&) = delete;
  ~FloatModeScope() { outer_.enter(); }

 private:
  FloatMode outer_ = FloatMode::current();
};

}  // namespace warmfuse::exec::cpu
