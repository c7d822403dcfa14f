#pragma once

#include <ucontext.h>

#include <array>
#include <bit>
#include <cmath>
#include <csignal>
#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace warmfuse::test {

/// While one exists, AMX instructions that this processor lacks are decoded and carried out in a signal handler.
/// So the real machine code runs. It is written from Intel's manual, and shares nothing with the emitter's model.
class TrappedAmx {
 public:
  TrappedAmx() {
    current = this;
    struct sigaction action = {};
    action.sa_sigaction = [](int, siginfo_t*, void* context) {
      current->step(static_cast<ucontext_t*>(context)->uc_mcontext.gregs);
    };
    action.sa_flags = SA_SIGINFO;
    sigaction(SIGILL, &action, &outer_);
  }
  TrappedAmx(const TrappedAmx&) = delete;
  TrappedAmx& operator=(const TrappedAmx&) = delete;
  ~TrappedAmx() { sigaction(SIGILL, &outer_, nullptr); }

  /// Gives the tiles another shape, as another library might.
  void reshape() {
    config_ = {1};
    config_[16] = config_[48] = 4;
  }
  bool is_released() const { return config_[0] == 0; }

  int instructions = 0;
  /// Those for which a processor would raise an exception, or that are unknown here.
  int faults = 0;

 private:
  using Tile = std::array<std::array<std::uint32_t, 16>, 16>;

  int rows(int tile) const { return config_[48 + tile]; }
  int words(int tile) const { return config_[16 + 2 * tile] / 4; }
  void require(bool condition) { faults += condition ? 0 : 1; }

  void step(greg_t* registers) {
    static constexpr std::array names = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                                         REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
    const auto* const code = std::bit_cast<const std::uint8_t*>(registers[REG_RIP]);
    if (code[0] != 0xC4 || (code[1] & 0x1F) != 2) std::abort();
    const int mode = code[4] >> 6;
    const int tile = code[4] >> 3 & 7;
    const int other = code[4] & 7;
    int length = 5;
    greg_t address = 0;
    greg_t stride = 0;
    if (mode != 3) {
      const int sib = other == 4 ? code[length++] : 0x20 | other;
      const int index = (sib >> 3 & 7) | (~code[1] >> 3 & 8);
      stride = index == 4 ? 0 : registers[names[index]] << (sib >> 6);
      require(mode != 0 || (sib & 7) != 5);
      address = registers[names[(sib & 7) | (~code[1] >> 2 & 8)]];
      std::int32_t offset = mode == 1 ? static_cast<std::int8_t>(code[length]) : 0;
      if (mode == 2) std::memcpy(&offset, code + length, 4);
      address += offset;
      length += mode * mode;
    }
    registers[REG_RIP] += length;
    ++instructions;

    const int prefix = code[2] & 3;  // None, 66, F3 or F2.
    if (code[3] == 0x49 && prefix == 0) return configure(mode == 3 ? 0 : address + stride);
    require(config_[0] == 1 && rows(tile) > 0);
    if (code[3] == 0x49 && prefix == 3) {
      tiles_[tile] = {};
    } else if (code[3] == 0x4B) {
      for (int row = 0; row < rows(tile); ++row) {
        void* const memory = std::bit_cast<void*>(address + row * stride);
        void* const own = tiles_[tile][row].data();
        std::memcpy(prefix == 2 ? memory : own, prefix == 2 ? own : memory, config_[16 + 2 * tile]);
      }
    } else {
      require(code[3] == 0x5C && prefix == 2);
      multiply(tile, other, ~code[2] >> 3 & 7);
    }
  }

  void configure(greg_t address) {
    config_ = {};
    tiles_ = {};
    if (address == 0) return;
    std::memcpy(config_.data(), std::bit_cast<const void*>(address), config_.size());
    require(config_[0] == 1);
    for (int i = 1; i < 64; ++i)
      require(config_[i] <= (i >= 16 && i < 32 && i % 2 == 0 ? 64 : i >= 48 && i < 56 ? 16 : 0));
  }

  void multiply(int c, int a, int b) {
    require(c != a && c != b && a != b && rows(c) == rows(a) && words(a) == rows(b) && words(c) == words(b));
    const auto flush = [](float x) { return std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(0.0F, x) : x; };
    const auto half = [&](std::uint32_t word, int which) {
      return flush(std::bit_cast<float>(word >> 16 * which << 16));
    };
    for (int m = 0; m < rows(c); ++m) {
      for (int n = 0; n < words(c); ++n) {
        std::array<float, 2> sums = {};
        for (int k = 0; k < words(a); ++k) {
          for (const int i : {0, 1})
            sums[i] = flush(std::fma(half(tiles_[a][m][k], i), half(tiles_[b][k][n], i), sums[i]));
        }
        std::uint32_t& sum = tiles_[c][m][n];
        sum = std::bit_cast<std::uint32_t>(flush(flush(std::bit_cast<float>(sum)) + flush(sums[0] + sums[1])));
      }
    }
  }

  static inline TrappedAmx* current = nullptr;
  struct sigaction outer_ = {};
  std::array<std::uint8_t, 64> config_ = {};
  std::array<Tile, 8> tiles_ = {};
};

}  // namespace warmfuse::test
