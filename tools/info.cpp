#include <llvm/Config/llvm-config.h>
#include <unistd.h>

#include <fstream>
#include <string>

#include "codegen/cpu/target.h"
#include "jit/cpu/cpu_count.h"
#include "jit/cpu/thread_pool.h"
#include "jit/cuda/info.h"
#include "support/error.h"
#include "support/text.h"
#include "tools/commands.h"
#include "tools/table.h"
#include "warmfuse/version.h"

namespace warmfuse::tools {
namespace {

void print(std::string_view label, std::string_view text) { fmt::print("{:<11}{}\n", label, printable(text)); }

std::string processor_name() {
  std::ifstream file("/proc/cpuinfo");
  for (std::string line; std::getline(file, line);) {
    const std::size_t colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) return line.substr(colon + 2);
  }
  return codegen::cpu::detect_target("native").cpu;
}

}  // namespace

void info() {
  const codegen::cpu::Target& target = codegen::cpu::host_target();
  print("warmfuse", std::string(version()) + ", with LLVM " LLVM_VERSION_STRING ", built by compiler " __VERSION__);
  print("processor", fmt::format("{}, with {} of memory", processor_name(),
                                 format_bytes(static_cast<double>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE)))));
  print("target", fmt::format("{} on {}: {} vector registers of {} bits", target.cpu, target.triple,
                              target.vector_registers, target.vector_bytes * 8));
  print("threads", fmt::format("{}; {} can run at once", exec::cpu::thread_count(), exec::cpu::available_cpus()));
  for (const std::string& line : exec::cuda::describe_devices()) print("GPU", line);
  try {
    cache_stats({});
  } catch (const Error& error) {
    fmt::print("{}\n", printable(error.what()));
  }
  for (char** variable = environ; *variable != nullptr; ++variable) {
    if (std::string_view(*variable).starts_with("WARMFUSE_")) print("setting", *variable);
  }
}

}  // namespace warmfuse::tools
