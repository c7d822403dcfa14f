// What a test may ask of the simulator, beyond the driver's own interface. Link with ${CMAKE_DL_LIBS}.
//
// The environment is read once, when the stand-in is first used:
//   WARMFUSE_SIMULATOR_ARCH        75, 80, 90 (the default) and so on
//   WARMFUSE_SIMULATOR_DRIVER      The version of CUDA that the driver claims, such as 12040; that of the headers
//   WARMFUSE_SIMULATOR_SMS         The number of multiprocessors; 132
//   WARMFUSE_SIMULATOR_MEMORY_MB   The device's memory; 16384
//   WARMFUSE_SIMULATOR_DEVICES     1, or 0 for a driver without a device
//   WARMFUSE_SIMULATOR_ALGORITHMS  all, exact-relu, in-place, plain, late, none, wrong-bias, wrong-split
//                                  or several; see Algorithms
//   WARMFUSE_SIMULATOR_DRY         1 checks each call and runs next to nothing, so that any size is quick: only copies
//                                  of one element, and a corner of each matmul. Larger downloads are zeros
//   WARMFUSE_SIMULATOR_NCCL_FAILS  If set, each communicator reports an asynchronous error
//   WARMFUSE_SIMULATOR_NVRTC       The path of the real NVRTC, if it has moved since the build
#pragma once

#include <dlfcn.h>

#include <cstdint>
#include <functional>
#include <map>
#include <string>

namespace warmfuse::simulator {

/// Filling memory with this word by cuMemsetD32Async makes it count as never written. It is a NaN in float32 and in
/// both 16-bit types, so it shows up on a real device too.
constexpr uint32_t poison_word = 0x7FADFFAD;

/// Calls are counted when they are made, also under capture. A graph's launch counts only in `graph_launches`.
struct Counters {
  int64_t launches = 0;
  int64_t graph_launches = 0;
  int64_t graph_instantiations = 0;
  int64_t graph_updates = 0;
  int64_t synchronizations = 0;  ///< Also the hidden ones: a free, an unload, a download to pageable memory.
  int64_t allocations = 0;
  int64_t live_bytes = 0;
  int64_t pinned_allocations = 0;
  int64_t live_pinned_bytes = 0;
  int64_t live_modules = 0;
  int64_t uploads = 0;
  int64_t downloads = 0;
  int64_t device_copies = 0;
  int64_t memsets = 0;
  int64_t matmuls = 0;
  std::map<int, int64_t> matmuls_by_epilogue;  ///< By cublasLtEpilogue_t.
  int64_t instructions = 0;                    ///< Those that have run, summed over threads.
};

/// What cuBLASLt offers.
enum class Algorithms : uint8_t {
  All,
  ExactRelu,  ///< The same, with a ReLU that passes NaN on and masks 0 out. Otherwise it does neither.
  InPlace,    ///< Only algorithms that need C and D to be one buffer.
  Plain,      ///< None for a product with an epilogue.
  Late,       ///< The heuristic offers one for an epilogue, and the matmul then refuses it.
  None,
  WrongBias,   ///< A bias is left out, and a bias gradient is twice what it should be.
  WrongSplit,  ///< The first halves the depth, and loses the end of 17, 33, 49 ... terms. The second is right.
  Several,     ///< Three, of which the first is slow, the second quick and wrong, and the third in between.
};

/// A launch of a kernel, or a matmul.
struct Work {
  std::string kernel = {};  ///< Its name; empty for a matmul.
  int threads = 0;          ///< Of a block.
  int epilogue = 0;         ///< A cublasLtEpilogue_t.
  int rank = 0;             ///< The place of the algorithm among those offered.
};
/// Events measure a clock that only this moves, so a test of tuning never depends on the host's speed.
struct Conduct {
  double milliseconds = 0.1;
  bool does_nothing = false;
};

class Control {
 public:
  virtual Counters counters() = 0;
  /// Allocations fail once the live bytes would pass the limit. Returns the old limit.
  virtual int64_t set_memory_limit(int64_t bytes) = 0;
  /// Returns the old choice.
  virtual Algorithms set_algorithms(Algorithms algorithms) = 0;
  /// It is asked as each piece of work is queued or captured, and must not call the driver. Empty restores the default.
  virtual void set_conduct(std::function<Conduct(const Work&)> conduct) = 0;
  /// Stands for a kernel that runs until another process has done something, as NCCL's send does. A call that
  /// allocates, frees, loads or waits for the device then blocks, and reports a deadlock after some seconds.
  virtual void add_waiting_kernel(std::function<bool()> has_ended) = 0;
  /// The last fault or refusal, as it was printed.
  virtual std::string diagnosis() = 0;
  /// Forgets the diagnosis and the sticky error, which a real device cannot do.
  virtual void recover() = 0;

 protected:
  ~Control() = default;
};

/// The simulator behind libcuda.so.1, or null with a real driver or with none.
inline Control* control() {
  void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  void* entry = driver ? dlsym(driver, "warmfuse_simulator_control") : nullptr;
  return entry ? reinterpret_cast<Control* (*)()>(entry)() : nullptr;
}

}  // namespace warmfuse::simulator
