#include "codegen/lower.h"

#include <algorithm>
#include <unordered_map>

namespace warmfuse::codegen {
namespace {

using namespace ir;

Shape loop_dims(const Group& group) {
  Shape dims;
  std::int64_t outer = group.numel;
  for (auto cut = group.cuts.rbegin(); cut != group.cuts.rend(); ++cut) {
    dims.push_back(outer / *cut);
    outer = *cut;
  }
  if (dims.empty()) dims.push_back(1);
  dims.push_back(outer);
  return dims;
}

class Lowering {
 public:
  Lowering(const Program& program, const Schedule& schedule, const Group& group)
      : program_(program), schedule_(schedule), placement_(schedule.placement), group_(group) {}

  Loop run() {
    const bool after_matmul = group_.anchor != no_id && program_[group_.anchor].op == Op::Matmul;
    loop_.dims = after_matmul ? program_[group_.anchor].shape : loop_dims(group_);
    if (group_.span != 0) loop_.fold_rows = group_.span / group_.row;
    if (after_matmul) {
      const int product = add_operand({.layout = placement_.layout(group_.anchor)}, program_[group_.anchor].dtype);
      Access& access = loop_.kernel.operands[product].access;
      access = std::max(access, Access::Row);
      values_[group_.anchor] =
          add({.kind = Step::Kind::Load, .dtype = program_[group_.anchor].dtype, .operand = product});
    }
    for (const Id id : group_.nodes) {
      if (program_[id].op != Op::Matmul) lower_node(id);
    }
    return std::move(loop_);
  }

 private:
  /// Equal steps are shared: the same operand is often read by several nodes.
  int add(Step step) {
    std::vector<Step>& steps = loop_.kernel.steps;
    const auto same = [&](const Step& other) {
      return other.kind == step.kind && other.op == step.op && other.dtype == step.dtype && other.args == step.args &&
             other.operand == step.operand && other.bits == step.bits;
    };
    const auto index = static_cast<int>(std::ranges::find_if(steps, same) - steps.begin());
    if (index == std::ssize(steps)) steps.push_back(std::move(step));
    return index;
  }

  /// `layout` over `shape`, restated over the loop's dimensions.
  Layout over_loop(Layout layout, const Shape& shape) const {
    const Runs runs = collapse(shape, layout.strides);
    const std::int64_t repeats = group_.numel / shape.numel();  // The row length, for a value with one element per row.
    const Shape& dims = loop_.dims;
    layout.strides = Shape::filled(dims.size(), 0);
    for (int i = 0; i < dims.size(); ++i) {
      const std::int64_t step = dims.product(i + 1, dims.size());
      if (dims[i] > 1 && step >= repeats) layout.strides[i] = runs.stride_at(step / repeats);
    }
    return layout;
  }

  int add_operand(const Binding& binding, DType dtype) {
    const auto same = [&](const Binding& other) {
      return !other.written && !binding.written && other.layout.base == binding.layout.base &&
             other.layout.offset == binding.layout.offset && other.layout.strides == binding.layout.strides &&
             other.index_stride == binding.index_stride && other.position == binding.position;
    };
    const auto index = static_cast<int>(std::ranges::find_if(loop_.bindings, same) - loop_.bindings.begin());
    if (index < std::ssize(loop_.bindings)) return index;

    const Shape& strides = binding.layout.strides;
    const bool still = !binding.written && std::ranges::count(strides, 0) == strides.size();
    const Access access = strides.back() == 0 ? (still ? Access::Uniform : Access::Row)
                                              : (strides.back() == 1 ? Access::Dense : Access::Strided);
    loop_.bindings.push_back(binding);
    loop_.kernel.operands.push_back({.dtype = dtype, .access = access});
    return index;
  }

  int load(const Layout& layout, DType dtype) {
    return add({.kind = Step::Kind::Load, .dtype = dtype, .operand = add_operand({.layout = layout}, dtype)});
  }

  Layout unmoving(Id base) const { return {.base = base, .strides = Shape::filled(loop_.dims.size(), 0)}; }

  int read(Id id, std::size_t operand) {
    const Layout layout = over_loop(placement_.read_layout(id, operand), placement_.domain(id));
    if (const auto inside = values_.find(layout.base); inside != values_.end()) return inside->second;
    const Node& base = program_[layout.base];
    if (base.op == Op::Constant) return add({.dtype = base.dtype, .bits = static_cast<Bits>(base.attrs[0])});
    if (base.op != Op::Iota && base.op != Op::Random) return load(layout, base.dtype);

    const int position = add_operand({.layout = layout, .position = true}, DType::UInt8);
    if (base.op == Op::Iota) return add({.kind = Step::Kind::Position, .dtype = base.dtype, .operand = position});
    const int key = load(unmoving(layout.base), DType::Int64);
    return add({.kind = Step::Kind::Random, .dtype = base.dtype, .args = {key}, .operand = position});
  }

  void lower_node(Id id) {
    const Node& node = program_[id];
    if (kind(node.op) == OpKind::Reduction) return lower_reduction(id);
    if (node.op == Op::ScatterAdd) return lower_scatter(id);

    Step step{.kind = Step::Kind::Compute, .dtype = node.dtype, .op = node.op};
    if (node.op == Op::Gather) {
      const Binding source{.layout = over_loop(placement_.read_layout(id, 0), node.shape),
                           .index_stride = placement_.layout(node.inputs[0]).strides[node.attrs[0]]};
      step.kind = Step::Kind::Gather;
      step.args = {read(id, 1)};
      step.operand = add_operand(source, node.dtype);
    } else {
      for (std::size_t i = 0; i < node.inputs.size(); ++i) step.args.push_back(read(id, i));
    }
    values_[id] = node.op == Op::Copy ? step.args[0] : add(std::move(step));
    if (schedule_.stored[id]) write(id, placement_.domain(id));
  }

  void write(Id id, const Shape& shape) {
    const Binding binding{.layout = over_loop(placement_.write_layout(id), shape), .written = true};
    loop_.kernel.stores.push_back({.operand = add_operand(binding, program_[id].dtype), .value = values_.at(id)});
  }

  void lower_reduction(Id id) {
    const Node& node = program_[id];
    const ReductionForm::Kind form = reduction_form(node, placement_.domain(id)).kind;
    const Op op = combiner_of(node.op);
    int value = read(id, 0);
    if (form != ReductionForm::Kind::Column) {
      value = add({.kind = Step::Kind::Reduce, .dtype = node.dtype, .op = op, .args = {value}});
    }
    if (form == ReductionForm::Kind::Row) {
      values_[id] = value;
      if (schedule_.stored[id]) write(id, node.shape);
      return;
    }
    Binding binding{.layout = unmoving(id), .written = true, .folded = true};
    if (form == ReductionForm::Kind::Column) binding.layout.strides[loop_.dims.size() - 1] = 1;
    loop_.kernel.stores.push_back({.operand = add_operand(binding, node.dtype), .value = value, .op = op});
  }

  void lower_scatter(Id id) {
    const Node& node = program_[id];
    const int index = read(id, 0);
    const int value = read(id, 1);
    const Binding binding{.layout = over_loop(placement_.write_layout(id), placement_.domain(id)),
                          .index_stride = placement_.layout(id).strides[node.attrs[0]],
                          .written = true};
    loop_.kernel.stores.push_back(
        {.operand = add_operand(binding, node.dtype), .value = value, .op = Op::Add, .index = index});
  }

  const Program& program_;
  const Schedule& schedule_;
  const Placement& placement_;
  const Group& group_;
  Loop loop_;
  std::unordered_map<Id, int> values_;
};

}  // namespace

Loop lower(const Program& program, const Schedule& schedule, const Group& group) {
  return Lowering(program, schedule, group).run();
}

}  // namespace warmfuse::codegen
