// vmap: records the function for one example, and then adds each node's batching rule.

#include <algorithm>

#include "ir/batching.h"
#include "runtime/func/transform.h"
#include "support/error.h"
#include "warmfuse/autograd.h"

namespace warmfuse {
namespace {

using namespace runtime;

int mapped_axis(std::string_view op, std::string_view what, std::int64_t dim, const Shape& shape) {
  if (dim < -shape.size() || dim >= shape.size()) fail("{}: {} {} is out of range for {}", op, what, dim, shape);
  return static_cast<int>(dim < 0 ? dim + shape.size() : dim);
}

ir::Value with_axis_moved(ir::Value x, int from, int to) {
  Shape order;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (axis != from) order.push_back(axis);
  }
  return permute(x, order.inserted(to, from));
}

/// One call of a mapped function.
class MappedCall {
 public:
  MappedCall(std::string_view op, Randomness randomness)
      : transform_(op, randomness == Randomness::Different ? Transform::Kind::MapWithDraws : Transform::Kind::Map),
        randomness_(randomness) {}

  /// The tensor that stands for one example of `given`.
  Tensor example_of(const Tensor& given, std::int64_t dim) {
    const std::string_view op = transform_.name();
    const GradMode on(true);
    const ir::Value value = separate_value(op, given);
    const ir::Value stack = with_axis_moved(value, mapped_axis(op, "in_dim", dim, value.shape()), 0);
    const Shape shape = stack.shape();
    if (!stacks_.empty() && shape[0] != size_)
      fail("{}: the mapped dimensions must have one size, and have {} and {}", op, size_, shape[0]);
    size_ = shape[0];
    // It is never computed. Its operand tells the transforms around this one what it depends on.
    const ir::Value root = transform_.add_root(stack, shape.erased(0), stack.node().tracked);
    stacks_.emplace(root.id, stack);
    return transform_.argument(root, given);
  }

  /// Each result for all examples, and its device.
  std::vector<std::pair<ir::Value, Device>> run(const detail::FlatFunction& function, const Tensors& examples) {
    const std::string_view op = transform_.name();
    const detail::Results results = transform_.call(function, examples);
    if (results.dims.size() != results.outputs.size())
      fail("{}: there are {} out_dims for {} results", op, results.dims.size(), results.outputs.size());
    const GradMode on(true);
    std::vector<ir::Id> outputs;
    outputs.reserve(results.outputs.size());
    for (const Tensor& output : results.outputs) outputs.push_back(separate_value(op, output).id);
    batch_ancestors(outputs);

    std::vector<std::pair<ir::Value, Device>> placed;
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      const ir::BatchOperand output = operand(outputs[i]);
      ir::Value value = output.value;
      if (const MapDim dim = results.dims[i]) {
        value = stacked(output, size_);
        value = with_axis_moved(value, 0, mapped_axis(op, "out_dim", *dim, value.shape()));
      } else if (output.is_stacked) {
        fail("{}: result {} differs between examples, so it needs an out_dim", op, i);
      }
      placed.emplace_back(value, results.outputs[i].device());
    }
    return placed;
  }

 private:
  ir::BatchOperand operand(ir::Id id) {
    if (transform_.depends(id)) return {.value = stacks_.at(id), .is_stacked = true};
    return {.value = builder()[id]};
  }

  /// Of `needed`, and of the nodes that have effects.
  void batch_ancestors(std::vector<ir::Id> needed) {
    const ir::Program& program = builder().program;
    const ir::Id end = program.size();
    for (ir::Id id = transform_.first_node(); id < end; ++id) {
      if (has(program[id].op, ir::HasEffects)) needed.push_back(id);
      if (program[id].op == ir::Op::Random && randomness_ == Randomness::Error) {
        fail(
            "{}: the function draws random numbers; set randomness to have them different or the same for all "
            "examples",
            transform_.name());
      }
    }
    const ir::PerNode<bool> live = ancestors(program, needed);
    const OriginScope restores_origin(builder().origin.role);
    for (ir::Id id = transform_.first_node(); id < end; ++id) {
      if (live[id] && transform_.depends(id) && !stacks_.contains(id)) stacks_.emplace(id, batch_node(id));
    }
  }

  ir::Value batch_node(ir::Id id) {
    const ir::Node node = builder().program[id];  // A copy: the rules append.
    if (node.shape.size() == max_rank) {
      fail("{}: a value of shape {} has no room for the mapped dimension, as a tensor has at most {}",
           transform_.name(), node.shape, max_rank);
    }
    std::vector<ir::BatchOperand> operands;
    for (const ir::Id input : node.inputs) operands.push_back(operand(input));
    const GradMode mode(node.tracked);
    builder().origin = node.origin;
    const ir::Value stack = batch(builder(), node, operands, size_);
    if (stack) return stack;
    forbid_transform(node.op == ir::Op::TableRows
                         ? "it looks up mapped indices in an embedding with a sparse gradient"
                         : fmt::format("it shares a mapped value between ranks ({})", info(node.op).name));
    return {};
  }

  Transform transform_;
  Randomness randomness_;
  std::int64_t size_ = 0;
  /// The values of a mapped node for all examples.
  std::unordered_map<ir::Id, ir::Value> stacks_;
};

}  // namespace

Tensors detail::vmap(std::string_view op, const FlatFunction& function, const Tensors& arguments,
                     const std::vector<MapDim>& dims, Randomness randomness) {
  if (dims.size() != arguments.size())
    fail("{}: there are {} in_dims for {} tensors", op, dims.size(), arguments.size());
  if (std::ranges::none_of(dims, &MapDim::has_value)) fail("{}: needs at least one tensor with an in_dim", op);
  return record([&] {
    const auto placed = [&] {
      MappedCall call(op, randomness);
      Tensors examples;
      for (std::size_t i = 0; i < arguments.size(); ++i)
        examples.push_back(dims[i] ? call.example_of(arguments[i], *dims[i]) : arguments[i]);
      return call.run(function, examples);
    }();
    const GradMode on(true);  // Whether a result has a history was settled inside the function.
    Tensors results;
    for (const auto& [value, device] : placed) results.push_back(tensor_of(value, device));
    return results;
  });
}

std::vector<MapDim> detail::dim_of_each(std::string_view what, const std::vector<MapDim>& dims, std::size_t count) {
  if (dims.size() != 1 && dims.size() != count)
    fail("vmap: {} has {} entries, and needs 1 or {}", what, dims.size(), count);
  return dims.size() == count ? dims : std::vector<MapDim>(count, dims[0]);
}

}  // namespace warmfuse
