// Safetensors files and checkpoints.

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>

#include <map>

#include "binding.h"
#include "members.h"
#include "runtime/io/safetensors.h"
#include "warmfuse/checkpoint.h"

namespace warmfuse::python {

void bind_files(nb::module_& core) {
  using Path = std::filesystem::path;
  using Metadata = std::map<std::string, std::string>;
  core.def(
      "load_safetensors",
      [](const Path& path) {
        TensorFile file = load_safetensors(path);
        return std::pair(std::move(file.tensors), std::move(file.metadata));
      },
      waits);
  core.def(
      "load_weights",
      [](const Path& path, Members& model, bool strict) {
        nn::IncompatibleKeys keys = load_weights(path, model, strict);
        return std::pair(std::move(keys.missing_keys), std::move(keys.unexpected_keys));
      },
      waits);
  core.def(
      "checkpoint_metadata",
      [](const Path& path) {
        wait_for_checkpoint();
        return safetensors::load_metadata("load_checkpoint", path);
      },
      waits);
  core.def(
      "save_safetensors",
      [](const Path& path, const NamedTensors& tensors, const Metadata& metadata) {
        save_safetensors(path, {.tensors = tensors, .metadata = metadata});
      },
      waits);
  core.def(
      "save_checkpoint",
      [](const Path& path, const Members& model, const optim::Optimizer& optimizer, const Metadata& metadata,
         const GradScaler& scaler, bool background) {
        if (background) return save_checkpoint_in_background(path, model, optimizer, metadata, scaler);
        save_checkpoint(path, model, optimizer, metadata, scaler);
      },
      waits);
  core.def("wait_for_checkpoint", &wait_for_checkpoint, waits);
  core.def(
      "load_checkpoint",
      [](const Path& path, Members& model, optim::Optimizer& optimizer, GradScaler& scaler) {
        return load_checkpoint(path, model, optimizer, scaler);
      },
      waits);
  core.def("load_checkpoint", [](const Path& path, Members& model) { return load_checkpoint(path, model); }, waits);
}

}  // namespace warmfuse::python
