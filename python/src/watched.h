#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <string>

#include "runtime/record/record.h"

namespace warmfuse::python {

/// The base of modules and optimizers. A capture that has read any attribute of one is replayed only until one is set.
struct Watched {
  Watched() : serial(++latest_serial) {}

  /// Stands for it in a signature, as its address may be used again.
  std::uint64_t serial;
  runtime::Tracked version{"an attribute of a module or an optimizer", 0.0};

  static inline std::uint64_t latest_serial = 0;
};

/// The native part of `warmfuse.nn.Module`.
struct ModuleBase : Watched {
  runtime::Tracked training{"a module's training mode", 1.0};
  std::string path;
  ir::Label label = 0;
  bool is_hooked = false;
};

/// The native part of a module or an optimizer, or null for anything else.
Watched* watched_in(nanobind::handle object) noexcept;
ModuleBase* module_in(nanobind::handle object) noexcept;

/// A module as an argument.
struct PythonModule {
  ModuleBase* native = nullptr;
  nanobind::handle object;
};

}  // namespace warmfuse::python

template <>
struct nanobind::detail::type_caster<warmfuse::python::PythonModule> {
  NB_TYPE_CASTER(warmfuse::python::PythonModule, const_name("warmfuse._core.ModuleBase"))

  bool from_python(handle source, std::uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    value = {.native = warmfuse::python::module_in(source), .object = source};
    return value.native != nullptr;
  }
};
