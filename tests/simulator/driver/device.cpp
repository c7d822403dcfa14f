// Initialisation, the device's attributes, the primary context, errors, and the tests' control.
#include "simulator/driver/device.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <utility>

#include "simulator/driver/streams.h"

namespace warmfuse::simulator {
namespace {

std::atomic<pid_t> initialising_process = 0;

// There is one context, so a thread's stack of them is only a depth.
thread_local int context_depth = 0;

CUcontext primary_context() { return reinterpret_cast<CUcontext>(&device()); }

[[noreturn]] void bad_setting(const char* name) {
  fmt::print(stderr, "simulator: {} cannot be '{}'\n", name, std::getenv(name));
  std::abort();
}

int setting(const char* name, int otherwise) {
  const char* text = std::getenv(name);
  if (!text) return otherwise;
  char* end = nullptr;
  const long value = std::strtol(text, &end, 10);
  if (end == text || *end != '\0' || value < 0) bad_setting(name);
  return static_cast<int>(value);
}

Algorithms algorithms_setting(const char* name) {
  constexpr std::array<std::string_view, 9> choices = {"all",  "exact-relu", "in-place",    "plain",  "late",
                                                       "none", "wrong-bias", "wrong-split", "several"};
  const char* text = std::getenv(name);
  const auto found = std::find(choices.begin(), choices.end(), text ? text : "all");
  if (found == choices.end()) bad_setting(name);
  return static_cast<Algorithms>(found - choices.begin());
}

int shared_kib(int architecture) {
  if (architecture == 75) return 64;
  if (architecture == 80 || architecture == 87) return 163;
  return architecture >= 90 && architecture < 120 ? 227 : 99;
}

void check_device(CUdevice ordinal) {
  if (ordinal != 0) fail(CUDA_ERROR_INVALID_DEVICE, "there is no device {}", ordinal);
}

void check_context(CUcontext context) {
  if (context != primary_context()) fail(CUDA_ERROR_INVALID_CONTEXT, "that is not the primary context");
}

int attribute_value(CUdevice_attribute attribute) {
  const Device& own = device();
  const int threads = own.architecture == 75 ? 1024 : own.max_shared_bytes < 128 << 10 ? 1536 : 2048;
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return own.architecture / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return own.architecture % 10;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return own.multiprocessors;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return 32;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y: return 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z: return 64;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return INT32_MAX;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: return 65535;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return threads;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR: return 65536;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return 48 << 10;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return own.max_shared_bytes;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
      return own.max_shared_bytes + (own.architecture >= 80 ? 1024 : 0);
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return 50 << 20;
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
    case CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY: return 1;
    default: fail(CUDA_ERROR_NOT_SUPPORTED, "attribute {} is not simulated", static_cast<int>(attribute));
  }
}

struct ErrorText {
  CUresult code;
  const char* name;
  const char* description;
};

#define ERROR_TEXT(name, description) \
  ErrorText { CUDA_ERROR_##name, "CUDA_ERROR_" #name, description }
constexpr std::array error_texts = {
    ErrorText{CUDA_SUCCESS, "CUDA_SUCCESS", "no error"},
    ERROR_TEXT(INVALID_VALUE, "invalid argument"),
    ERROR_TEXT(OUT_OF_MEMORY, "out of memory"),
    ERROR_TEXT(NOT_INITIALIZED, "the driver is not initialised"),
    ERROR_TEXT(NO_DEVICE, "no device was found"),
    ERROR_TEXT(INVALID_DEVICE, "no such device"),
    ERROR_TEXT(INVALID_IMAGE, "invalid kernel image"),
    ERROR_TEXT(INVALID_CONTEXT, "invalid context"),
    ERROR_TEXT(NO_BINARY_FOR_GPU, "the image is for another architecture"),
    ERROR_TEXT(INVALID_PTX, "invalid PTX"),
    ERROR_TEXT(INVALID_HANDLE, "invalid handle"),
    ERROR_TEXT(ILLEGAL_STATE, "not allowed in this state"),
    ERROR_TEXT(NOT_FOUND, "no such symbol"),
    ERROR_TEXT(NOT_READY, "work is still pending"),
    ERROR_TEXT(ILLEGAL_ADDRESS, "illegal memory access"),
    ERROR_TEXT(LAUNCH_OUT_OF_RESOURCES, "the launch needs too many resources"),
    ERROR_TEXT(LAUNCH_TIMEOUT, "the launch timed out"),
    ERROR_TEXT(CONTEXT_IS_DESTROYED, "the context is not retained"),
    ERROR_TEXT(MISALIGNED_ADDRESS, "misaligned address"),
    ERROR_TEXT(INVALID_ADDRESS_SPACE, "address in the wrong space"),
    ERROR_TEXT(INVALID_PC, "invalid branch target"),
    ERROR_TEXT(LAUNCH_FAILED, "the launch failed"),
    ERROR_TEXT(NOT_SUPPORTED, "not supported"),
    ERROR_TEXT(STREAM_CAPTURE_UNSUPPORTED, "not allowed during a capture"),
    ERROR_TEXT(STREAM_CAPTURE_INVALIDATED, "the capture failed earlier"),
    ERROR_TEXT(STREAM_CAPTURE_MERGE, "two captures would merge"),
    ERROR_TEXT(STREAM_CAPTURE_UNMATCHED, "the capture began on another stream"),
    ERROR_TEXT(STREAM_CAPTURE_UNJOINED, "the capture has unjoined work"),
    ERROR_TEXT(STREAM_CAPTURE_ISOLATION, "a dependency would cross the capture's boundary"),
    ERROR_TEXT(STREAM_CAPTURE_IMPLICIT, "the null stream would depend on a capture"),
    ERROR_TEXT(CAPTURED_EVENT, "the event was recorded in a capture"),
    ERROR_TEXT(STREAM_CAPTURE_WRONG_THREAD, "the capture began on another thread"),
    ERROR_TEXT(GRAPH_EXEC_UPDATE_FAILURE, "the graph could not be updated"),
};

CUresult error_text(CUresult code, const char* ErrorText::* field, const char** text) {
  const auto found =
      std::find_if(error_texts.begin(), error_texts.end(), [&](const ErrorText& entry) { return entry.code == code; });
  *text = found == error_texts.end() ? nullptr : *found.*field;
  return *text ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

class DeviceControl final : public Control {
 public:
  Counters counters() override {
    return locked([] { return device().counters; });
  }
  int64_t set_memory_limit(int64_t bytes) override {
    return locked([&] { return std::exchange(device().memory_limit, bytes); });
  }
  Algorithms set_algorithms(Algorithms algorithms) override {
    return locked([&] { return std::exchange(device().algorithms, algorithms); });
  }
  void set_conduct(std::function<Conduct(const Work&)> conduct) override {
    locked([&] { device().conduct = std::move(conduct); });
  }
  void add_waiting_kernel(std::function<bool()> has_ended) override {
    locked([&] { device().waiting_kernels.push_back(std::move(has_ended)); });
  }
  std::string diagnosis() override {
    return locked([] { return device().diagnosis; });
  }
  void recover() override {
    const std::scoped_lock lock(device().mutex);
    if (std::exchange(device().sticky_error, CUDA_SUCCESS) != CUDA_SUCCESS) drop_pending_work();
    device().diagnosis.clear();
  }

 private:
  template <class F>
  static std::invoke_result_t<F> locked(F body) {
    const std::scoped_lock lock(device().mutex);
    return body();
  }
};

}  // namespace

Device::Device()
    : architecture(setting("WARMFUSE_SIMULATOR_ARCH", 90)),
      multiprocessors(setting("WARMFUSE_SIMULATOR_SMS", 132)),
      count(std::min(setting("WARMFUSE_SIMULATOR_DEVICES", 1), 1)),
      memory_limit(int64_t{setting("WARMFUSE_SIMULATOR_MEMORY_MB", 16384)} << 20),
      algorithms(algorithms_setting("WARMFUSE_SIMULATOR_ALGORITHMS")),
      is_dry(setting("WARMFUSE_SIMULATOR_DRY", 0) != 0),
      max_shared_bytes(shared_kib(architecture) << 10) {}

void Device::report(const std::string& message) {
  diagnosis = message;
  fmt::print(stderr, "simulator: {}\n", message);
}

Device& device() {
  static Device& instance = *new Device;  // Never destroyed, so that the program's statics may use it to the end.
  return instance;
}

CUresult entry_point(const char* name, Needs needs, const std::function<void()>& body) {
  // A forked child may have inherited the lock while it was held.
  const pid_t owner = initialising_process;
  if (owner != 0 && owner != getpid()) return CUDA_ERROR_NOT_INITIALIZED;
  Device& own = device();
  const std::scoped_lock lock(own.mutex);
  try {
    if (needs != Needs::Nothing && owner == 0) fail(CUDA_ERROR_NOT_INITIALIZED, "cuInit has not succeeded");
    if (needs == Needs::Context) {
      if (context_depth == 0) fail(CUDA_ERROR_INVALID_CONTEXT, "this thread has no current context");
      if (own.context_references == 0) fail(CUDA_ERROR_CONTEXT_IS_DESTROYED, "the primary context was released");
      if (own.sticky_error != CUDA_SUCCESS) return own.sticky_error;
    }
    body();
    return CUDA_SUCCESS;
  } catch (const Fault& fault) {
    // These three are answers that a sound program expects.
    if (fault.code != CUDA_ERROR_NOT_READY && fault.code != CUDA_ERROR_OUT_OF_MEMORY &&
        fault.code != CUDA_ERROR_NO_DEVICE) {
      own.report(fmt::format("{}: {}", name, fault.what()));
    }
    return fault.code;
  }
}

}  // namespace warmfuse::simulator

using namespace warmfuse::simulator;

extern "C" Control* warmfuse_simulator_control() {
  static DeviceControl instance;
  return &instance;
}

CUresult cuGetErrorName(CUresult code, const char** text) { return error_text(code, &ErrorText::name, text); }
CUresult cuGetErrorString(CUresult code, const char** text) { return error_text(code, &ErrorText::description, text); }

// NVRTC's own cache asks for private tables, and does without them.
CUresult cuGetExportTable(const void** /*table*/, const CUuuid* /*id*/) { return CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuInit(unsigned flags) {
  return entry_point(__func__, Needs::Nothing, [&] {
    if (flags != 0) fail(CUDA_ERROR_INVALID_VALUE, "the flags must be 0");
    if (device().count == 0) fail(CUDA_ERROR_NO_DEVICE, "there is no device");
    initialising_process = getpid();
  });
}

CUresult cuDriverGetVersion(int* version) {
  return entry_point(__func__, Needs::Nothing,
                     [&] { out(version) = setting("WARMFUSE_SIMULATOR_DRIVER", CUDA_VERSION); });
}

CUresult cuDeviceGetCount(int* count) {
  return entry_point(__func__, Needs::Driver, [&] { out(count) = device().count; });
}

CUresult cuDeviceGet(CUdevice* result, int ordinal) {
  return entry_point(__func__, Needs::Driver, [&] {
    check_device(ordinal);
    out(result) = ordinal;
  });
}

CUresult cuDeviceGetName(char* name, int length, CUdevice ordinal) {
  return entry_point(__func__, Needs::Driver, [&] {
    check_device(ordinal);
    std::snprintf(&out(name), std::max(length, 0), "Simulated sm_%d", device().architecture);
  });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice ordinal) {
  return entry_point(__func__, Needs::Driver, [&] {
    check_device(ordinal);
    out(value) = attribute_value(attribute);
  });
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice ordinal) {
  return entry_point(__func__, Needs::Driver, [&] {
    check_device(ordinal);
    out(bytes) = device().memory_limit;
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice ordinal) {
  return entry_point(__func__, Needs::Driver, [&] {
    check_device(ordinal);
    out(context) = primary_context();
    ++device().context_references;
  });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice ordinal) {
  return entry_point(__func__, Needs::Driver, [&] {
    check_device(ordinal);
    if (device().context_references == 0) fail(CUDA_ERROR_INVALID_CONTEXT, "the primary context is not retained");
    --device().context_references;
  });
}

CUresult cuCtxPushCurrent(CUcontext context) {
  return entry_point(__func__, Needs::Driver, [&] {
    check_context(context);
    ++context_depth;
  });
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  return entry_point(__func__, Needs::Driver, [&] {
    if (context_depth == 0) fail(CUDA_ERROR_INVALID_CONTEXT, "this thread has no current context");
    --context_depth;
    if (context) *context = primary_context();
  });
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return entry_point(__func__, Needs::Driver, [&] { out(context) = context_depth > 0 ? primary_context() : nullptr; });
}

CUresult cuCtxSetCurrent(CUcontext context) {
  return entry_point(__func__, Needs::Driver, [&] {
    if (context) check_context(context);
    context_depth = std::max(context_depth - 1, 0) + (context ? 1 : 0);
  });
}
