#include "simulator/tests/fixture.h"

#include <nvrtc.h>

#include <array>
#include <numeric>
#include <stdexcept>

namespace warmfuse::simulator {

void ok(CUresult result) {
  if (result != CUDA_SUCCESS)
    throw std::runtime_error("error " + std::to_string(result) + ": " + control()->diagnosis());
}

std::string compile(const std::string& source, int architecture) {
  const std::string text = "#define KERNEL extern \"C\" __global__ void\n#define t ((int)threadIdx.x)\n" + source;
  const std::string target = "-arch=sm_" + std::to_string(architecture);
  const std::array options = {target.c_str(), "--no-cache", "--ptxas-options=-v"};
  nvrtcProgram program = nullptr;
  nvrtcCreateProgram(&program, text.c_str(), "test.cu", 0, nullptr, nullptr);
  const bool compiled = nvrtcCompileProgram(program, options.size(), options.data()) == NVRTC_SUCCESS;
  size_t size = 0;
  (compiled ? nvrtcGetCUBINSize : nvrtcGetProgramLogSize)(program, &size);
  std::string result(size, '\0');
  (compiled ? nvrtcGetCUBIN : nvrtcGetProgramLog)(program, result.data());
  nvrtcDestroyProgram(&program);
  if (!compiled) throw std::runtime_error(result);
  return result;
}

CUmodule load(const std::string& source, int architecture) {
  std::string image = compile(source, architecture);
  // The device is an sm_90. Relabelled, it takes the code that was emitted for an older one.
  image.replace(image.find(".target sm_"), 13, ".target sm_90");
  CUmodule module = nullptr;
  ok(cuModuleLoadData(&module, image.data()));
  return module;
}

void Simulator::SetUp() {
  ASSERT_NE(control(), nullptr) << "libcuda.so.1 is not the simulator's";
  CUcontext context = nullptr;
  ok(cuInit(0));
  ok(cuDevicePrimaryCtxRetain(&context, 0));
  ok(cuCtxPushCurrent(context));
  ok(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
}

void Simulator::TearDown() {
  if (!stream) return;
  control()->recover();
  for (const CUdeviceptr address : allocations_) ok(cuMemFree(address));
  for (void* host : pinned_) ok(cuMemFreeHost(host));
  ok(cuStreamDestroy(stream));
  ok(cuCtxPopCurrent(nullptr));
  ok(cuDevicePrimaryCtxRelease(0));
}

CUdeviceptr Simulator::allocate(size_t bytes) {
  ok(cuMemAlloc(&allocations_.emplace_back(), bytes));
  return allocations_.back();
}

void* Simulator::allocate_pinned(size_t bytes) {
  ok(cuMemAllocHost(&pinned_.emplace_back(), bytes));
  return pinned_.back();
}

CUdeviceptr Simulator::ramp(size_t count) {
  std::vector<float> values(count);
  std::iota(values.begin(), values.end(), 0.0F);
  return upload(values);
}

testing::AssertionResult Simulator::caught(int result, int expected, const std::string& words) {
  const std::string diagnosis = control()->diagnosis();
  control()->recover();
  if (result == expected && diagnosis.find(words) != std::string::npos) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "got " << result << " with the diagnosis: " << diagnosis;
}

}  // namespace warmfuse::simulator
