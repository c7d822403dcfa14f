#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace warmfuse::exec::cpu {

/// An entry of the list that debuggers read, laid out as GDB's JIT interface prescribes.
struct DebuggerEntry {
  DebuggerEntry* next = nullptr;
  DebuggerEntry* previous = nullptr;
  const char* object = nullptr;
  std::uint64_t size = 0;
};

/// Gives a linked kernel its name in gdb and lldb for as long as this lives, and under WARMFUSE_PERF_MAP in perf.
class Symbol {
 public:
  /// `object` is the ELF file, with one function, that was linked to `address`.
  Symbol(std::string_view name, std::string_view object, const void* address);
  Symbol(const Symbol&) = delete;
  Symbol& operator=(const Symbol&) = delete;
  ~Symbol();

 private:
  std::string image_;
  DebuggerEntry entry_;
};

}  // namespace warmfuse::exec::cpu
