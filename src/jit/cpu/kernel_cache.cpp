#include "jit/cpu/kernel_cache.h"

#include "codegen/cpu/name.h"
#include "jit/cpu/linker.h"
#include "jit/cpu/symbols.h"
#include "support/arithmetic.h"
#include "support/log.h"
#include "support/process_mutex.h"
#include "support/settings.h"

namespace warmfuse::exec::cpu {
namespace {

using codegen::cpu::host_target;

struct NamedObject {
  NamedObject(std::string_view name, std::string_view bytes)
      : object(bytes, codegen::cpu::entry_name), symbol(name, bytes, object.entry()) {}

  LinkedObject object;
  Symbol symbol;
};

/// perf's map cannot say that an address has passed to another kernel, so none is given up.
void keep_for_ever(std::shared_ptr<NamedObject> object) {
  const std::scoped_lock lock(process_mutex(Lock::Linker));
  static auto& kept = *new std::vector<std::shared_ptr<NamedObject>>;
  kept.push_back(std::move(object));
}

LoadedCode link(std::string_view name, std::string_view object) {
  auto linked = std::make_shared<NamedObject>(name, object);
  if (settings().perf_map) keep_for_ever(linked);
  void* const entry = linked->object.entry();
  // Code and constants lie on pages of their own, and debuggers have a copy.
  return {.entry = entry,
          .owner = std::move(linked),
          .bytes = round_up(std::ssize(object), 4096) + 4096 + std::ssize(object)};
}

/// In steps of a loop kernel. A matmul's kernels are unrolled, and most take as long as a softmax.
std::int64_t effort_of(const codegen::cpu::Kernel& kernel) {
  const auto* const loop = std::get_if<codegen::LoopKernel>(&kernel);
  return loop != nullptr ? std::ssize(loop->steps) : 30;
}

}  // namespace

KernelHandle request(KernelBatch& batch, const codegen::cpu::Kernel& kernel) {
  static const cache::Key toolchain = toolchain_key(host_target());
  const cache::Key key = key_of(kernel, toolchain);
  return batch.request(key, [&] {
    const auto compile = [kernel] {
      if (log_enabled(Topic::Kernels, LogLevel::Debug)) log_lines(Topic::Kernels, codegen::cpu::to_string(kernel));
      return codegen::cpu::compile(kernel, host_target());
    };
    const std::string name = codegen::cpu::name_of(kernel, key);
    return KernelRecipe{
        .name = name, .compile = compile, .load = std::bind_front(link, name), .effort = effort_of(kernel)};
  });
}

}  // namespace warmfuse::exec::cpu
