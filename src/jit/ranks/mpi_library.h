#pragma once

#define OMPI_SKIP_MPICXX
#define MPICH_SKIP_MPICXX
#include <mpi.h>

#include "warmfuse/dtype.h"

// MPI's library, opened at first use.
namespace warmfuse::exec::ranks {

// clang-format off
#define WARMFUSE_MPI_FUNCTIONS(X) \
  X(MPI_Initialized) X(MPI_Init_thread) X(MPI_Query_thread) X(MPI_Finalized) X(MPI_Finalize) X(MPI_Error_string) \
  X(MPI_Comm_rank) X(MPI_Comm_size) X(MPI_Comm_dup) X(MPI_Comm_split) X(MPI_Comm_set_errhandler) X(MPI_Op_create) \
  X(MPI_Allgather) X(MPI_Iallreduce) X(MPI_Iallgather) X(MPI_Ireduce_scatter_block) X(MPI_Ibcast) \
  X(MPI_Isend) X(MPI_Irecv) X(MPI_Test) X(MPI_Reduce_local)
// clang-format on
#define WARMFUSE_MPI_MEMBER(function) decltype(&::function) function = nullptr;  // NOLINT(bugprone-macro-parentheses)

struct Mpi {
  WARMFUSE_MPI_FUNCTIONS(WARMFUSE_MPI_MEMBER)
};

/// Throws an Error that says why if the library is missing.
const Mpi& mpi();
void* mpi_symbol(const char* name);

struct MpiSum {
  MPI_Datatype type;
  MPI_Op op;
};
/// How to add elements of `dtype`. MPI must have started.
MpiSum mpi_sum(DType dtype);

}  // namespace warmfuse::exec::ranks

// Open MPI's handles are the addresses of its variables, which nothing here links to.
#ifdef OPEN_MPI
#undef OMPI_PREDEFINED_GLOBAL
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define OMPI_PREDEFINED_GLOBAL(type, global)                                                    \
  ([] {                                                                                         \
    static const auto handle = static_cast<type>(::warmfuse::exec::ranks::mpi_symbol(#global)); \
    return handle;                                                                              \
  }())
#endif
