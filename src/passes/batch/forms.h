#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "passes/batch/numbering.h"
#include "passes/batch/ways.h"

namespace warmfuse::passes::batch {

/// What nodes have in common that differ only in which nodes they read. It is worked out once for them all.
struct Form {
  ir::Op op;
  bool is_tracked;
  /// Equal for one dtype and shape.
  int type;
  std::int64_t elements;
  Verdict verdict;
  /// These three are as in `Item`.
  int kind = 0;
  int close_kind = 0;
  std::uint16_t act = 0;
  /// Of a Matmul whose rows are batched.
  int product_kind = 0;
  /// Of an Add that may be part of a Total.
  int total_kind = -1;
  /// Of a Slice that is a Window.
  std::int64_t offset = 0;
};

/// The form of each node of a recorded program.
class Forms {
 public:
  explicit Forms(const ir::Program& program) : program_(program), numbers_(program.size()) {}

  /// Finds a node's form, once those of its operands are known. The result is valid until the next call.
  const Form& add(ir::Id id);
  const Form& operator[](ir::Id id) const { return forms_[numbers_[id]]; }
  /// Equal for nodes of one form.
  int number(ir::Id id) const { return numbers_[id]; }

  /// The kind of a Matmul that is batched as RowDots or as RowMix.
  int thin_kind(const ir::Node& product, Way way, const ir::Node& rows);

 private:
  Form make(const ir::Node& node);
  int kind_of(const ir::Node& node, Way way, std::optional<Along> along = {});

  const ir::Program& program_;
  ir::PerNode<int> numbers_;
  std::vector<Form> forms_;
  Numbering form_numbers_;
  Numbering types_;
  Numbering kinds_;
  Numbering acts_;
  std::vector<std::uint64_t> key_;
};

}  // namespace warmfuse::passes::batch
