#include "warmfuse/jit.h"

#include <algorithm>

#include "binding.h"
#include "foreign.h"
#include "support/error.h"
#include "tree.h"
#include "young_garbage.h"

namespace warmfuse::python {
namespace {

/// A body's result, as a replay keeps it.
struct Returned {
  FlatTree flat;
  /// The tree, with undefined tensors.
  Kept outline;
};

void list_leaves(FlatTree& flat, detail::Leaves& leaves) {
  for (Tensor& tensor : flat.tensors) leaves.tensors.push_back(&tensor);
  leaves.structure = flat.structure;
}

/// It is handed its body with each call, so that Python's collector sees who owns that.
class Compiled : public detail::FunctionBase {
 public:
  Compiled(std::string name, bool once, std::vector<std::string> disable_passes)
      : FunctionBase(std::move(name),
                     {.capture = once ? Capture::Once : Capture::Always, .disable_passes = std::move(disable_passes)}) {
  }

  nb::object call(nb::handle body, const nb::tuple& args, const nb::dict& kwargs) const {
    return captures_once() ? call_once(body, args, kwargs) : call_always(body, adopted(args), adopted(kwargs));
  }

 private:
  nb::object call_always(nb::handle body, const nb::tuple& args, const nb::dict& kwargs) const {
    std::vector<const detail::TensorImpl*> tensors;
    tensors.reserve(args.size());
    for (const nb::handle argument : args)
      tensors.push_back(nb::isinstance<Tensor>(argument) ? nb::cast<const Tensor&>(argument).impl().get() : nullptr);
    nb::object result;
    const UnlockedToRun unlocked;
    record(tensors, [&] {
      const Locked locked;
      result = call_python(body, args, kwargs);
    });
    return result;
  }

  nb::object call_once(nb::handle body, const nb::tuple& args, const nb::dict& kwargs) const {
    const nb::tuple arguments = nb::make_tuple(args, kwargs);
    FlatTree flat(name(), arguments);
    detail::Leaves leaves;
    list_leaves(flat, leaves);
    const auto capture = [&] {
      const Locked locked;
      const YoungGarbage garbage;
      Result result = run_body(body, arguments, flat);
      YoungGarbage::collect();
      return result;
    };
    std::any value;
    {
      const Unlocked unlocked;
      value = replay_or_record(leaves, std::cref(capture));
    }
    const auto& returned = std::any_cast<const Returned&>(value);
    return with_tensors(returned.outline.get(), returned.flat.tensors);
  }

  /// `given` has the stand-ins. No Python object that holds one, or a result, outlives this.
  Result run_body(nb::handle body, nb::handle arguments, const FlatTree& given) const {
    const nb::object copies = with_tensors(arguments, given.tensors);
    const nb::object tree = call_python(body, copies[0], copies[1]);
    FlatTree flat(name(), tree);
    const Kept outline(with_tensors(tree, Tensors(flat.tensors.size())));
    Result result;
    result.value = Returned{.flat = std::move(flat), .outline = outline};
    result.flatten = [](std::any& value, detail::Leaves& leaves) {
      list_leaves(std::any_cast<Returned&>(value).flat, leaves);
    };
    const FlatTree left(name(), copies);
    if (std::ranges::equal(left.tensors, given.tensors, &Tensor::is_same)) result.arguments.structure = left.structure;
    return result;
  }
};

}  // namespace

void bind_jit(nb::module_& core) {
  nb::class_<Compiled>(core, "Compiled")
      .def(nb::init<std::string, bool, std::vector<std::string>>(), "name"_a, "once"_a, "disable_passes"_a)
      .def("call", &Compiled::call,
           nb::sig("def call(self, body: object, args: object, kwargs: object, /) -> typing.Any"))
      .def("stats", [](const Compiled& self) { return self.stats(); }, waits);
}

}  // namespace warmfuse::python
