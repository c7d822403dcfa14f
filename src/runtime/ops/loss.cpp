#include "runtime/ops/loss.h"

#include "runtime/ops/common.h"
#include "runtime/ops/indices.h"
#include "warmfuse/autocast.h"
#include "warmfuse/ops/functional.h"
#include "warmfuse/ops/layout.h"

namespace warmfuse {

using namespace ops;

Value ops::reduce_losses(Value losses, Reduction reduction) {
  switch (reduction) {
    case Reduction::None: return losses;
    case Reduction::Mean: return mean_all(losses);
    case Reduction::Sum: return sum_all(losses);
  }
  internal_error("unknown reduction");
}

namespace {

/// A loss that is an elementwise function of input - target.
Tensor difference_loss(std::string_view op, const Operand& input, const Operand& target, Reduction reduction,
                       FunctionRef<Value(Value)> function) {
  const Joint joint = join(op, {&input, &target});
  if (!is_floating(joint.dtype)) fail("{}: needs floating-point tensors, got {}", op, joint.dtype);
  return compute([&] {
    const Value a = operand_value(op, input, widened(joint.dtype), joint.shape);
    const Value b = operand_value(op, target, widened(joint.dtype), joint.shape);
    return cast(reduce_losses(function(a - b), reduction), is_autocast_enabled() ? a.dtype() : joint.dtype);
  });
}

/// A loss of logits. A target of probabilities may give it a wider dtype than theirs.
Tensor map_logits(std::string_view op, const Tensor& logits, const Tensor& target, FunctionRef<Value(Value)> function) {
  return compute([&] {
    const Value v = floating_value(op, autocast_up(logits));
    const DType dtype = promote_types(v.dtype(), value_of(op, target).dtype());
    return cast(function(cast(v, widened(dtype))), dtype);
  });
}

Value huber(Value difference, double delta) {
  const Value distance = call(Op::Abs, difference);
  const Value limit = scalar_like(distance, delta);
  const Value is_far = call(Op::LessEqual, limit, distance);
  // A far difference counts as 0 in the square, or an infinite one would make the gradient NaN. NaN itself must do so.
  const Value near = select(is_far, zero_like(difference), difference);
  return ir::apply(Op::Select, {is_far, limit * (distance - limit * 0.5), near * near * 0.5});
}

std::int64_t class_axis(std::string_view op, const Shape& shape) {
  if (shape.empty()) fail("{}: the input is 0-d, and must be [C], [N, C] or [N, C, ...]", op);
  return shape.size() == 1 ? 0 : 1;
}

/// Each element's class weight.
Value class_weights(std::string_view op, const Tensor& weight, Value like, std::int64_t axis) {
  const Shape shape = like.shape();
  const Value w = floating_value(op, weight);
  if (w.shape() != Shape{shape[axis]})
    fail("{}: the weight is {}, but there are {} classes", op, w.shape(), shape[axis]);
  return spread(cast(w, like.dtype()), shape, axis);
}

/// Mixes each row's term with the mean of all its classes' terms.
Value smooth(Value picked, Value terms, std::int64_t axis, double smoothing) {
  if (smoothing == 0) return picked;
  const Value kept = picked * scalar_like(picked, 1 - smoothing);
  const Value even = mean_over(terms, {axis});
  return kept + even * scalar_like(picked, smoothing);
}

Value loss_for_classes(std::string_view op, Value log_probabilities, const Tensor& target,
                       const CrossEntropyOptions& options) {
  const Shape shape = log_probabilities.shape();
  const std::int64_t axis = class_axis(op, shape);
  const Value given = index_value(op, target);
  if (given.shape() != shape.erased(axis)) {
    fail("{}: the target is {}, but an input of {} needs {}", op, given.shape(), shape, shape.erased(axis));
  }
  const Value weights = options.weight.defined() ? class_weights(op, options.weight, log_probabilities, axis) : Value();
  const Value checked = check_index(ir::intern(op), given, shape[axis], options.ignore_index);
  const Value labels = reshape(checked, shape.with(axis, 1));

  // A select and a row sum fuse with the softmax, forward and backward; a gather would not.
  const Value is_target = ir::apply(Op::Equal, {positions(shape, axis), broadcast(labels, shape)});
  const auto pick = [&](Value x) { return reduce(Op::Sum, select(is_target, x, zero_like(x)), {axis}); };
  const Value terms = weights ? log_probabilities * weights : log_probabilities;
  const Value all_losses = -smooth(pick(terms), terms, axis, options.label_smoothing);
  const Value ignored = call(Op::Equal, labels, scalar_like(labels, options.ignore_index));
  const auto unless_ignored = [&](Value x) { return select(ignored, zero_like(x), x); };
  const Value losses = unless_ignored(all_losses);

  if (options.reduction == Reduction::None) return reshape(losses, given.shape());
  const Value total = sum_all(losses);
  if (options.reduction == Reduction::Sum) return total;
  return total / sum_all(unless_ignored(weights ? pick(weights) : one_like(losses)));
}

Value loss_for_probabilities(std::string_view op, Value log_probabilities, const Tensor& target,
                             const CrossEntropyOptions& options) {
  const Shape shape = log_probabilities.shape();
  const std::int64_t axis = class_axis(op, shape);
  const Value given = value_of(op, target);
  if (given.shape() != shape) {
    fail("{}: the target is {}{}, but must be probabilities of {} or integer classes of {}", op, given.dtype(),
         given.shape(), shape, shape.erased(axis));
  }
  if (options.ignore_index >= 0) fail("{}: ignore_index needs a target of classes, and not of probabilities", op);
  Value terms = log_probabilities;
  if (options.weight.defined()) terms = terms * class_weights(op, options.weight, terms, axis);
  const Value expected = reduce(Op::Sum, terms * cast(given, terms.dtype()), {axis});
  const Value losses = -smooth(expected, terms, axis, options.label_smoothing);
  return reduce_losses(reshape(losses, shape.erased(axis)), options.reduction);
}

Tensor loss_of_logits(std::string_view op, const Tensor& logits, const Tensor& target,
                      const CrossEntropyOptions& options) {
  if (!(options.label_smoothing >= 0) || options.label_smoothing > 1) {
    fail("{}: label_smoothing {} is not between 0 and 1", op, options.label_smoothing);
  }
  return map_logits(op, logits, target, [&](Value v) {
    const Value log_probabilities = log_softmax_along(v, class_axis(op, v.shape()));
    return (is_floating(target.dtype()) ? loss_for_probabilities : loss_for_classes)(op, log_probabilities, target,
                                                                                     options);
  });
}

}  // namespace

Tensor cross_entropy(const Tensor& logits, const Tensor& target, const CrossEntropyOptions& options) {
  return loss_of_logits("cross_entropy", logits, target, options);
}

Tensor linear_cross_entropy(const Tensor& input, const Tensor& linear_weight, const Tensor& target,
                            const LinearCrossEntropyOptions& options) {
  constexpr std::string_view op = "linear_cross_entropy";
  const Shape rows = shape_of(op, input);
  const Shape table = shape_of(op, linear_weight);
  if (rows.empty() || rows.size() > 2 || table.size() < 2 || rows.back() != table.back() ||
      (rows.size() == 1 && table.size() > 2)) {
    fail("{}: the input is {} and the linear weight {}, and must be [F] and [C, F], or [N, F] and [C, ..., F]", op,
         rows, table);
  }
  const Shape classes = table.erased(table.size() - 1);
  const Tensor& bias = options.linear_bias;
  if (bias.defined() && bias.shape() != classes)
    fail("{}: the linear bias is {}, and must be {}", op, bias.shape(), classes);
  const Shape logits = rows.size() == 2 ? classes.inserted(0, rows[0]) : classes;
  if (options.ignore_index && shape_of(op, target) == logits)
    fail("{}: ignore_index needs a target of classes, and not of probabilities", op);
  // In one recording, so that the passes see the whole even outside a compiled function.
  return record([&] {
    const Tensor flat = linear(input, reshape(linear_weight, {classes.numel(), table.back()}),
                               bias.defined() ? reshape(bias, {classes.numel()}) : bias);
    return loss_of_logits(op, reshape(flat, logits), target,
                          {.weight = options.weight,
                           .ignore_index = options.ignore_index.value_or(CrossEntropyOptions().ignore_index),
                           .reduction = options.reduction,
                           .label_smoothing = options.label_smoothing});
  });
}

Tensor nll_loss(const Tensor& log_probabilities, const Tensor& target, const NllLossOptions& options) {
  return map_floating("nll_loss", autocast_up(log_probabilities), [&](Value v) {
    return loss_for_classes(
        "nll_loss", v, target,
        {.weight = options.weight, .ignore_index = options.ignore_index, .reduction = options.reduction});
  });
}

Tensor binary_cross_entropy_with_logits(const Tensor& logits, const Tensor& target,
                                        const BceWithLogitsOptions& options) {
  constexpr std::string_view op = "binary_cross_entropy_with_logits";
  return map_logits(op, logits, target, [&](Value x) {
    const Shape shape = x.shape();
    if (shape_of(op, target) != shape) fail("{}: the target is {}, but the input is {}", op, target.shape(), shape);
    const auto like_input = [&](const Tensor& tensor) { return operand_value(op, tensor, x.dtype(), shape); };
    const Value t = like_input(target);
    Value positive = log_sigmoid(x);
    if (options.pos_weight.defined()) positive = positive * ((like_input(options.pos_weight) - 1.0) * t + 1.0);
    Value losses = (1.0 - t) * x - positive;
    if (options.weight.defined()) losses = losses * like_input(options.weight);
    return reduce_losses(losses, options.reduction);
  });
}

Tensor mse_loss(const Tensor& input, const Tensor& target, Reduction reduction) {
  return difference_loss("mse_loss", input, target, reduction, [](Value d) { return d * d; });
}

Tensor l1_loss(const Tensor& input, const Tensor& target, Reduction reduction) {
  return difference_loss("l1_loss", input, target, reduction, [](Value d) { return call(Op::Abs, d); });
}

Tensor smooth_l1_loss(const Tensor& input, const Tensor& target, Reduction reduction, double beta) {
  if (!(beta >= 0)) fail("smooth_l1_loss: beta {} must not be negative", beta);
  return difference_loss("smooth_l1_loss", input, target, reduction, [&](Value d) {
    if (beta == 0) return call(Op::Abs, d);
    const Value unscaled = huber(d, beta);
    return unscaled / scalar_like(d, beta);
  });
}

Tensor huber_loss(const Tensor& input, const Tensor& target, Reduction reduction, double delta) {
  if (!(delta > 0)) fail("huber_loss: delta {} must be positive", delta);
  return difference_loss("huber_loss", input, target, reduction, [&](Value d) { return huber(d, delta); });
}

}  // namespace warmfuse
