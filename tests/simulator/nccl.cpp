// NCCL for one rank, on which an all-reduce of floats is a copy.
#include <cuda.h>
#include <nccl.h>

// NOLINTBEGIN(readability-identifier-naming): the names are NCCL's.
struct ncclComm {};

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* communicator, int ranks, ncclUniqueId /*id*/, int rank) {
  if (ranks != 1 || rank != 0) return ncclInvalidUsage;
  *communicator = new ncclComm;
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t communicator) {
  delete communicator;
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t /*op*/,
                           ncclComm_t communicator, cudaStream_t stream) {
  if (!communicator || type != ncclFloat32) return ncclInvalidArgument;
  const CUresult result = cuMemcpyDtoDAsync(reinterpret_cast<CUdeviceptr>(to), reinterpret_cast<CUdeviceptr>(from),
                                            count * sizeof(float), stream);
  return result == CUDA_SUCCESS ? ncclSuccess : ncclUnhandledCudaError;
}
// NOLINTEND(readability-identifier-naming)
