// The driver's rules: contexts, deferred work, sticky errors, images, limits, and graphs.
#include <unistd.h>

#include <array>
#include <thread>

#include "simulator/tests/fixture.h"

namespace warmfuse::simulator {
namespace {

constexpr const char* driver_source = "KERNEL add(float* x, float amount) { x[t] += amount; }";

class Driver : public Simulator {
 protected:
  static const std::string& image() {
    static const std::string compiled = compile(driver_source);
    return compiled;
  }

  void SetUp() override {
    Simulator::SetUp();
    ok(cuModuleLoadData(&module, image().data()));
  }

  static CUresult load_edited(const std::string& from, const std::string& to) {
    std::string edited = image();
    edited.replace(edited.find(from), from.size(), to);
    CUmodule ignored = nullptr;
    return cuModuleLoadData(&ignored, edited.data());
  }

  void begin() { ok(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)); }
  CUresult end() { return cuStreamEndCapture(stream, &graph); }

  void capture_additions(CUdeviceptr x, float amount, int count = 1) {
    begin();
    for (int i = 0; i < count; ++i) ok(launch(module, "add", {1, 1}, x, amount));
    ok(end());
  }

  CUgraphExec instantiate() {
    CUgraphExec executable = nullptr;
    ok(cuGraphInstantiateWithFlags(&executable, graph, 0));
    ok(cuGraphDestroy(graph));
    return executable;
  }

  CUmodule module = nullptr;
  CUgraph graph = nullptr;
};

constexpr CUresult invalid_value = CUDA_ERROR_INVALID_VALUE;

TEST_F(Driver, OnlyVersionedNamesAreExported) {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  EXPECT_NE(dlsym(library, "cuMemAlloc_v2"), nullptr);
  EXPECT_EQ(dlsym(library, "cuMemAlloc"), nullptr);
}

TEST_F(Driver, TheHostCannotReadDeviceMemory) {
  std::array<int, 2> ends{};
  ASSERT_EQ(pipe(ends.data()), 0);
  EXPECT_EQ(write(ends[1], reinterpret_cast<void*>(ramp(1)), 4), -1);  // NOLINT(performance-no-int-to-ptr)
  EXPECT_EQ(errno, EFAULT);
  for (const int end : ends) close(end);
}

TEST_F(Driver, TheCurrentContextBelongsToAThread) {
  CUresult result = CUDA_SUCCESS;
  std::thread([&] { result = cuStreamSynchronize(stream); }).join();
  EXPECT_TRUE(caught(result, CUDA_ERROR_INVALID_CONTEXT, "no current context"));
}

TEST_F(Driver, ThreadsMayShareTheDevice) {
  const CUdeviceptr x = ramp(1);
  CUcontext context = nullptr;
  ok(cuCtxGetCurrent(&context));
  std::vector<std::jthread> threads(4);
  for (auto& thread : threads) {
    thread = std::jthread([&] {
      ok(cuCtxSetCurrent(context));
      for (int i = 0; i < 100; ++i) ok(run(module, "add", {1, 1}, x, 1.0F));
    });
  }
  threads.clear();
  EXPECT_EQ(download(x, 1)[0], 400);
}

TEST_F(Driver, WorkWaitsForASynchronisationAndReadsPinnedMemoryThen) {
  auto* host = static_cast<float*>(allocate_pinned(8));
  const CUdeviceptr x = allocate(4);
  host[0] = host[1] = 1;
  ok(cuMemcpyHtoDAsync(x, host, 4, stream));
  ok(cuMemcpyDtoHAsync(host + 1, x, 4, stream));
  host[0] = 2;
  EXPECT_EQ(cuStreamQuery(stream), CUDA_ERROR_NOT_READY);
  EXPECT_EQ(host[1], 1);
  ok(cuStreamSynchronize(stream));
  EXPECT_EQ(host[1], 2);
}

TEST_F(Driver, AnotherStreamNeedsAnEvent) {
  CUstream other = nullptr;
  CUevent event = nullptr;
  ok(cuStreamCreate(&other, CU_STREAM_NON_BLOCKING));
  ok(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
  const CUdeviceptr x = ramp(1);
  ok(cuStreamSynchronize(stream));
  ok(cuMemsetD32Async(x, 7, 1, other));
  ok(cuEventRecord(event, other));
  EXPECT_EQ(download<int>(x, 1)[0], 0);
  ok(cuStreamWaitEvent(stream, event, 0));
  EXPECT_EQ(download<int>(x, 1)[0], 7);
  ok(cuStreamDestroy(other));
  EXPECT_TRUE(caught(cuStreamSynchronize(other), CUDA_ERROR_INVALID_HANDLE, "destroyed"));
}

TEST_F(Driver, AFaultSurfacesLaterAndSticks) {
  ok(launch(module, "add", {1, 2}, ramp(1), 1.0F));
  EXPECT_EQ(cuStreamSynchronize(stream), CUDA_ERROR_ILLEGAL_ADDRESS);
  CUdeviceptr x = 0;
  EXPECT_EQ(cuMemAlloc(&x, 4), CUDA_ERROR_ILLEGAL_ADDRESS);
}

TEST_F(Driver, CopiesAreCheckedAndCarryWhatWasNeverWritten) {
  std::array<float, 2> host{};
  const CUdeviceptr x = ramp(2);
  EXPECT_TRUE(caught(cuMemcpyHtoDAsync(x + 4, host.data(), 8, stream), invalid_value, "out of bounds"));
  ok(cuMemcpyDtoDAsync(x + 4, allocate(4), 4, stream));
  EXPECT_TRUE(
      caught(cuMemcpyDtoHAsync(host.data(), x, 8, stream), CUDA_ERROR_LAUNCH_FAILED, "byte 4 was never written"));
}

TEST_F(Driver, WorkGoesOnAfterRunningOutOfMemory) {
  const Counters before = control()->counters();
  const int64_t limit = control()->set_memory_limit(before.live_bytes + 1000);
  CUdeviceptr x = 0;
  EXPECT_EQ(cuMemAlloc(&x, 1001), CUDA_ERROR_OUT_OF_MEMORY);
  EXPECT_EQ(cuMemAlloc(&x, 1000), CUDA_SUCCESS);
  EXPECT_EQ(control()->counters().live_bytes, before.live_bytes + 1000);
  EXPECT_TRUE(caught(cuMemFree(x + 256), invalid_value, "not the start"));
  ok(cuMemFree(x));
  EXPECT_EQ(control()->counters().synchronizations, before.synchronizations + 1);
  control()->set_memory_limit(limit);
}

TEST_F(Driver, LaunchLimits) {
  const CUdeviceptr x = ramp(32);
  EXPECT_TRUE(caught(launch(module, "add", {0, 32}, x, 1.0F), invalid_value, "0 blocks"));
  EXPECT_TRUE(caught(launch(module, "add", {1, 1025}, x, 1.0F), invalid_value, "1025 threads"));
  EXPECT_TRUE(caught(launch(module, "add", {1, 32, 50000}, x, 1.0F), invalid_value, "dynamic shared memory"));
  CUfunction function = nullptr;
  ok(cuModuleGetFunction(&function, module, "add"));
  ok(cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 50000));
  ok(run(module, "add", {1, 32, 50000}, x, 1.0F));
  EXPECT_TRUE(caught(cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 228 << 10),
                     invalid_value, "no room"));

  size_t offset = 0, bytes = 0;
  ok(cuFuncGetParamInfo(function, 1, &offset, &bytes));
  EXPECT_EQ(std::pair(offset, bytes), std::pair(size_t{8}, size_t{4}));
  int registers = 0;
  ok(cuFuncGetAttribute(&registers, CU_FUNC_ATTRIBUTE_NUM_REGS, function));
  EXPECT_GE(registers, 4);
}

TEST_F(Driver, WhatCannotBeInterpretedIsRefused) {
  EXPECT_TRUE(caught(cuModuleLoadData(&module, "\177ELF"), CUDA_ERROR_INVALID_IMAGE, "real cubin"));
  EXPECT_TRUE(caught(load_edited("sm_90", "sm_80"), CUDA_ERROR_NO_BINARY_FOR_GPU, "for sm_80"));
  EXPECT_TRUE(caught(load_edited("add.f32", "vadd.f32"), CUDA_ERROR_INVALID_PTX, "unknown opcode"));
  EXPECT_TRUE(caught(load_edited("add.f32", "add.relu.f32"), CUDA_ERROR_INVALID_PTX, "unknown modifier .relu"));
}

TEST_F(Driver, AGraphFreezesItsArgumentsUntilItIsUpdated) {
  const CUdeviceptr x = ramp(1);
  const Counters before = control()->counters();
  capture_additions(x, 1);
  const auto executable = instantiate();
  EXPECT_EQ(download(x, 1)[0], 0);
  ok(cuGraphLaunch(executable, stream));
  ok(cuGraphLaunch(executable, stream));

  CUgraphExecUpdateResultInfo info{};
  capture_additions(x, 100, 2);
  EXPECT_EQ(cuGraphExecUpdate(executable, graph, &info), CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE);
  EXPECT_EQ(info.result, CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED);
  capture_additions(x, 10);
  ok(cuGraphExecUpdate(executable, graph, &info));
  ok(cuGraphLaunch(executable, stream));
  ok(cuGraphExecDestroy(executable));
  EXPECT_EQ(download(x, 1)[0], 12);
  EXPECT_EQ(control()->counters().graph_launches, before.graph_launches + 3);
  EXPECT_EQ(control()->counters().graph_updates, before.graph_updates + 1);
}

TEST_F(Driver, AGraphMayNotOutliveItsMemoryOrItsModule) {
  CUdeviceptr x = 0;
  ok(cuMemAlloc(&x, 4));
  ok(cuMemsetD8Async(x, 0, 4, stream));
  capture_additions(x, 1);
  const auto executable = instantiate();
  ok(cuGraphLaunch(executable, stream));
  ok(cuMemFree(x));
  ok(cuGraphLaunch(executable, stream));
  EXPECT_TRUE(caught(cuStreamSynchronize(stream), CUDA_ERROR_ILLEGAL_ADDRESS, "use after free"));
  ok(cuModuleUnload(module));
  ok(cuGraphLaunch(executable, stream));
  EXPECT_TRUE(caught(cuStreamSynchronize(stream), CUDA_ERROR_LAUNCH_FAILED, "use after unload"));
}

TEST_F(Driver, AForbiddenCallSpoilsTheCapture) {
  CUdeviceptr x = 0;
  for (int call = 0; call < 3; ++call) {
    begin();
    const CUresult result = call == 0   ? cuMemAlloc(&x, 4)
                            : call == 1 ? cuStreamSynchronize(stream)
                                        : cuModuleLoadData(&module, image().data());
    EXPECT_TRUE(caught(result, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "captur"));
    EXPECT_TRUE(caught(end(), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "spoiled"));
    EXPECT_EQ(graph, nullptr);
  }
}

TEST_F(Driver, ASideStreamMustRejoinTheCapture) {
  CUstream side = nullptr;
  CUevent event = nullptr;
  ok(cuStreamCreate(&side, CU_STREAM_NON_BLOCKING));
  ok(cuEventCreate(&event, 0));
  const CUdeviceptr x = allocate(4);
  const auto fork = [&] {
    begin();
    ok(cuEventRecord(event, stream));
    ok(cuStreamWaitEvent(side, event, 0));
    ok(cuMemsetD32Async(x, 7, 1, side));
  };
  fork();
  EXPECT_TRUE(caught(end(), CUDA_ERROR_STREAM_CAPTURE_UNJOINED, "not joined"));
  fork();
  ok(cuEventRecord(event, side));
  ok(cuStreamWaitEvent(stream, event, 0));
  ok(end());
  ok(cuGraphLaunch(instantiate(), stream));
  EXPECT_EQ(download<int>(x, 1)[0], 7);
}

}  // namespace
}  // namespace warmfuse::simulator
