#pragma once

#include <cuda.h>
#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "simulator/control.h"

namespace warmfuse::simulator {

/// Throws with the diagnosis unless the call succeeded.
void ok(CUresult result);

/// The image that the real NVRTC gives for the source.
std::string compile(const std::string& source, int architecture = 90);
/// Compiles and loads. In the source, KERNEL opens a kernel and `t` is threadIdx.x.
CUmodule load(const std::string& source, int architecture = 90);

struct Shape {
  unsigned blocks = 1;
  unsigned threads = 32;
  unsigned shared_bytes = 0;
};

/// A context and a stream. Memory is freed, and any sticky error forgotten, after each test.
class Simulator : public testing::Test {
 protected:
  void SetUp() override;
  void TearDown() override;

  CUdeviceptr allocate(size_t bytes);
  void* allocate_pinned(size_t bytes);

  template <class T>
  CUdeviceptr upload(const std::vector<T>& values) {
    const CUdeviceptr address = allocate(values.size() * sizeof(T));
    ok(cuMemcpyHtoDAsync(address, values.data(), values.size() * sizeof(T), stream));
    return address;
  }
  /// 0, 1, 2 and so on.
  CUdeviceptr ramp(size_t count);

  template <class T = float>
  std::vector<T> download(CUdeviceptr address, size_t count) {
    std::vector<T> values(count);
    ok(cuMemcpyDtoHAsync(values.data(), address, count * sizeof(T), stream));
    return values;
  }

  template <class... Args>
  CUresult launch(CUmodule module, const char* name, Shape shape, Args... arguments) {
    CUfunction function = nullptr;
    ok(cuModuleGetFunction(&function, module, name));
    void* pointers[] = {static_cast<void*>(&arguments)...};
    return cuLaunchKernel(function, shape.blocks, 1, 1, shape.threads, 1, 1, shape.shared_bytes, stream, pointers,
                          nullptr);
  }

  /// Launches and waits.
  template <class... Args>
  CUresult run(CUmodule module, const char* name, Shape shape, Args... arguments) {
    const CUresult result = launch(module, name, shape, arguments...);
    return result != CUDA_SUCCESS ? result : cuStreamSynchronize(stream);
  }

  /// Whether a call gave that error, with those words in the diagnosis. Recovers from it.
  static testing::AssertionResult caught(int result, int expected, const std::string& words);

  CUstream stream = nullptr;

 private:
  std::vector<CUdeviceptr> allocations_;
  std::vector<void*> pinned_;
};

}  // namespace warmfuse::simulator
