// The transforms that differentiate. All use the one set of reverse-mode rules, and write their nodes out at once.

#include <algorithm>

#include "ir/differentiate.h"
#include "ir/excerpt.h"
#include "ir/gradient_path.h"
#include "runtime/func/transform.h"
#include "support/error.h"
#include "warmfuse/autograd.h"

namespace warmfuse {
namespace {

using namespace runtime;

/// A node that is to become a tensor once its transform is over.
struct FutureTensor {
  ir::Id value;
  Device device;
};
using FutureTensors = std::vector<FutureTensor>;

Tensors tensors_for(std::string_view op, const FutureTensors& futures) {
  Recording& r = recording();
  Tensors tensors;
  for (const auto& [value, device] : futures) {
    if (r.transform != nullptr && !r.builder.tracking) r.transform->check_untracked_use(op, r.builder[value]);
    tensors.push_back(tensor_of(r.builder[value], device));
  }
  return tensors;
}

std::vector<ir::Id> nodes_of(const FutureTensors& futures) {
  std::vector<ir::Id> ids;
  ids.reserve(futures.size());
  for (const FutureTensor& future : futures) ids.push_back(future.value);
  return ids;
}

/// The gradient of each of `wanted`, which is zeros where none arrives.
FutureTensors gradients_of(const FutureTensors& wanted, const FutureTensors& outputs, const FutureTensors& seeds) {
  std::vector<ir::Seed> starts;
  starts.reserve(outputs.size());
  for (std::size_t i = 0; i < outputs.size(); ++i)
    starts.push_back({.value = outputs[i].value, .grad = seeds[i].value});
  const std::vector<ir::Value> grads = differentiate(builder(), starts, nodes_of(wanted));
  FutureTensors result = wanted;
  for (std::size_t i = 0; i < result.size(); ++i)
    result[i].value = (grads[i] ? grads[i] : constant_like(builder()[wanted[i].value], 0)).id;
  return result;
}

/// A tangent or a cotangent for a value of this dtype and shape.
ir::Value direction_for(std::string_view op, std::string_view what, const Tensor& given, DType dtype,
                        const Shape& shape) {
  const ir::Value value = separate_value(op, given);
  if (value.shape() != shape || !is_floating(value.dtype()))
    fail("{}: the {} of {}{} cannot be {}{}", op, what, dtype, shape, value.dtype(), value.shape());
  return cast(value, dtype);
}

void check_differentiable(std::string_view op, std::string_view what, const Tensors& tensors) {
  if (tensors.empty()) fail("{}: needs at least one tensor as {}", op, what);
  for (const Tensor& tensor : tensors) {
    if (!is_floating(impl_of(op, tensor).dtype()))
      fail("{}: cannot differentiate with {}{} as {}; it must be floating", op, tensor.dtype(), tensor.shape(), what);
  }
}

/// One call of a function whose arguments are tracked.
class TrackedCall {
 public:
  TrackedCall(std::string_view op, Transform::Kind kind, const detail::FlatFunction& function, const Tensors& given)
      : transform_(op, kind) {
    check_differentiable(op, "an argument", given);
    Tensors arguments;
    for (const Tensor& tensor : given) {
      const ir::Value x = separate_value(op, tensor);
      const ir::Value root = transform_.add_root(x, x.shape(), true);
      primals.push_back({root.id, tensor.device()});
      arguments.push_back(transform_.argument(root, tensor));
    }
    const detail::Results results = transform_.call(function, arguments);
    for (const Tensor& tensor : results.outputs) outputs.push_back({separate_value(op, tensor).id, tensor.device()});
    for (const Tensor& tensor : results.aux) aux.push_back({separate_value(op, tensor).id, tensor.device()});
    if (outputs.empty()) fail("{}: the function returns no tensor", op);
  }

  /// A root for each output. The derivative is linear in these, and their values are never used.
  FutureTensors unknown_cotangents() {
    const ir::Program& program = builder().program;
    for (ir::Id id = transform_.first_node(); id < program.size(); ++id) {
      if (transform_.depends(id) && (is_exchange(program[id].op) || program[id].op == ir::Op::Replicate))
        forbid_transform(fmt::format("it shares a value between ranks ({})", info(program[id].op).name));
    }
    FutureTensors roots = outputs;
    for (FutureTensor& root : roots) {
      // Behind an alias, as a derivative rule would take a constant at its word.
      const ir::Value zeros = constant_like(builder()[root.value], 0);
      root.value = transform_.add_root(zeros, zeros.shape(), is_floating(zeros.dtype())).id;
    }
    return roots;
  }

  FutureTensors primals;
  FutureTensors outputs;
  FutureTensors aux;

 private:
  Transform transform_;
};

/// What a derivative leaves when its transform is over.
struct FutureDerivative {
  FutureTensors outputs;
  FutureTensors aux;
  FutureTensors derivatives;

  detail::Derivative tensors(std::string_view op) const {
    return {
        .outputs = tensors_for(op, outputs), .aux = tensors_for(op, aux), .derivatives = tensors_for(op, derivatives)};
  }
};

/// The linear map from a function's cotangents to its arguments' gradients, as a program that outlives the recording.
struct LinearMap {
  std::string op;
  ir::Program program;
  /// For each of its inputs: which cotangent it is, or else which of `saved` after those.
  std::vector<std::size_t> sources;
  std::vector<std::pair<DType, Shape>> cotangent_types;
  Tensors saved;
  std::vector<Device> devices;

  /// Returns the values that it must be given as `saved`.
  FutureTensors take(const FutureTensors& cotangents, const FutureTensors& grads) {
    const ir::Program& whole = builder().program;
    const std::vector<ir::Id> roots = nodes_of(cotangents);
    const ir::PerNode<bool> is_linear = behind(whole, roots);
    ir::Excerpt part = excerpt_of(whole, nodes_of(grads), [&](ir::Id id) {
      return std::ranges::binary_search(roots, id) || (!is_linear[id] && whole[id].op != ir::Op::Constant);
    });
    program = std::move(part.program);
    for (const ir::Id root : roots) cotangent_types.emplace_back(whole[root].dtype, whole[root].shape);
    for (const FutureTensor& grad : grads) devices.push_back(grad.device);
    FutureTensors needed;
    for (ir::Id id : part.inputs) {
      sources.push_back(is_linear[id] ? std::ranges::lower_bound(roots, id) - roots.begin()
                                      : roots.size() + needed.size());
      if (is_linear[id]) continue;
      if (whole[id].op == ir::Op::Scalar)
        id = builder().add(ir::Op::Scalar, whole[id].dtype, {}, {}, whole[id].attrs).id;
      needed.push_back({id, recording().device});
    }
    return needed;
  }

  Tensors operator()(const Tensors& cotangents) const {
    if (cotangents.size() != cotangent_types.size())
      fail("{}: there are {} cotangents for {} results", op, cotangents.size(), cotangent_types.size());
    return record([&] {
      std::vector<ir::Value> given;
      given.reserve(cotangents.size() + saved.size());
      for (const auto& [dtype, shape] : cotangent_types)
        given.push_back(direction_for(op, "cotangent", cotangents[given.size()], dtype, shape));
      for (const Tensor& tensor : saved) given.push_back(separate_value(op, tensor));
      TransformListener* const transform = recording().transform;
      std::vector<ir::Value> inputs;
      for (const ir::Id input : inputs_of(program)) {
        const ir::Value value = given[sources[inputs.size()]];
        if (transform != nullptr && !is_grad_enabled()) transform->check_untracked_use(op, value);
        inputs.push_back(broadcast(value, program[input].shape));
      }
      Tensors grads;
      for (const ir::Value grad : splice(builder(), program, inputs))
        grads.push_back(tensor_of(grad, devices[grads.size()]));
      return grads;
    });
  }
};

/// The rows of an identity matrix with a column for each element of `tensors`, cut into a stack for each.
Tensors unit_directions(const Tensors& tensors) {
  std::int64_t total = 0;
  for (const Tensor& tensor : tensors) total += tensor.numel();
  Tensors stacks;
  std::int64_t start = 0;
  for (const Tensor& tensor : tensors) {
    const Shape matrix{total, tensor.numel()};
    const ir::Value row = broadcast(builder().iota({total, 1}), matrix);
    const ir::Value column = broadcast(builder().iota({1, matrix[1]}), matrix);
    const ir::Value ones = ir::apply(ir::Op::Equal, {row, column + runtime_scalar(start, DType::Int64, matrix)});
    stacks.push_back(
        tensor_of(reshape(cast(ones, tensor.dtype()), tensor.shape().inserted(0, total)), tensor.device()));
    start += matrix[1];
  }
  return stacks;
}

/// The block of a Jacobian for one output and one argument, which is a slice of `stack`.
Tensor jacobian_block(std::string_view op, const Tensor& stack, int axis, std::int64_t start, std::int64_t length,
                      Shape output, const Shape& primal) {
  if (output.size() + primal.size() > max_rank)
    fail("{}: the Jacobian of {} by {} has more than {} dimensions", op, output, primal, max_rank);
  for (const std::int64_t size : primal) output.push_back(size);
  return tensor_of(reshape(slice(separate_value(op, stack), axis, start, length), output), stack.device());
}

}  // namespace

detail::Derivative detail::grad(std::string_view op, const FlatFunction& function, const Tensors& primals) {
  return record([&] {
    const FutureDerivative future = [&]() -> FutureDerivative {
      const TrackedCall call(op, Transform::Kind::Reverse, function, primals);
      const ir::Value output = builder()[call.outputs[0].value];
      if (call.outputs.size() != 1) fail("{}: the function must return one tensor, not {}", op, call.outputs.size());
      if (output.rank() != 0)
        fail("{}: the function must return a 0-d tensor, not {}; sum it, or use vjp or jacrev", op, output.shape());
      const FutureTensors seed{{constant_like(output, 1).id, call.outputs[0].device}};
      return {call.outputs, call.aux, gradients_of(call.primals, call.outputs, seed)};
    }();
    return future.tensors(op);
  });
}

detail::Derivative detail::jvp(std::string_view op, const FlatFunction& function, const Tensors& primals,
                               const Tensors& tangents) {
  if (tangents.size() != primals.size())
    fail("{}: there are {} tangents for {} primals", op, tangents.size(), primals.size());
  check_differentiable(op, "an argument", primals);
  return record([&] {
    FutureTensors directions;
    for (std::size_t i = 0; i < primals.size(); ++i) {
      directions.push_back(
          {direction_for(op, "tangent", tangents[i], primals[i].dtype(), primals[i].shape()).id, primals[i].device()});
    }
    // Gradients are linear in the cotangents. Differentiating them by those transposes that map, which is forward mode.
    const FutureDerivative future = [&]() -> FutureDerivative {
      TrackedCall call(op, Transform::Kind::Forward, function, primals);
      const FutureTensors cotangents = call.unknown_cotangents();
      const FutureTensors grads = gradients_of(call.primals, call.outputs, cotangents);
      return {call.outputs, call.aux, gradients_of(cotangents, grads, directions)};
    }();
    return future.tensors(op);
  });
}

detail::Pullback detail::vjp(std::string_view op, const FlatFunction& function, const Tensors& primals) {
  return record([&]() -> Pullback {
    const auto map = std::make_shared<LinearMap>();
    map->op = op;
    const FutureDerivative future = [&]() -> FutureDerivative {
      TrackedCall call(op, Transform::Kind::Reverse, function, primals);
      const FutureTensors cotangents = call.unknown_cotangents();
      return {call.outputs, call.aux, map->take(cotangents, gradients_of(call.primals, call.outputs, cotangents))};
    }();
    Derivative made = future.tensors(op);
    check_differentiable(op, "a result", made.outputs);
    map->saved = std::move(made.derivatives);
    return {.outputs = std::move(made.outputs),
            .aux = std::move(made.aux),
            .gradients = [map](const Tensors& cotangents) { return (*map)(cotangents); }};
  });
}

detail::Derivative detail::jacrev(std::string_view op, const FlatFunction& function, const Tensors& primals) {
  return record([&]() -> Derivative {
    const Pullback pullback = detail::vjp(op, function, primals);
    const auto row_of = [&](const Tensors& cotangents) {
      return Results{.outputs = pullback.gradients(cotangents), .dims = std::vector<MapDim>(primals.size(), 0)};
    };
    const Tensors rows = vmap(op, row_of, unit_directions(pullback.outputs),
                              std::vector<MapDim>(pullback.outputs.size(), 0), Randomness::Error);
    Tensors blocks;
    std::int64_t start = 0;
    for (const Tensor& output : pullback.outputs) {
      for (std::size_t i = 0; i < primals.size(); ++i)
        blocks.push_back(jacobian_block(op, rows[i], 0, start, output.numel(), output.shape(), primals[i].shape()));
      start += output.numel();
    }
    return {.aux = pullback.aux, .derivatives = std::move(blocks)};
  });
}

detail::Derivative detail::jacfwd(std::string_view op, const FlatFunction& function, const Tensors& primals,
                                  Randomness randomness) {
  check_differentiable(op, "an argument", primals);
  return record([&] {
    std::size_t outputs = 0;
    const bool aux_differs = randomness == Randomness::Different;
    const auto column_of = [&](const Tensors& tangents) {
      const Derivative pushed = jvp(op, function, primals, tangents);
      check_differentiable(op, "a result", pushed.outputs);
      outputs = pushed.outputs.size();
      Results results{.outputs = pushed.derivatives, .dims = std::vector<MapDim>(outputs, -1)};
      for (const Tensor& tensor : pushed.aux) {
        results.outputs.push_back(tensor);
        results.dims.push_back(aux_differs ? MapDim(0) : std::nullopt);
      }
      return results;
    };
    const Tensors columns =
        vmap(op, column_of, unit_directions(primals), std::vector<MapDim>(primals.size(), 0), randomness);
    Derivative result;
    for (const Tensor& stack : std::span(columns).first(outputs)) {
      const int axis = stack.dim() - 1;
      std::int64_t start = 0;
      for (const Tensor& primal : primals) {
        result.derivatives.push_back(
            jacobian_block(op, stack, axis, start, primal.numel(), stack.shape().erased(axis), primal.shape()));
        start += primal.numel();
      }
    }
    for (const Tensor& aux : std::span(columns).subspan(outputs))
      result.aux.push_back(aux_differs ? aux.select(0, 0) : aux);
    return result;
  });
}

}  // namespace warmfuse
