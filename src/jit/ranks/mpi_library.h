#pragma once

#include <bit>
#include <cstdint>
#include <string>

#include "warmfuse/dtype.h"

// MPI's library, opened at first use: Open MPI's or MPICH's, as the launcher needs. Each keeps its binary interface
// from release to release, so the little that we call is declared here, and one build serves both.
namespace warmfuse::exec::ranks {

/// A communicator, type, op or request: a pointer in Open MPI, and an int in MPICH. Either is passed in one register or
/// stack slot, and an int that is written through a pointer to a Handle is its low half.
using Handle = std::uintptr_t;
static_assert(std::endian::native == std::endian::little);

inline constexpr int mpi_thread_serialized = 2;
inline constexpr int mpi_thread_multiple = 3;

using MpiReduction = void (*)(void* from, void* to, int* count, void* type);

// clang-format off
#define WARMFUSE_MPI_FUNCTIONS(X) \
  X(MPI_Initialized, int*) \
  X(MPI_Init_thread, int*, char***, int, int*) \
  X(MPI_Query_thread, int*) \
  X(MPI_Finalized, int*) \
  X(MPI_Finalize, void) \
  X(MPI_Abort, Handle, int) \
  X(MPI_Barrier, Handle) \
  X(MPI_Error_string, int, char*, int*) \
  X(MPI_Comm_rank, Handle, int*) \
  X(MPI_Comm_size, Handle, int*) \
  X(MPI_Comm_dup, Handle, Handle*) \
  X(MPI_Comm_split, Handle, int, int, Handle*) \
  X(MPI_Comm_free, Handle*) \
  X(MPI_Comm_set_errhandler, Handle, Handle) \
  X(MPI_Op_create, MpiReduction, int, Handle*) \
  X(MPI_Reduce_local, const void*, void*, int, Handle, Handle) \
  X(MPI_Allgather, const void*, int, Handle, void*, int, Handle, Handle) \
  X(MPI_Iallreduce, const void*, void*, int, Handle, Handle, Handle, Handle*) \
  X(MPI_Iallgather, const void*, int, Handle, void*, int, Handle, Handle, Handle*) \
  X(MPI_Ireduce_scatter_block, const void*, void*, int, Handle, Handle, Handle, Handle*) \
  X(MPI_Ibcast, void*, int, Handle, int, Handle, Handle*) \
  X(MPI_Isend, const void*, int, Handle, int, int, Handle, Handle*) \
  X(MPI_Irecv, void*, int, Handle, int, int, Handle, Handle*) \
  X(MPI_Recv, void*, int, Handle, int, int, Handle, void*) \
  X(MPI_Iprobe, int, int, Handle, int*, void*) \
  X(MPI_Test, Handle*, int*, void*) \
  X(MPI_Request_free, Handle*)
// clang-format on
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define WARMFUSE_MPI_MEMBER(function, ...) int (*function)(__VA_ARGS__) = nullptr;

struct MpiConstants {
  Handle world;
  Handle errors_return;
  Handle sum;
  Handle byte;
  Handle uint8;
  Handle uint16;
  Handle int32;
  Handle int64;
  Handle float32;
  Handle float64;
  void* in_place;
  void* status_ignore;
};

/// Each function returns 0 on success.
struct Mpi : MpiConstants {
  WARMFUSE_MPI_FUNCTIONS(WARMFUSE_MPI_MEMBER)
  /// Its file and version.
  std::string name;
  bool is_mpich = false;
};

/// Throws an Error that says what to do if the library is missing, or is not the launcher's, or if the launcher starts
/// no MPI jobs.
const Mpi& mpi();
/// Throws one that says that the library is not the launcher's, as `evidence` shows.
[[noreturn]] void refuse_library(const std::string& name, const std::string& evidence);

struct MpiSum {
  Handle type;
  Handle op;
};
/// How to add elements of `dtype`. MPI must have started.
MpiSum mpi_sum(DType dtype);

}  // namespace warmfuse::exec::ranks
