#pragma once

#include <string>
#include <vector>

#include "codegen/cuda/loop_form.h"
#include "codegen/cuda/text.h"

namespace warmfuse::codegen::cuda {

/// Writes the statements that compute and store a loop's values.
///
/// They use these names of the code around them: `w`, the words; `c0`, `c1`, ..., the row's coordinates; `commit`, the
/// gate; and in a sweep `i`, the item, `column`, its first column, and `e`, the element within it.
class StepWriter {
 public:
  explicit StepWriter(const LoopSpec& spec);

  /// The statements of one sweep over a thread's items, which the caller puts in their loops.
  struct Sweep {
    Text declarations;
    Text loads;     ///< Per item. All come first, so that they are in flight together.
    Text elements;  ///< Per element.
    Text stores;    ///< Per item.
  };

  const Staging& staging() const { return staging_; }
  /// Declares the uniform or per-row values of a stage, other than reductions.
  void hoist(Text& text, Level level, int stage) const;
  /// An expression for a step at the current element. What no earlier sweep has computed is added to `sweep`.
  std::string value(int step, Sweep& sweep);
  /// Makes later sweeps compute every element again.
  void forget_elements() { computed_.assign(computed_.size(), false); }

  /// A plain store or a scatter.
  void store_elements(const Store& store, Sweep& sweep);
  void store_once(Text& text, const Store& store) const;
  /// The first element of an operand.
  std::string pointer(int operand) const;

 private:
  std::string name(int step) const;
  /// In elements. `column` is empty outside a sweep, and `index` is a step or -1.
  std::string offset(int operand, std::string_view column, int index) const;
  std::string expression(const Step& step, std::string_view column) const;
  std::string vector_at(int operand, int index) const;
  std::string gate(int operand) const;

  const LoopKernel& kernel_;
  const LoopForm& form_;
  LoopWords words_;
  Staging staging_;
  std::vector<bool> computed_;
};

}  // namespace warmfuse::codegen::cuda
