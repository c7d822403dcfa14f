#include "codegen/lower.h"

#include <ranges>
#include <unordered_map>

namespace warmfuse::codegen {
namespace {

using namespace ir;

Shape loop_dims(const Group& group) {
  Shape dims;
  std::int64_t outer = group.numel;
  for (const std::int64_t cut : group.cuts | std::views::reverse) {
    dims.push_back(outer / cut);
    outer = cut;
  }
  if (dims.empty()) dims.push_back(1);
  dims.push_back(outer);
  return dims;
}

class Lowering {
 public:
  Lowering(const Program& program, const Schedule& schedule, const Group& group)
      : program_(program),
        schedule_(schedule),
        placement_(schedule.placement),
        group_(group),
        after_matmul_(group.anchor != no_id && program[group.anchor].op == Op::Matmul),
        builder_(program, after_matmul_ ? program[group.anchor].shape : loop_dims(group)),
        loop_(builder_.loop) {}

  Loop run() {
    if (group_.span != 0) loop_.fold_rows = group_.span / group_.row;
    if (after_matmul_) {
      const Access access = loop_.dims.back() > 1 ? Access::Dense : Access::Row;
      values_[group_.anchor] = builder_.load(builder_.add_private_operand(program_[group_.anchor].dtype, access));
    }
    for (const Id id : group_.nodes) {
      if (program_[id].op != Op::Matmul) lower_node(id);
    }
    return std::move(loop_);
  }

 private:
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

  int read(Id id, std::size_t operand) {
    const Layout layout = over_loop(placement_.read_layout(id, operand), placement_.domain(id));
    const auto inside = values_.find(layout.base);
    return inside != values_.end() ? inside->second : builder_.read(layout);
  }

  void lower_node(Id id) {
    const Node& node = program_[id];
    if (kind(node.op) == OpKind::Reduction) return lower_reduction(id);
    if (node.op == Op::ScatterAdd) return lower_scatter(id);

    Step step{.kind = Step::Kind::Compute, .dtype = node.dtype, .op = node.op};
    if (node.op == Op::Gather) {
      const Binding source{
          .layout = over_loop(placement_.read_layout(id, 0), node.shape),
          .index_stride = placement_.layout(node.inputs[0]).strides[node.attrs.as<ir::attr::Axis>().axis]};
      step.kind = Step::Kind::Gather;
      step.args = {read(id, 1)};
      step.operand = builder_.add_operand(source, node.dtype);
    } else {
      for (std::size_t i = 0; i < node.inputs.size(); ++i) step.args.push_back(read(id, i));
    }
    values_[id] = node.op == Op::Copy ? step.args[0] : builder_.add(std::move(step));
    if (schedule_.stored[id]) write(id, placement_.domain(id));
  }

  void write(Id id, const Shape& shape) {
    const Binding binding{.layout = over_loop(placement_.write_layout(id), shape), .written = true};
    loop_.kernel.stores.push_back(
        {.operand = builder_.add_operand(binding, program_[id].dtype), .value = values_.at(id)});
  }

  void lower_reduction(Id id) {
    const Node& node = program_[id];
    const ReductionForm::Kind form = reduction_form(node, placement_.domain(id)).kind;
    const Op op = combiner_of(node.op);
    int value = read(id, 0);
    if (form != ReductionForm::Kind::Column) {
      value = builder_.add({.kind = Step::Kind::Reduce, .dtype = node.dtype, .op = op, .args = {value}});
    }
    if (form == ReductionForm::Kind::Row) {
      values_[id] = value;
      if (schedule_.stored[id]) write(id, node.shape);
      return;
    }
    Binding binding{.layout = builder_.unmoving(id), .written = true, .folded = true};
    if (form == ReductionForm::Kind::Column) binding.layout.strides[loop_.dims.size() - 1] = 1;
    loop_.kernel.stores.push_back({.operand = builder_.add_operand(binding, node.dtype), .value = value, .op = op});
  }

  void lower_scatter(Id id) {
    const Node& node = program_[id];
    const int index = read(id, 0);
    const int value = read(id, 1);
    const Binding binding{.layout = over_loop(placement_.write_layout(id), placement_.domain(id)),
                          .index_stride = placement_.layout(id).strides[node.attrs.as<ir::attr::Axis>().axis],
                          .written = true};
    loop_.kernel.stores.push_back(
        {.operand = builder_.add_operand(binding, node.dtype), .value = value, .op = Op::Add, .index = index});
  }

  const Program& program_;
  const Schedule& schedule_;
  const Placement& placement_;
  const Group& group_;
  bool after_matmul_;
  LoopBuilder builder_;
  Loop& loop_;
  std::unordered_map<Id, int> values_;
};

}  // namespace

Loop lower(const Program& program, const Schedule& schedule, const Group& group) {
  return Lowering(program, schedule, group).run();
}

Loop lower_operand_sum(const Program& program, const Placement& placement, Id matmul, const OperandSum& sum) {
  const Id operand = program[matmul].inputs[sum.operand];
  const DType dtype = program[sum.result].dtype;
  const Shape order = sum.operand == 0 ? Shape{1, 0} : Shape{0, 1};
  LoopBuilder builder(program, permuted(program[operand].shape, order));
  Layout layout = placement.layout(operand);
  layout.strides = permuted(layout.strides, order);
  int value = builder.read(layout);
  if (program[operand].dtype != dtype)
    value = builder.add({.kind = Step::Kind::Compute, .dtype = dtype, .op = Op::Cast, .args = {value}});
  const Binding sums{.layout = {.base = sum.result, .strides = {0, 1}}, .written = true, .folded = true};
  builder.loop.kernel.stores = {{.operand = builder.add_operand(sums, dtype), .value = value, .op = Op::Add}};
  builder.loop.fold_rows = builder.loop.dims[0];
  return std::move(builder.loop);
}

}  // namespace warmfuse::codegen
