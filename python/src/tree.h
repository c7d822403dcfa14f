#pragma once

#include <span>
#include <string>

#include "binding.h"

// A tree is a tensor, a plain value, a module, an optimizer, or a tuple, named tuple, list or dict of trees.
namespace warmfuse::python {

/// A tree taken apart: its tensors, and everything else as bytes.
struct FlatTree {
  /// `function` opens the message of the TypeError for what is no tree.
  FlatTree(std::string_view function, nb::handle tree);

  Tensors tensors;
  std::string structure;
};

/// A copy of `tree` that has `tensors` in the places of its own.
nb::object with_tensors(nb::handle tree, std::span<const Tensor> tensors);

}  // namespace warmfuse::python
