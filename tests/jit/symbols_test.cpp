// Reads the list of generated code as a debugger does.

#include <gtest/gtest.h>
#include <llvm-c/Core.h>
#include <llvm-c/Object.h>

#include <map>

#include "jit/cpu/kernel_cache.h"
#include "jit/cpu/symbols.h"

struct DebuggerView {
  std::uint32_t version;
  std::uint32_t action;
  const warmfuse::exec::cpu::DebuggerEntry* changed;
  const warmfuse::exec::cpu::DebuggerEntry* first;
};
extern const DebuggerView debugger_view asm("__jit_debug_descriptor");

namespace warmfuse::exec::cpu {
namespace {

using Addresses = std::map<std::string, std::uint64_t>;

Addresses known_kernels() {
  Addresses found;
  for (const DebuggerEntry* entry = debugger_view.first; entry != nullptr; entry = entry->next) {
    LLVMMemoryBufferRef bytes = LLVMCreateMemoryBufferWithMemoryRangeCopy(entry->object, entry->size, "");
    char* error = nullptr;
    LLVMBinaryRef object = LLVMCreateBinary(bytes, nullptr, &error);
    if (object == nullptr) throw std::runtime_error(error);
    LLVMSymbolIteratorRef symbol = LLVMObjectFileCopySymbolIterator(object);
    for (; LLVMObjectFileIsSymbolIteratorAtEnd(object, symbol) == 0; LLVMMoveToNextSymbol(symbol)) {
      const std::string name = LLVMGetSymbolName(symbol);
      if (name.starts_with("wf_")) found[name] = LLVMGetSymbolAddress(symbol);
    }
    LLVMDisposeSymbolIterator(symbol);
    LLVMDisposeBinary(object);
    LLVMDisposeMemoryBuffer(bytes);
  }
  return found;
}

TEST(Symbols, ADebuggerKnowsEachKernelForAsLongAsItLives) {
  std::vector<KernelHandle> kernels;
  {
    KernelBatch batch;
    for (const int width : {8, 16, 32}) {
      kernels.push_back(
          request(batch, codegen::cpu::PackKernel{.dtype = DType::Float32, .width = width, .transposed = false}));
    }
    batch.load();
  }
  for (const int next : {1, 1, 0}) {
    Addresses expected;
    for (const KernelHandle& kernel : kernels) expected[kernel->name()] = kernel->as<std::uint64_t>();
    EXPECT_EQ(known_kernels(), expected);
    kernels.erase(kernels.begin() + next);
  }
  EXPECT_EQ(debugger_view.first, nullptr);
}

}  // namespace
}  // namespace warmfuse::exec::cpu
