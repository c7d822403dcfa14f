// The device's copy bandwidth, and an all-reduce on one rank.
#include <dlfcn.h>

#include <cstdlib>

#if __has_include(<nccl.h>)
#include <nccl.h>
#endif

#include "gpu_probe/check.h"
#include "gpu_probe/gpu.h"

namespace warmfuse::probe {

double Gpu::copy_gbps(size_t bytes) {
  constexpr int repeats = 10;
  CUdeviceptr block = 0;
  CHECK(cuMemAlloc(&block, 2 * bytes));
  CHECK(cuMemsetD8Async(block, 1, 2 * bytes, stream_));
  CHECK(cuEventRecord(start_, stream_));
  for (int i = 0; i < repeats; ++i) CHECK(cuMemcpyDtoDAsync(block + bytes, block, bytes, stream_));
  CHECK(cuEventRecord(end_, stream_));
  CHECK(cuEventSynchronize(end_));
  float milliseconds = 0;
  CHECK(cuEventElapsedTime(&milliseconds, start_, end_));
  CHECK(cuMemFree(block));
  return 2.0 * repeats * bytes / (1e6 * milliseconds);
}

#if __has_include(<nccl.h>)

std::optional<bool> Gpu::all_reduce_is_right() {
  void* const nccl = dlopen("libnccl.so.2", RTLD_NOW);
  if (!nccl) return std::nullopt;
  const auto symbol = [&](const char* name) {
    void* const found = dlsym(nccl, name);
    if (!found) throw std::runtime_error(fmt::format("libnccl.so.2 has no {}", name));
    return found;
  };
#define NCCL(function, ...)                                                                                    \
  if (const int status = reinterpret_cast<decltype(&(function))>(symbol(#function))(__VA_ARGS__); status != 0) \
  throw std::runtime_error(fmt::format(#function " failed with error {}", status))

  setenv("NCCL_SOCKET_IFNAME", "lo", 1);  // Making an id opens a listening socket.
  ncclUniqueId id;
  ncclComm_t communicator = nullptr;
  NCCL(ncclGetUniqueId, &id);
  NCCL(ncclCommInitRank, &communicator, 1, id, 0);
  const auto reduce = [&] {
    NCCL(ncclAllReduce, pointer(a_), pointer(b_), 3, ncclFloat32, ncclSum, communicator, stream_);
  };
  const auto returns = [&](const Values& values, const auto& launch) {
    const auto bytes = encode(values, CUDA_R_32F);
    upload(a_, bytes);
    launch();
    return download(b_, bytes.size()) == bytes;
  };
  bool right = returns({1, 2, 3}, reduce);

  CUgraph graph = nullptr;
  CUgraphExec executable = nullptr;
  CHECK(cuStreamBeginCapture(stream_, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
  reduce();
  CHECK(cuStreamEndCapture(stream_, &graph));
  CHECK(cuGraphInstantiate(&executable, graph, 0));
  for (const double first : {4, 7}) {
    right = returns({first, 5, 6}, [&] { CHECK(cuGraphLaunch(executable, stream_)); }) && right;
  }
  CHECK(cuGraphExecDestroy(executable));
  CHECK(cuGraphDestroy(graph));
  NCCL(ncclCommDestroy, communicator);
  return right;
}

#else

std::optional<bool> Gpu::all_reduce_is_right() { return std::nullopt; }

#endif

}  // namespace warmfuse::probe
