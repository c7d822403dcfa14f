// NCCL for simulated GPUs, whose ranks pass each other temporary files. A call reads its operand at once, after the
// work that its stream waits for, but only queues the write of its result. So a wait that is missing on either side
// shows. Until a send has been received, it holds up all that waits for the device, as its real kernel would.
#include <cuda.h>
#include <fmt/format.h>
#include <nccl.h>
#include <unistd.h>

#include <chrono>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <string>
#include <thread>
#include <vector>

#include "simulator/control.h"

// NOLINTBEGIN(readability-identifier-naming): the names are NCCL's.
struct ncclComm {
  std::string prefix;  ///< Of its files.
  int rank;
  /// Per peer.
  std::vector<int> sent;
  std::vector<int> received;

  int size() const { return static_cast<int>(sent.size()); }
};

namespace {

namespace fs = std::filesystem;

struct Refusal {
  ncclResult_t result;
};

void require(bool condition, ncclResult_t result = ncclInvalidArgument) {
  if (!condition) throw Refusal{result};
}

template <class Body>
ncclResult_t call(const Body& body) {
  try {
    body();
    return ncclSuccess;
  } catch (const Refusal& refusal) {
    return refusal.result;
  }
}

size_t size_of(ncclDataType_t type) {
  if (type == ncclUint8) return 1;
  if (type == ncclFloat16 || type == ncclBfloat16) return 2;
  return type == ncclInt32 || type == ncclFloat32 ? 4 : 8;
}

std::string read_device(const void* from, size_t bytes, cudaStream_t stream) {
  std::string data(bytes, '\0');
  require(cuMemcpyDtoHAsync(data.data(), reinterpret_cast<CUdeviceptr>(from), bytes, stream) == CUDA_SUCCESS,
          ncclUnhandledCudaError);
  return data;
}

void write_device(void* to, const std::string& data, cudaStream_t stream) {
  require(cuMemcpyHtoDAsync(reinterpret_cast<CUdeviceptr>(to), data.data(), data.size(), stream) == CUDA_SUCCESS,
          ncclUnhandledCudaError);
}

fs::path post(ncclComm& communicator, int peer, const std::string& data) {
  require(peer >= 0 && peer < communicator.size());
  fs::path path = communicator.prefix + fmt::format(".{}.{}.{}", communicator.rank, peer, communicator.sent[peer]++);
  std::ofstream(path.string() + ".part", std::ios::binary) << data;
  fs::rename(path.string() + ".part", path);
  return path;
}

std::string fetch(ncclComm& communicator, int peer, size_t bytes) {
  require(peer >= 0 && peer < communicator.size());
  const fs::path path =
      communicator.prefix + fmt::format(".{}.{}.{}", peer, communicator.rank, communicator.received[peer]++);
  for (const auto start = std::chrono::steady_clock::now(); !fs::exists(path);) {
    require(std::chrono::steady_clock::now() - start < std::chrono::minutes(2), ncclRemoteError);
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
  std::ifstream file(path, std::ios::binary);
  std::string data(std::istreambuf_iterator<char>(file), {});
  fs::remove(path);
  require(data.size() == bytes, ncclInvalidUsage);
  return data;
}

/// Every rank's `own`, one after another.
std::string gather(ncclComm& communicator, const std::string& own) {
  for (int peer = 0; peer < communicator.size(); ++peer) post(communicator, peer, own);
  std::string all;
  for (int peer = 0; peer < communicator.size(); ++peer) all += fetch(communicator, peer, own.size());
  return all;
}

/// Of several ranks, only float32.
std::string sum(ncclComm& communicator, const std::string& own, ncclDataType_t type, ncclRedOp_t op) {
  require(op == ncclSum && (type == ncclFloat32 || communicator.size() == 1));
  std::string all = gather(communicator, own);
  for (size_t at = own.size(); at < all.size(); at += sizeof(float)) {
    float total = 0;
    float term = 0;
    std::memcpy(&total, &all[at % own.size()], sizeof total);
    std::memcpy(&term, &all[at], sizeof term);
    total += term;
    std::memcpy(&all[at % own.size()], &total, sizeof total);
  }
  return all.substr(0, own.size());
}

}  // namespace

const char* ncclGetErrorString(ncclResult_t /*result*/) { return "the simulator refused the call"; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  const auto now = std::chrono::steady_clock::now().time_since_epoch().count();
  fmt::format_to_n(id->internal, sizeof id->internal - 1, "warmfuse-nccl-{}-{}", getpid(), now);
  return ncclSuccess;
}

/// As the real one, it waits for all ranks.
ncclResult_t ncclCommInitRank(ncclComm_t* communicator, int ranks, ncclUniqueId id, int rank) {
  return call([&] {
    CUcontext context = nullptr;
    require(rank >= 0 && rank < ranks && id.internal[0] != '\0');
    require(cuCtxGetCurrent(&context) == CUDA_SUCCESS && context != nullptr, ncclUnhandledCudaError);
    const std::vector<int> none(static_cast<size_t>(ranks));
    *communicator = new ncclComm{fs::temp_directory_path() / id.internal, rank, none, none};
    gather(**communicator, "");
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t communicator) {
  delete communicator;
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t /*communicator*/, ncclResult_t* error) {
  *error = std::getenv("WARMFUSE_SIMULATOR_NCCL_FAILS") != nullptr ? ncclRemoteError : ncclSuccess;
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t communicator, cudaStream_t stream) {
  const size_t bytes = count * size_of(type);
  return call([&] {
    if (communicator->size() > 1)
      return write_device(to, sum(*communicator, read_device(from, bytes, stream), type, op), stream);
    // Alone it is a copy, which a graph can capture.
    require(cuMemcpyDtoDAsync(reinterpret_cast<CUdeviceptr>(to), reinterpret_cast<CUdeviceptr>(from), bytes, stream) ==
                CUDA_SUCCESS,
            ncclUnhandledCudaError);
  });
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type, ncclComm_t communicator,
                           cudaStream_t stream) {
  return call(
      [&] { write_device(to, gather(*communicator, read_device(from, count * size_of(type), stream)), stream); });
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t communicator, cudaStream_t stream) {
  const size_t bytes = count * size_of(type);
  return call([&] {
    const std::string total = sum(*communicator, read_device(from, bytes * communicator->size(), stream), type, op);
    write_device(to, total.substr(bytes * communicator->rank, bytes), stream);
  });
}

ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t communicator, cudaStream_t stream) {
  const size_t bytes = count * size_of(type);
  return call([&] {
    require(root >= 0 && root < communicator->size());
    const std::string own = communicator->rank == root ? read_device(from, bytes, stream) : std::string(bytes, '\0');
    write_device(to, gather(*communicator, own).substr(bytes * root, bytes), stream);
  });
}

ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer, ncclComm_t communicator,
                      cudaStream_t stream) {
  return call([&] {
    const fs::path path = post(*communicator, peer, read_device(from, count * size_of(type), stream));
    warmfuse::simulator::control()->add_waiting_kernel([path] { return !fs::exists(path); });
  });
}

ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t communicator,
                      cudaStream_t stream) {
  return call([&] { write_device(to, fetch(*communicator, peer, count * size_of(type)), stream); });
}
// NOLINTEND(readability-identifier-naming)
