#include "jit/cpu/kernel_cache.h"

#include "jit/cpu/linker.h"
#include "support/arithmetic.h"
#include "support/log.h"

namespace warmfuse::exec::cpu {
namespace {

using codegen::cpu::host_target;

LoadedCode link(std::string_view object) {
  auto linked = std::make_shared<LinkedObject>(object, codegen::cpu::entry_name);
  void* const entry = linked->entry();
  // Code and constants lie on pages of their own.
  return {.entry = entry, .owner = std::move(linked), .bytes = round_up(std::ssize(object), 4096) + 4096};
}

}  // namespace

KernelBatch::KernelBatch() {
  static const cache::Key toolchain = toolchain_key(host_target());
  toolchain_ = toolchain;
}

KernelHandle KernelBatch::request(const codegen::cpu::Kernel& kernel) {
  const cache::Key key = key_of(kernel, toolchain_);
  return request(key, [&] {
    const auto compile = [kernel] {
      if (log_enabled(Topic::Kernels, LogLevel::Debug)) log(Topic::Kernels, codegen::cpu::to_string(kernel));
      return codegen::cpu::compile(kernel, host_target());
    };
    return KernelRecipe{.name = to_string(key), .compile = compile, .load = link};
  });
}

}  // namespace warmfuse::exec::cpu
