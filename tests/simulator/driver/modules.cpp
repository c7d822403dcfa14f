// Modules, functions and launches.
#include <algorithm>
#include <sstream>

#include "simulator/driver/device.h"
#include "simulator/driver/streams.h"
#include "simulator/image.h"
#include "simulator/ptx/kernel.h"

namespace warmfuse::simulator {
namespace {

constexpr int default_shared_bytes = 48 << 10;

struct Function {
  Kernel kernel;
  int registers = 0;  ///< 0 if the image was compiled without ptxas's report.
  int max_dynamic_shared_bytes = 0;
  bool is_loaded = true;

  /// A block's registers must fit in 65536. Each of four schedulers gives its quarter to whole warps, 256 at a time.
  int max_threads() const {
    const int warps = registers == 0 ? 32 : 16384 / ((registers + 7) / 8 * 256) * 4;
    return std::min(kernel.max_threads, warps * warp_size);
  }
};

struct Module {
  std::map<std::string, uint64_t> globals;
  std::map<std::string, CUfunction> functions;
};

using Modules = Handles<CUmodule, Module>;
using Functions = Handles<CUfunction, Function>;

/// Removes the header from an image, and returns its kernels' register counts. Bare PTX is an image too.
std::map<std::string, int> take_header(std::string_view& image) {
  if (image.starts_with("\177ELF")) {
    fail(CUDA_ERROR_INVALID_IMAGE,
         "a real cubin holds no PTX to interpret. Compile with the simulator's libnvrtc, and keep its images and real "
         "cubins in different cache folders");
  }
  std::map<std::string, int> registers;
  if (!image.starts_with(image_header)) return registers;
  const size_t end = image.find("\n\n");
  if (end == std::string_view::npos) fail(CUDA_ERROR_INVALID_IMAGE, "the image is cut short");
  std::istringstream lines(std::string(image.substr(image_header.size() - 1, end + 1 - image_header.size())));
  for (std::string name; lines >> name;) lines >> registers[name];
  image.remove_prefix(end + 2);
  return registers;
}

uint64_t allocate_global(const Declaration& variable) {
  const Region& region = device().memory.allocate(variable.bytes, "global " + variable.name);
  std::byte* data = device().memory.write(region.base, region.size);
  const size_t width = variable.type.bits / 8;
  if (variable.values.size() * width > variable.bytes)
    fail(CUDA_ERROR_INVALID_PTX, "{} has too many values", variable.name);
  for (size_t i = 0; i < variable.values.size(); ++i) std::memcpy(data + i * width, &variable.values[i], width);
  return region.base;
}

std::shared_ptr<Module> load(std::string_view image) {
  auto registers = take_header(image);
  const auto ptx = std::make_shared<const std::string>(image);
  const ModuleSyntax syntax = parse_ptx(*ptx);
  const int own = device().architecture;
  if (syntax.architecture / 10 != own / 10 || syntax.architecture > own) {
    fail(CUDA_ERROR_NO_BINARY_FOR_GPU, "the image is for sm_{} and the device is sm_{}", syntax.architecture, own);
  }
  const auto module = std::make_shared<Module>();
  for (const Declaration& variable : syntax.variables) {
    if (variable.space != Space::Shared) module->globals[variable.name] = allocate_global(variable);
  }
  for (const FunctionSyntax& entry : syntax.functions) {
    if (!entry.is_entry) continue;
    const auto function = std::make_shared<Function>();
    function->kernel = decode_kernel(syntax, entry, module->globals);
    function->kernel.ptx = ptx;
    function->registers = registers[entry.name];
    function->max_dynamic_shared_bytes = default_shared_bytes - static_cast<int>(function->kernel.static_shared_bytes);
    module->functions[entry.name] = Functions::all().add(function);
  }
  return module;
}

int attribute_value(const Function& function, CUfunction_attribute attribute) {
  switch (attribute) {
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return function.max_threads();
    case CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES: return static_cast<int>(function.kernel.static_shared_bytes);
    case CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES: return static_cast<int>(function.kernel.local_bytes);
    case CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: return function.max_dynamic_shared_bytes;
    case CU_FUNC_ATTRIBUTE_NUM_REGS:
      if (function.registers == 0) fail(CUDA_ERROR_NOT_SUPPORTED, "registers are known only with --ptxas-options=-v");
      return function.registers;
    default: fail(CUDA_ERROR_NOT_SUPPORTED, "attribute {} is not simulated", static_cast<int>(attribute));
  }
}

void check_limits(const Function& function, const Launch& launch) {
  const std::string& name = function.kernel.name;
  constexpr std::array<uint32_t, 3> max_grid = {INT32_MAX, 65535, 65535}, max_block = {1024, 1024, 64};
  for (int axis = 0; axis < 3; ++axis) {
    if (launch.grid[axis] - 1 >= max_grid[axis] || launch.block[axis] - 1 >= max_block[axis]) {
      fail(CUDA_ERROR_INVALID_VALUE, "launch limits: {} has {} blocks of {} threads along {}", name, launch.grid[axis],
           launch.block[axis], "xyz"[axis]);
    }
  }
  const auto threads = static_cast<int>(launch.block[0] * launch.block[1] * launch.block[2]);
  if (threads > function.kernel.max_threads) {
    fail(CUDA_ERROR_INVALID_VALUE, "launch bounds: {} allows {} threads and was given {}", name,
         function.kernel.max_threads, threads);
  }
  if (threads > function.max_threads()) {
    fail(CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES, "launch limits: {} threads of {} with {} registers each", threads, name,
         function.registers);
  }
  if (launch.dynamic_shared_bytes > static_cast<size_t>(function.max_dynamic_shared_bytes)) {
    fail(CUDA_ERROR_INVALID_VALUE, "launch limits: {} allows {} bytes of dynamic shared memory and was given {}", name,
         function.max_dynamic_shared_bytes, launch.dynamic_shared_bytes);
  }
}

std::vector<std::byte> pack_arguments(const Kernel& kernel, void** values) {
  std::vector<std::byte> packed;
  for (size_t i = 0; i < kernel.parameters.size(); ++i) {
    if (!values || !values[i]) fail(CUDA_ERROR_INVALID_VALUE, "argument {} of {} is missing", i, kernel.name);
    const auto [offset, bytes] = kernel.parameters[i];
    packed.resize(offset + bytes);
    std::memcpy(&packed[offset], values[i], bytes);
  }
  return packed;
}

}  // namespace
}  // namespace warmfuse::simulator

using namespace warmfuse::simulator;

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return entry_point(__func__, Needs::Context, [&] {
    if (!image) fail(CUDA_ERROR_INVALID_VALUE, "the image is null");
    forbid_during_capture();
    await_waiting_kernels();
    out(module) = Modules::all().add(load(static_cast<const char*>(image)));
    ++device().counters.live_modules;
  });
}

CUresult cuModuleUnload(CUmodule handle) {
  return entry_point(__func__, Needs::Context, [&] {
    forbid_during_capture();
    synchronize_device();
    const auto module = Modules::all().remove(handle);
    for (const auto& [name, function] : module->functions) Functions::all().remove(function)->is_loaded = false;
    for (const auto& [name, address] : module->globals) device().memory.release(device().memory.at(address));
    --device().counters.live_modules;
  });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return entry_point(__func__, Needs::Context, [&] {
    const auto& functions = Modules::all().at(module)->functions;
    if (!functions.contains(name)) fail(CUDA_ERROR_NOT_FOUND, "the module has no kernel {}", name);
    out(function) = functions.at(name);
  });
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction function) {
  return entry_point(__func__, Needs::Context,
                     [&] { out(value) = attribute_value(*Functions::all().at(function), attribute); });
}

CUresult cuFuncSetAttribute(CUfunction handle, CUfunction_attribute attribute, int value) {
  return entry_point(__func__, Needs::Context, [&] {
    Function& function = *Functions::all().at(handle);
    if (attribute == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT) return;
    if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)
      fail(CUDA_ERROR_INVALID_VALUE, "that attribute cannot be set");
    if (value < 0 || value > device().max_shared_bytes - static_cast<int>(function.kernel.static_shared_bytes)) {
      fail(CUDA_ERROR_INVALID_VALUE, "launch limits: no room for {} bytes of dynamic shared memory", value);
    }
    function.max_dynamic_shared_bytes = value;
  });
}

CUresult cuFuncGetParamInfo(CUfunction function, size_t index, size_t* offset, size_t* bytes) {
  // Asking past the end is how a caller counts the parameters, so it is not worth a diagnosis.
  CUresult result = CUDA_ERROR_INVALID_VALUE;
  const CUresult error = entry_point(__func__, Needs::Context, [&] {
    const auto& parameters = Functions::all().at(function)->kernel.parameters;
    if (index >= parameters.size()) return;
    out(offset) = parameters[index].offset;
    if (bytes) *bytes = parameters[index].bytes;
    result = CUDA_SUCCESS;
  });
  return error != CUDA_SUCCESS ? error : result;
}

CUresult cuLaunchKernel(CUfunction handle, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void** arguments,
                        void** extra) {
  return entry_point(__func__, Needs::Context, [&] {
    if (extra) fail(CUDA_ERROR_NOT_SUPPORTED, "arguments in `extra` are not simulated");
    const std::shared_ptr<const Function> function = Functions::all().at(handle);
    Launch launch{{grid_x, grid_y, grid_z},
                  {block_x, block_y, block_z},
                  shared_bytes,
                  pack_arguments(function->kernel, arguments)};
    check_limits(*function, launch);
    const Work work{.kernel = function->kernel.name, .threads = static_cast<int>(block_x * block_y * block_z)};
    enqueue(stream, {Node::Kernel,
                     [function, launch = std::move(launch)] {
                       if (!function->is_loaded) {
                         fail(CUDA_ERROR_LAUNCH_FAILED, "use after unload: a graph runs {}, whose module is gone",
                              function->kernel.name);
                       }
                       device().counters.instructions += run_kernel(function->kernel, launch, device().memory);
                     },
                     false, device().conduct ? device().conduct(work) : Conduct()});
    ++device().counters.launches;
  });
}
