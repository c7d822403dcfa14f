#include "jit/ranks/mpi_library.h"

#include <dlfcn.h>

#include <filesystem>

#include "support/element.h"
#include "support/error.h"

namespace warmfuse::exec::ranks {
namespace {

void* mpi_handle() {
  static void* const handle = [] {
    // Global, as its own plug-ins look for its symbols. The loader's choice goes before the one that the build saw.
    const std::filesystem::path path = WARMFUSE_MPI_LIBRARY;
    void* opened = dlopen(path.filename().c_str(), RTLD_NOW | RTLD_GLOBAL);
    if (opened == nullptr) opened = dlopen(path.c_str(), RTLD_NOW | RTLD_GLOBAL);
    if (opened == nullptr) fail("cannot join the other ranks: {}", dlerror());
    return opened;
  }();
  return handle;
}

/// MPI has no 16-bit reals.
template <DType Half>
MpiSum sum_of_halves() {
  static const MpiSum sum = [] {
    MpiSum made{.type = MPI_UINT16_T, .op = MPI_OP_NULL};
    const auto add = [](void* from, void* to, int* count, MPI_Datatype*) {
      const auto* const addends = static_cast<const std::uint16_t*>(from);
      auto* const sums = static_cast<std::uint16_t*>(to);
      for (int i = 0; i < *count; ++i) {
        sums[i] =
            static_cast<std::uint16_t>(encode(decode(addends[i], Half).real() + decode(sums[i], Half).real(), Half));
      }
    };
    mpi().MPI_Op_create(add, 1, &made.op);
    return made;
  }();
  return sum;
}

/// Open MPI's own sum of bytes saturates where it is vectorised, and integers must wrap.
MpiSum sum_of_bytes() {
  static const MpiSum sum = [] {
    MpiSum made{.type = MPI_UINT8_T, .op = MPI_OP_NULL};
    const auto add = [](void* from, void* to, int* count, MPI_Datatype*) {
      for (int i = 0; i < *count; ++i) static_cast<std::uint8_t*>(to)[i] += static_cast<const std::uint8_t*>(from)[i];
    };
    mpi().MPI_Op_create(add, 1, &made.op);
    return made;
  }();
  return sum;
}

}  // namespace

void* mpi_symbol(const char* name) {
  void* const opened = mpi_handle();
  // A program that links to MPI itself may hold its own copy of a variable.
  void* found = dlsym(RTLD_DEFAULT, name);
  if (found == nullptr) found = dlsym(opened, name);
  if (found == nullptr) fail("{} has no {}", WARMFUSE_MPI_LIBRARY, name);
  return found;
}

#define WARMFUSE_MPI_FIND(function) table.function = reinterpret_cast<decltype(table.function)>(mpi_symbol(#function));

const Mpi& mpi() {
  static const Mpi functions = [] {
    Mpi table;
    WARMFUSE_MPI_FUNCTIONS(WARMFUSE_MPI_FIND)
    return table;
  }();
  return functions;
}

MpiSum mpi_sum(DType dtype) {
  switch (dtype) {
    case DType::Bool:
    case DType::UInt8: return sum_of_bytes();
    case DType::Int32: return {.type = MPI_INT32_T, .op = MPI_SUM};
    case DType::Int64: return {.type = MPI_INT64_T, .op = MPI_SUM};
    case DType::Float16: return sum_of_halves<DType::Float16>();
    case DType::BFloat16: return sum_of_halves<DType::BFloat16>();
    case DType::Float32: return {.type = MPI_FLOAT, .op = MPI_SUM};
    case DType::Float64: break;
  }
  return {.type = MPI_DOUBLE, .op = MPI_SUM};
}

}  // namespace warmfuse::exec::ranks
