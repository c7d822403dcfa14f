#include "tree.h"

#include "foreign.h"
#include "support/error.h"
#include "watched.h"

namespace warmfuse::python {
namespace {

constexpr int deepest_tree = 200;

bool is_named_tuple(nb::handle tree) { return PyTuple_Check(tree.ptr()) && nb::hasattr(tree.type(), "_make"); }

/// Dicts and OrderedDicts. Other kinds may have state of their own.
bool is_mapping(nb::handle tree) {
  // Importing could give up the GIL, which must not happen while a static is initialised.
  static constinit PyObject* ordered = nullptr;
  if (ordered == nullptr) ordered = nb::getattr(nb::module_::import_("collections"), "OrderedDict").release().ptr();
  return PyDict_CheckExact(tree.ptr()) || tree.type().is(ordered);
}

bool is_sequence(nb::handle tree) {
  return PyTuple_CheckExact(tree.ptr()) || PyList_CheckExact(tree.ptr()) || is_size(tree) || is_named_tuple(tree);
}

class Flattener {
 public:
  Flattener(std::string_view function, FlatTree& flat) : function_(function), flat_(flat) {}

  void add(nb::handle tree, int depth) {
    if (depth > deepest_tree) fail("{}: an argument or a result contains itself", function_);
    if (const nb::object leaf = adopted(tree); nb::isinstance<Tensor>(leaf)) {
      flat_.structure += 'T';
      flat_.tensors.push_back(nb::cast<const Tensor&>(leaf));
      return;
    }
    add_identity(tree.type());
    if (is_sequence(tree)) {
      append(nb::len(tree));
      for (const nb::handle item : tree) add(item, depth + 1);
    } else if (is_mapping(tree)) {
      append(nb::len(tree));
      for (const nb::handle key : tree) {
        const std::size_t tensors = flat_.tensors.size();
        add(key, depth + 1);
        if (flat_.tensors.size() != tensors) refuse("a tensor as a key");
        add(tree[key], depth + 1);
      }
    } else {
      add_plain(tree);
    }
  }

 private:
  template <class T>
  void append(T value) {
    flat_.structure.append(reinterpret_cast<const char*>(&value), sizeof value);
  }

  /// A class that is freed could leave its address to another, so those made in Python go by name too.
  void add_identity(nb::handle type) {
    append(reinterpret_cast<std::uintptr_t>(type.ptr()));
    if ((PyType_GetFlags(reinterpret_cast<PyTypeObject*>(type.ptr())) & Py_TPFLAGS_HEAPTYPE) == 0) return;
    static PyObject* const name = PyUnicode_InternFromString("__name__");
    add_text(nb::cast<std::string_view>(nb::getattr(type, name)));
  }

  void add_text(std::string_view text) {
    append(text.size());
    flat_.structure += text;
  }

  void add_plain(nb::handle value) {
    if (value.is_none()) return;
    if (const std::optional<Scalar> number = scalar_from(value)) {
      append(number->real());
      append(number->integer());
    } else if (nb::isinstance<nb::str>(value)) {
      add_text(nb::cast<std::string_view>(value));
    } else if (const Watched* const watched = watched_in(value)) {
      append(watched->serial);
    } else if (nb::isinstance<Device>(value) || nb::isinstance(value, nb::module_::import_("enum").attr("Enum"))) {
      add_text(nb::repr(value).c_str());
    } else {
      refuse(nb::inst_name(value).c_str());
    }
  }

  [[noreturn]] void refuse(std::string_view what) const {
    throw nb::type_error(
        fmt::format(R"({}: capture="once" takes and returns only tensors, numbers, strings, None, enums, modules, )"
                    R"(optimizers, and tuples, lists and dicts of them, not {}; use capture="always")",
                    function_, what)
            .c_str());
  }

  std::string_view function_;
  FlatTree& flat_;
};

nb::object rebuilt(nb::handle tree, std::span<const Tensor>& tensors) {
  if (nb::isinstance<Tensor>(tree) || is_foreign(tree)) {
    const Tensor& next = tensors.front();
    tensors = tensors.subspan(1);
    return nb::cast(Tensor(next));
  }
  if (is_sequence(tree) && !is_size(tree)) {
    nb::list items;
    for (const nb::handle item : tree) items.append(rebuilt(item, tensors));
    if (PyList_CheckExact(tree.ptr())) return items;
    return PyTuple_CheckExact(tree.ptr()) ? nb::object(nb::tuple(items)) : tree.type().attr("_make")(items);
  }
  if (!is_mapping(tree)) return nb::borrow(tree);
  nb::object mapping = tree.type()();
  for (const nb::handle key : tree) mapping[key] = rebuilt(tree[key], tensors);
  return mapping;
}

}  // namespace

FlatTree::FlatTree(std::string_view function, nb::handle tree) { Flattener(function, *this).add(tree, 0); }

nb::object with_tensors(nb::handle tree, std::span<const Tensor> tensors) { return rebuilt(tree, tensors); }

}  // namespace warmfuse::python
