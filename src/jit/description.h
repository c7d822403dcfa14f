#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "codegen/schedule.h"
#include "jit/kernel_cache.h"
#include "support/trace.h"

namespace warmfuse::exec {

/// Module paths are not part of a program's id, so the layers that share a core all find the first one's in it.
/// This lists a path in the core, and the path that it stands for in one call.
using ModuleRenames = std::vector<std::pair<ir::Label, ir::Label>>;

/// Applies `renames` to the instructions that this thread describes until the end of the scope.
class RenameScope {
 public:
  explicit RenameScope(const ModuleRenames& renames);
  RenameScope(const RenameScope&) = delete;
  RenameScope& operator=(const RenameScope&) = delete;
  ~RenameScope();

 private:
  const ModuleRenames* outer_;
};

/// What a trace says about one instruction, on any back end. Most cores are never traced, so it keeps only a few
/// numbers until it is first asked. Thread-safe.
class Description {
 public:
  /// `kernels` are those that the instruction calls.
  Description(const ir::Program& program, const codegen::Schedule& schedule, const codegen::Group& group,
              std::vector<KernelHandle> kernels = {});
  /// Of an update that is copied into place at the end of a run.
  explicit Description(std::int64_t copied_bytes);
  Description(Description&& other) noexcept;
  ~Description();

  /// Takes in the next stage of a chain. The module and shapes are those of the stage with the most FLOPs, and the
  /// trace gives each module's FLOPs, by which a report divides the time.
  void append(const Description& next);

  /// Instruction, or Collective.
  trace::Category category() const { return category_; }
  /// Its distinct ops, such as "matmul add tanh".
  const std::string& name() const { return text().name; }
  /// Adds its ops, module, shapes, role, FLOPs, bytes and kernels.
  void add_to(trace::Args& args) const;

  /// The useful work: two per multiply-add of a matmul, and one per element of other arithmetic.
  std::int64_t flops() const { return facts_.flops; }
  /// The least that it must read and write: each element of each operand and result, once.
  std::int64_t bytes() const { return facts_.bytes; }

 private:
  struct Facts {
    std::vector<ir::Op> ops;
    /// The main operands: for each its dtype, its rank and its sizes.
    std::vector<std::int64_t> types;
    std::vector<KernelHandle> kernels;
    ir::Label module = 0;
    /// For a chain: each stage's module and FLOPs.
    std::vector<std::pair<ir::Label, std::int64_t>> stages;
    ir::Role role = ir::Role::Forward;
    std::int64_t flops = 0;
    std::int64_t bytes = 0;
  };
  struct Text {
    std::string name;
    trace::Args args;
  };
  const Text& text() const;

  trace::Category category_ = trace::Category::Instruction;
  Facts facts_;
  mutable std::atomic<const Text*> text_ = nullptr;
};

}  // namespace warmfuse::exec
