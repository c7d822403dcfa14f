// The state of the process and of a thread: devices, modes, the caches and the profiler.

#include <nanobind/stl/filesystem.h>

#include "binding.h"
#include "jit/cpu/thread_pool.h"
#include "jit/cuda/info.h"
#include "runtime/record/modes.h"
#include "spelling.h"
#include "support/error.h"
#include "support/precision.h"
#include "tools/commands.h"
#include "warmfuse/autocast.h"
#include "warmfuse/jit.h"
#include "warmfuse/placement.h"
#include "warmfuse/profiler.h"

namespace warmfuse::python {
namespace {

template <class T>
using Counts = std::initializer_list<std::pair<const char*, std::int64_t T::*>>;

/// A class of read-only figures, which prints them all.
template <class T>
nb::class_<T> bind_figures(nb::module_& core, const char* name, const char* doc, Counts<T> counts) {
  nb::class_<T> figures(core, name, doc);
  for (const auto& [field, member] : counts) figures.def_ro(field, member);
  figures.def("__repr__", [name](nb::handle_t<T> self) {
    std::string fields;
    for (const nb::handle field : self.type().attr("__dict__")) {
      const auto text = nb::cast<std::string>(field);
      if (!text.starts_with('_'))
        fields += fmt::format("{}{}={}", fields.empty() ? "" : ", ", text, nb::repr(self.attr(field)).c_str());
    }
    return fmt::format("{}({})", name, fields);
  });
  return figures;
}

void bind_caches(nb::module_& core) {
  bind_figures<Stats>(core, "Stats", "What a compiled function, or the whole process, has done so far.",
                      {{"calls", &Stats::calls},
                       {"replays", &Stats::replays},
                       {"hits", &Stats::hits},
                       {"misses", &Stats::misses},
                       {"backward_hits", &Stats::backward_hits},
                       {"backward_misses", &Stats::backward_misses},
                       {"kernels_compiled", &Stats::kernels_compiled},
                       {"kernels_loaded", &Stats::kernels_loaded},
                       {"launches", &Stats::launches},
                       {"matmul_launches", &Stats::matmul_launches},
                       {"leases_live", &Stats::leases_live},
                       {"leases_peak", &Stats::leases_peak},
                       {"saved_bytes", &Stats::saved_bytes},
                       {"workspace_bytes", &Stats::workspace_bytes}})
      .def_ro("build_ms", &Stats::build_ms)
      .def_ro("last_miss", &Stats::last_miss);
  bind_figures<CoreCacheInfo>(core, "CoreCacheInfo", "The in-memory cache of cores, which all functions share.",
                              {{"cores", &CoreCacheInfo::cores},
                               {"bytes", &CoreCacheInfo::bytes},
                               {"limit_bytes", &CoreCacheInfo::limit_bytes},
                               {"evictions", &CoreCacheInfo::evictions},
                               {"kernels", &CoreCacheInfo::kernels}});
  core.def("stats", &stats, waits, "The totals of the process, eager ops included.");
  core.def("core_cache_info", &core_cache_info, waits);
  core.def("set_core_cache_limit", &set_core_cache_limit, "bytes"_a, waits,
           "Bounds the cache, evicting the least recently used cores.");
  core.def("clear_core_cache", &clear_core_cache, waits, "Evicts every core and returns idle memory to the system.");
}

template <class T, class... Args>
nb::class_<OpenScope<T>> bind_scope(nb::module_& core, const char* name) {
  return nb::class_<OpenScope<T>>(core, name).def(nb::init<Args...>(), waits).def("close", &OpenScope<T>::close, waits);
}

void bind_profiler(nb::module_& core) {
  nb::class_<Profiler>(core, "Profiler")
      .def(
          "__init__",
          [](Profiler* self, const std::filesystem::path& path, std::int64_t max_bytes) {
            new (self) Profiler(path, {.max_bytes = max_bytes});
          },
          waits)
      .def_prop_ro("path", [](const Profiler& self) { return std::filesystem::path(self.path()); })
      .def("stop", &Profiler::stop, waits);
  using Span = OpenScope<TraceSpan>;
  bind_scope<TraceSpan, std::string_view>(core, "TraceSpan")
      .def("set", [](Span& self, std::string_view key, std::string_view text) { self.scope->set(key, text); })
      .def("set", [](Span& self, std::string_view key, Scalar number) {
        number.kind() == DType::Float64 ? self.scope->set(key, number.real()) : self.scope->set(key, number.integer());
      });
}

/// Ops do just what they are told, on the CPU, whichever scopes the caller is in. They still record history.
struct PlainModes : runtime::ModeScope {
  explicit PlainModes(const runtime::Modes& outer = runtime::modes())
      : ModeScope({.grad = outer.grad, .origin = outer.origin, .device = Device::cpu()}) {}
};

void bind_precision(nb::module_& core) {
  static constexpr auto parse = [](std::string_view name) {
    return named<Float32MatmulPrecision>("set_float32_matmul_precision", name);
  };
  core.def(
      "set_float32_matmul_precision", [](std::string_view name) { set_float32_matmul_precision(parse(name)); },
      "precision"_a, R"(How much accuracy a float32 matmul must keep: "highest", "high" or "medium".)");
  core.def("get_float32_matmul_precision", [] { return spelling_of(get_float32_matmul_precision()); });
  core.def("call_with_precision", [](std::string_view name, const nb::callable& body) {
    const PrecisionScope scope(parse(name));
    return body();
  });
}

}  // namespace

void bind_process(nb::module_& core) {
  bind_precision(core);
  bind_caches(core);
  bind_profiler(core);
  core.def("run_command", [](const std::vector<nb::bytes>& arguments) {
    std::vector<const char*> argv;
    argv.reserve(arguments.size());
    for (const nb::bytes& argument : arguments) argv.push_back(argument.c_str());
    return tools::run_command(static_cast<int>(argv.size()), argv.data());
  });

  core.def("get_num_threads", &exec::cpu::thread_count);
  core.def("propose_thread_count", &exec::cpu::propose_thread_count);

  bind_scope<DeviceScope, Device>(core, "DeviceScope");
  core.def("get_default_device", &default_device);
  core.def("set_default_device", &set_default_device, waits);
  core.def("search_python_folders", [](const nb::bytes& prefix, const std::vector<nb::bytes>& packages) {
    exec::cuda::PythonFolders folders{.prefix = prefix.c_str(), .packages = {}};
    for (const nb::bytes& folder : packages) folders.packages.emplace_back(folder.c_str());
    exec::cuda::search_python_folders(std::move(folders));
  });
  core.def("cuda_device_count", &cuda_device_count, waits);
  core.def("synchronize", &synchronize, waits);

  bind_scope<Autocast, DType, bool>(core, "Autocast");
  bind_scope<PlainModes>(core, "PlainModes");
  core.def("is_autocast_enabled", &is_autocast_enabled);
  core.def("autocast_dtype", &autocast_dtype);
}

}  // namespace warmfuse::python
