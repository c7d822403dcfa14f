#include "jit/ranks/mpi_library.h"

#include <dlfcn.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <vector>

#include "support/element.h"
#include "support/error.h"
#include "support/launch.h"

namespace warmfuse::exec::ranks {
namespace {

constexpr const char* library_variable = "WARMFUSE_MPI_LIBRARY";

/// Either library may serve srun: Open MPI speaks PMIx, and MPICH PMI.
std::vector<const char*> library_names(Launcher launcher) {
  constexpr const char* open_mpi = "libmpi.so.40";
  if (launcher == Launcher::OpenMpi) return {open_mpi};
  std::vector<const char*> names = {"libmpi.so.12", "libmpich.so.12"};
  if (launcher != Launcher::Hydra)
    names.insert(read_variable("PMIX_RANK").empty() ? names.end() : names.begin(), open_mpi);
  return names;
}

void check_launcher(const Launch& launch) {
  if (launch.launcher == Launcher::Torchrun) {
    fail(
        "this process is one of {0} that torchrun, or another launcher that sets WORLD_SIZE, has started, and "
        "warmfuse's ranks can only meet through MPI. Start them with 'mpirun -n {0} PROGRAM', such as "
        "'mpirun -n {0} python train.py'",
        launch.ranks);
  }
  if (launch.launcher == Launcher::Slurm && read_variable("PMIX_RANK").empty() && read_variable("PMI_RANK").empty()) {
    fail(
        "srun has started {} tasks with no way for MPI to join them. Use 'srun --mpi=pmix' for Open MPI, "
        "'srun --mpi=pmi2' for MPICH, or mpirun",
        launch.ranks);
  }
}

/// Global, as its own plug-ins look for its symbols.
constexpr int library_mode = RTLD_NOW | RTLD_GLOBAL;

void* open_mpi_file(const std::filesystem::path& path) {
  void* const opened = dlopen(path.c_str(), library_mode);
  if (opened == nullptr) fail("cannot join the other ranks: {}", dlerror());
  return opened;
}

/// The one that the program has loaded, or else the user's, the one installed with the launcher, or the loader's.
void* open_mpi_library(Launcher launcher) {
  for (const char* name : library_names(Launcher::None)) {
    if (void* const loaded = dlopen(name, library_mode | RTLD_NOLOAD)) return loaded;
  }
  if (const std::string_view chosen = chosen_mpi_library(); !chosen.empty()) return open_mpi_file(chosen);
  const std::vector<const char*> names = library_names(launcher);
  if (const std::optional<LauncherProcess> process = launcher_process()) {
    for (const char* folder : {"lib", "lib64"}) {
      for (const char* name : names) {
        const std::filesystem::path path = process->program.parent_path().parent_path() / folder / name;
        if (std::error_code ignored; exists(path, ignored)) return open_mpi_file(path);
      }
    }
  }
  std::vector<std::string> reasons;
  for (const char* name : names) {
    if (void* const opened = dlopen(name, library_mode)) return opened;
    reasons.emplace_back(dlerror());
  }
  fail("cannot join the other ranks: {}. Set {} to the MPI library that came with the launcher",
       fmt::to_string(fmt::join(reasons, "; ")), library_variable);
}

class MpiFile {
 public:
  explicit MpiFile(void* handle) : handle_(handle) {
    void* const function = dlsym(handle, "MPI_Get_library_version");
    Dl_info found;
    if (function == nullptr || dladdr(function, &found) == 0)
      fail("{}: {} is no library of MPI 3 or later", library_variable, chosen_mpi_library());
    path_ = found.dli_fname;
    std::array<char, 8192> text{};  // MPICH's limit, which is the larger.
    int length = 0;
    reinterpret_cast<int (*)(char*, int*)>(function)(text.data(), &length);
    version_ = text.data();
    version_.resize(std::min(version_.find_first_of(",\n"), version_.size()));
    std::ranges::replace(version_, '\t', ' ');
    version_.erase(std::ranges::unique(version_, [](char a, char b) { return a == ' ' && b == ' '; }).begin(),
                   version_.end());
  }

  std::string name() const { return fmt::format("{} ({})", path_, version_); }
  bool is_open_mpi() const { return dlsym(handle_, "ompi_mpi_comm_world") != nullptr; }
  /// Those that derive from MPICH keep its interface. Its own libmpi_abi has another.
  bool is_mpich() const {
    const auto names = [&](const char* word) { return version_.find(word) != std::string::npos; };
    return (names("MPICH") || names("MVAPICH") || names("Intel")) && path_.find("libmpi_abi") == std::string::npos;
  }

  void* symbol(const char* symbol_name) const {
    // A program that links to MPI itself may hold its own copy of a variable.
    void* found = dlsym(RTLD_DEFAULT, symbol_name);
    if (found == nullptr) found = dlsym(handle_, symbol_name);
    if (found == nullptr) fail("{} has no {}", name(), symbol_name);
    return found;
  }

 private:
  void* handle_;
  std::string path_;
  std::string version_;
};

// NOLINTBEGIN(performance-no-int-to-ptr): the libraries define them so.
MpiConstants open_mpi_constants(const MpiFile& file) {
  const auto address = [&](const char* name) { return reinterpret_cast<Handle>(file.symbol(name)); };
  return {.world = address("ompi_mpi_comm_world"),
          .errors_return = address("ompi_mpi_errors_return"),
          .sum = address("ompi_mpi_op_sum"),
          .byte = address("ompi_mpi_byte"),
          .uint8 = address("ompi_mpi_uint8_t"),
          .uint16 = address("ompi_mpi_uint16_t"),
          .int32 = address("ompi_mpi_int32_t"),
          .int64 = address("ompi_mpi_int64_t"),
          .float32 = address("ompi_mpi_float"),
          .float64 = address("ompi_mpi_double"),
          .in_place = reinterpret_cast<void*>(1),
          .status_ignore = nullptr};
}

MpiConstants mpich_constants() {
  return {.world = 0x44000000,
          .errors_return = 0x54000001,
          .sum = 0x58000003,
          .byte = 0x4c00010d,
          .uint8 = 0x4c00013b,
          .uint16 = 0x4c00023c,
          .int32 = 0x4c000439,
          .int64 = 0x4c00083a,
          .float32 = 0x4c00040a,
          .float64 = 0x4c00080b,
          .in_place = reinterpret_cast<void*>(-1),
          .status_ignore = reinterpret_cast<void*>(1)};
}
// NOLINTEND(performance-no-int-to-ptr)

#define WARMFUSE_MPI_FIND(function, ...) \
  table.function = reinterpret_cast<decltype(table.function)>(file.symbol(#function));

Mpi load_mpi() {
  const Launch launch = read_launch();
  check_launcher(launch);
  const MpiFile file(open_mpi_library(launch.launcher));
  if (launch.launcher == Launcher::OpenMpi && !file.is_open_mpi())
    refuse_library(file.name(), "Open MPI's mpirun has started this job");
  if (launch.launcher == Launcher::Hydra && file.is_open_mpi())
    refuse_library(file.name(), "MPICH's mpiexec has started this job");
  if (!file.is_open_mpi() && !file.is_mpich())
    fail("{} has the binary interface of neither Open MPI nor MPICH", file.name());
  Mpi table;
  static_cast<MpiConstants&>(table) = file.is_open_mpi() ? open_mpi_constants(file) : mpich_constants();
  WARMFUSE_MPI_FUNCTIONS(WARMFUSE_MPI_FIND)
  table.name = file.name();
  table.is_mpich = !file.is_open_mpi();
  return table;
}

/// MPI has no 16-bit reals.
template <DType Half>
MpiSum sum_of_halves() {
  static const MpiSum sum = [] {
    MpiSum made{.type = mpi().uint16, .op = 0};
    const auto add = [](void* from, void* to, int* count, void* /*type*/) {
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
    MpiSum made{.type = mpi().uint8, .op = 0};
    const auto add = [](void* from, void* to, int* count, void* /*type*/) {
      for (int i = 0; i < *count; ++i) static_cast<std::uint8_t*>(to)[i] += static_cast<const std::uint8_t*>(from)[i];
    };
    mpi().MPI_Op_create(add, 1, &made.op);
    return made;
  }();
  return sum;
}

}  // namespace

const Mpi& mpi() {
  static const auto* const library = new Mpi(load_mpi());  // Never destroyed: a rank leaves its job at exit.
  return *library;
}

void refuse_library(const std::string& name, const std::string& evidence) {
  fail(
      "the MPI library {} does not match the launcher: {}. Use the mpirun that came with that library, or set {} to "
      "the launcher's own, and load no other",
      name, evidence, library_variable);
}

MpiSum mpi_sum(DType dtype) {
  switch (dtype) {
    case DType::Bool:
    case DType::UInt8: return sum_of_bytes();
    case DType::Int32: return {.type = mpi().int32, .op = mpi().sum};
    case DType::Int64: return {.type = mpi().int64, .op = mpi().sum};
    case DType::Float16: return sum_of_halves<DType::Float16>();
    case DType::BFloat16: return sum_of_halves<DType::BFloat16>();
    case DType::Float32: return {.type = mpi().float32, .op = mpi().sum};
    case DType::Float64: break;
  }
  return {.type = mpi().float64, .op = mpi().sum};
}

}  // namespace warmfuse::exec::ranks
