#include "binding.h"
#include "warmfuse/version.h"

namespace warmfuse::python {
namespace {

std::string in_pythons_words(std::string message) {
  using Words = std::pair<std::string_view, std::string_view>;
  for (const auto& [theirs, ours] :
       {Words("Capture::Once", R"(capture="once")"), Words("Capture::Always", R"(capture="always")")}) {
    if (const std::size_t at = message.find(theirs); at != std::string::npos) message.replace(at, theirs.size(), ours);
  }
  return message;
}

/// Messages may quote a file's bytes, which need not be UTF-8; `%s` replaces those that are not.
template <class E>
void define_error(nb::module_& core, const char* name, const char* doc) {
  const nb::object type = nb::steal(
      PyErr_NewExceptionWithDoc((std::string("warmfuse._core.") + name).c_str(), doc, PyExc_RuntimeError, nullptr));
  core.attr(name) = type;
  const auto translate = [](const std::exception_ptr& thrown, void* python_type) {
    try {
      std::rethrow_exception(thrown);
    } catch (const E& error) {
      PyErr_Format(static_cast<PyObject*>(python_type), "%s", in_pythons_words(error.what()).c_str());
    }
  };
  nb::register_exception_translator(translate, type.inc_ref().ptr());
}

void bind_all(nb::module_& core) {
  core.attr("__version__") = version();
  define_error<Error>(core, "Error", "A fault in the caller's input. The message opens with the op.");
  define_error<InternalError>(core, "InternalError", "A fault in warmfuse itself.");
  // What is left at exit may be any library's doing, so only `python -X dev` hears of it.
  nb::set_leak_warnings(nb::cast<bool>(nb::module_::import_("sys").attr("flags").attr("dev_mode")));
  nb::module_::import_("atexit").attr("register")(nb::cpp_function(&Kept::release_all));

  bind_interrupts();
  bind_source_lines();
  bind_values(core);
  TensorClass tensor(core, "Tensor", "An n-dimensional array, which shares its elements with its views.",
                     nb::is_weak_referenceable(), nb::pooled());
  Ops ops{.module = core.def_submodule("ops"), .tensor = tensor};
  nb::module_ functional = core.def_submodule("functional");
  nb::module_ collective = core.def_submodule("collective");
  nb::module_ layers = core.def_submodule("layers");
  bind_elementwise(ops);
  bind_layout(ops);
  bind_reductions(ops);
  bind_indexing(ops);
  bind_products(ops);
  bind_statistics(ops);
  bind_random(core, ops);
  bind_functional(functional, ops);
  bind_images(functional, layers);
  bind_collectives(collective);
  bind_creation(core);
  bind_init(core);
  bind_dlpack(core, tensor);
  bind_autograd(core, tensor);
  bind_tensor(tensor);
  bind_aliasing(core, tensor);
  bind_jit(core);
  bind_func(core);
  bind_modules(core);
  bind_layers(layers);
  bind_losses(functional);
  bind_sequences(layers);
  bind_schedules(core);
  bind_optimizers(core);
  bind_files(core);
  bind_onnx(core);
  bind_process(core);
  bind_torch_bridge(core);
}

}  // namespace
}  // namespace warmfuse::python

NB_MODULE(_core, core) { warmfuse::python::bind_all(core); }
