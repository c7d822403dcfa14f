#include "codegen/cpu/target.h"

#include <fmt/ranges.h>
#include <llvm/ADT/StringMap.h>
#include <llvm/Config/llvm-config.h>
#include <llvm/TargetParser/Host.h>
#include <llvm/TargetParser/Triple.h>
#include <sys/auxv.h>

#include <algorithm>
#include <vector>

#include "support/error.h"
#include "support/settings.h"

namespace warmfuse::codegen::cpu {

namespace {

/// LLVM's list of host features leaves this one out.
bool has_neon_bf16() {
#ifdef HWCAP2_BF16
  return (getauxval(AT_HWCAP2) & HWCAP2_BF16) != 0;
#else
  return false;
#endif
}

/// On Intel's processors, vdpbf16ps is slower than two FMAs.
bool has_fast_pair_dot() {
#ifdef __x86_64__
  return !__builtin_cpu_is("intel");
#else
  return false;
#endif
}

}  // namespace

Target detect_target(std::string_view limit) {
  const llvm::StringMap<bool> host = llvm::sys::getHostCPUFeatures();
  std::vector<std::string> features;
  for (const auto& feature : host) features.push_back((feature.second ? "+" : "-") + feature.first().str());
  std::ranges::sort(features);
  Target target{.triple = llvm::sys::getProcessTriple(),
                .cpu = llvm::sys::getHostCPUName().str(),
                .features = fmt::format("{}", fmt::join(features, ","))};
  if (limit == "emulate-bf16") target.pair_dot = PairDot::Emulated;
  if (limit == "emulate-amx") target.amx = Amx::Emulated;
  if (!llvm::Triple(target.triple).isX86()) {
    if (limit == "native" && has_neon_bf16()) {
      target.features += target.features.empty() ? "+bf16" : ",+bf16";
      target.pair_dot = PairDot::Native;
    }
    target.vector_registers = 32;
    return target;
  }

  const bool avx2 = limit != "baseline" && host.lookup("avx2") && host.lookup("fma") && host.lookup("bmi2");
  const bool avx512 =
      avx2 && limit != "avx2" && host.lookup("avx512vl") && host.lookup("avx512bw") && host.lookup("avx512dq");
  target.vector_bytes = avx512 ? 64 : avx2 ? 32 : 16;
  target.vector_registers = avx512 ? 32 : 16;
  if (limit == "native" && avx512 && host.lookup("avx512bf16") && has_fast_pair_dot())
    target.pair_dot = PairDot::Native;
  if (limit == "native" && avx512 && host.lookup("amx-tile") && host.lookup("amx-bf16")) target.amx = Amx::Native;
  if (limit != "native" && !limit.starts_with("emulate")) {
    target.cpu = avx512 ? "x86-64-v4" : avx2 ? "x86-64-v3" : "x86-64";
    target.features.clear();
  }
  return target;
}

const Target& host_target() {
  static const Target* const target = new Target(detect_target(settings().cpu));
  return *target;
}

cache::Key toolchain_key(const Target& target) {
  cache::Hasher hasher;
  hasher.add(target.triple).add(target.cpu).add(target.features).add(target.vector_bytes).add(target.vector_registers);
  return hasher.add(target.pair_dot).add(target.amx).add(LLVM_VERSION_STRING).add(WARMFUSE_EMITTER_VERSION).finish();
}

}  // namespace warmfuse::codegen::cpu
