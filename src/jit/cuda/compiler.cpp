#include "jit/cuda/compiler.h"

#include <algorithm>
#include <array>
#include <memory>
#include <vector>

#include "jit/cuda/gpu.h"
#include "support/dump.h"
#include "support/error.h"
#include "support/log.h"

namespace warmfuse::exec::cuda {
namespace {

constexpr auto options = std::to_array<const char*>({
    "--std=c++17",
    "--device-as-default-execution-space",
    // A value that is computed again must have the same bits, so nothing is contracted behind the program's back.
    "--fmad=false",
    // Other threads are compiling too.
    "--modify-stack-limit=false",
    "--disable-warnings",
    "--ptxas-options=-v",
});

constexpr int oldest_architecture = 75;

std::string read(nvrtcProgram program, nvrtcResult (*size_of)(nvrtcProgram, std::size_t*),
                 nvrtcResult (*get)(nvrtcProgram, char*)) {
  std::size_t size = 0;
  check(size_of(program, &size), "reading its results");
  std::string text(size, '\0');
  check(get(program, text.data()), "reading its results");
  return text;
}

struct Compilation {
  /// A cubin, or PTX for a "compute_" target.
  std::string image;
  /// What ptxas says of registers, spills and local memory.
  std::string report;
};

Compilation compile(const std::string& source, const std::string& target) {
  const Nvrtc& library = nvrtc();
  nvrtcProgram program = nullptr;
  check(library.nvrtcCreateProgram(&program, source.c_str(), "kernel.cu", 0, nullptr, nullptr), "starting");
  const std::unique_ptr<nvrtcProgram, decltype(library.nvrtcDestroyProgram)> owner(&program,
                                                                                   library.nvrtcDestroyProgram);
  const std::string architecture = "--gpu-architecture=" + target;
  std::vector<const char*> arguments(options.begin(), options.end());
  arguments.push_back(architecture.c_str());
  // NVRTC's own cache would leave out the report. Before 12.9 it has none, and refuses the option.
  if (library.version >= 12090) arguments.push_back("--no-cache");
  const nvrtcResult result = library.nvrtcCompileProgram(program, static_cast<int>(arguments.size()), arguments.data());
  std::string report = read(program, library.nvrtcGetProgramLogSize, library.nvrtcGetProgramLog);
  report.erase(report.find_last_not_of(std::string_view("\0\n", 2)) + 1);
  if (result == NVRTC_ERROR_COMPILATION)
    internal_error("NVRTC refuses a kernel, which WARMFUSE_DUMP would show: {}", report);
  check(result, fmt::format("compiling a kernel ({})", report));
  return {.image = target.starts_with("sm_") ? read(program, library.nvrtcGetCUBINSize, library.nvrtcGetCUBIN)
                                             : read(program, library.nvrtcGetPTXSize, library.nvrtcGetPTX),
          .report = std::move(report)};
}

/// ptxas may spill a few values to fit one more block on a multiprocessor. It is then told not to.
std::string compile_without_spills(const std::string& source, const std::string& target) {
  Compilation compiled = compile(source, target);
  const auto says = [&](std::string_view text) { return compiled.report.find(text) != std::string::npos; };
  if (says("spill stores") && !says(" 0 bytes spill stores"))
    compiled = compile("#define ALL_REGISTERS\n" + source, target);
  log_lines(Topic::Cuda, compiled.report);
  return std::move(compiled.image);
}

LoadedCode load(Gpu& gpu, std::string_view image, const std::string& name, int shared_bytes) {
  const CurrentContext context(gpu.context());
  CUmodule module = nullptr;
  const std::string terminated(image);
  CUresult result = driver().cuModuleLoadData(&module, terminated.c_str());
  if (result == CUDA_ERROR_OUT_OF_MEMORY && !gpu.is_tuning) {
    gpu.release_idle_memory();
    result = driver().cuModuleLoadData(&module, terminated.c_str());
  }
  check(result, "loading a kernel");
  const std::shared_ptr<void> owner(module, [device = gpu.device](CUmodule loaded) {
    const Gpu* const open = Gpu::if_open(device);
    if (open == nullptr) return;
    const CurrentContext current(open->context());
    driver().cuStreamSynchronize(open->stream());  // The kernel may still be queued.
    driver().cuModuleUnload(loaded);
  });
  CUfunction function = nullptr;
  check(driver().cuModuleGetFunction(&function, module, name.c_str()), "loading a kernel");
  if (shared_bytes != 0) {
    check(driver().cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes),
          "giving a kernel its shared memory");
  }
  return {.entry = function, .owner = owner, .bytes = std::ssize(image)};
}

}  // namespace

std::string target_for(int architecture) {
  if (architecture < oldest_architecture) {
    fail("it is sm_{}, and warmfuse needs sm_{} or later", architecture, oldest_architecture);
  }
  static const std::vector<int> supported = [] {
    int count = 0;
    check(nvrtc().nvrtcGetNumSupportedArchs(&count), "listing its targets");
    std::vector<int> list(static_cast<std::size_t>(count));
    check(nvrtc().nvrtcGetSupportedArchs(list.data()), "listing its targets");
    return list;
  }();
  const auto next = std::ranges::upper_bound(supported, architecture);
  if (next == supported.begin())
    fail("NVRTC {} does not compile for sm_{}", version_text(nvrtc().version), architecture);
  return fmt::format("{}_{}", next[-1] == architecture ? "sm" : "compute", next[-1]);
}

KernelHandle request(KernelBatch& batch, Gpu& gpu, const codegen::cuda::Kernel& kernel) {
  static const cache::Key toolchain = [] {
    cache::Hasher hasher;
    for (const char* const option : options) hasher.add(std::string_view(option));
    return hasher.add(nvrtc().version).finish();
  }();
  // A loaded kernel belongs to one GPU's context.
  const cache::Key key = cache::Hasher()
                             .add(key_of(kernel))
                             .add(toolchain)
                             .add(gpu.properties.architecture)
                             .add(gpu.device.index())
                             .finish();
  return batch.request(key, [&] {
    const std::string name = name_of(kernel);
    const auto* const attention = std::get_if<codegen::cuda::AttentionSpec>(&kernel);
    const int shared_bytes = attention == nullptr ? 0 : attention->tiling.shared_bytes;
    const auto make = [kernel, name, &gpu] {
      const std::string source = source_of(kernel);
      if (dump_enabled()) dump_kernel(name, "cu", source);
      return compile_without_spills(source, target_for(gpu.properties.architecture));
    };
    const auto load_image = [name, shared_bytes, &gpu](std::string_view image) {
      return load(gpu, image, name, shared_bytes);
    };
    return KernelRecipe{.name = name, .compile = make, .load = load_image};
  });
}

}  // namespace warmfuse::exec::cuda
