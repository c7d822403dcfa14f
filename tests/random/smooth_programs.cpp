#include <cmath>

#include "random/generator.h"

namespace warmfuse::test {
namespace {

using std::int64_t;

constexpr double largest_value = 40;
/// How far a value stays from where an op jumps.
constexpr double margin = 2e-4;

// Forms are defined and smooth everywhere.
const auto unary_forms = std::array{
    FORM(-v[0]),
    FORM(v[0] * 0.75),
    FORM(v[0] + 0.5),
    FORM(1 - v[0]),
    FORM(square(v[0])),
    FORM(tanh(v[0])),
    FORM(sigmoid(v[0])),
    FORM(exp(v[0] * 0.25)),
    FORM(erf(v[0])),
    FORM(sin(v[0])),
    FORM(gelu(v[0])),
    FORM(silu(v[0])),
    FORM(log1p(v[0] * v[0])),
    FORM(rsqrt(v[0] * v[0] + 1)),
    FORM(cos(v[0])),
    FORM(tan(tanh(v[0]))),
    FORM(expm1(v[0] * 0.25)),
    FORM(exp2(v[0] * 0.25)),
    FORM(log(v[0] * v[0] + 1)),
    FORM(log2(v[0] * v[0] + 1) + log10(v[0] * v[0] + 2)),
    FORM(sqrt(v[0] * v[0] + 1)),
    FORM(reciprocal(v[0] * v[0] + 1)),
    FORM(pow(v[0] * 0.5, 3)),
    FORM(gelu(v[0], Approximate::Tanh)),
    FORM(softplus(v[0], 0.25)),
    FORM(logsigmoid(v[0])),
    FORM(atan(v[0]) + asinh(v[0])),
    FORM(cosh(tanh(v[0]) * 2) + sinh(tanh(v[0]))),
    FORM(mish(v[0])),
    FORM(clone(v[0])),
    FORM(v[0].detach()),
    FORM(dropout(v[0], 0.25)),
    FORM(v[0].to(DType::Float64).to(v[0].dtype())),
    FORM(ones_like(v[0])),
    FORM(v[0] + arange(v[0].numel(), v[0].dtype()).reshape(v[0].shape()) % 3),
};
const auto binary_forms = std::array{
    FORM(v[0] + v[1]),
    FORM(v[1] + v[0]),
    FORM(v[0] - v[1]),
    FORM(v[0] * v[1]),
    FORM(v[1] * v[0]),
    FORM(v[0] / (v[1] * v[1] + 1)),
    FORM(lerp(v[0], v[1], 0.25)),
    FORM(logaddexp(v[0], v[1])),
    FORM(hypot(v[0], v[1] * v[1] + 1)),
    FORM(pow(sigmoid(v[0]) + 0.5, tanh(v[1]))),
    FORM((v[0] + v[1]).mul_(v[1]).add_(v[0])),
    FORM(checkpoint(std::function<Tensor()>([&] { return tanh(v[0]) * v[1]; }))),
};
// These jump or bend where v[0] - v[1] is 0.
const auto comparing_forms = std::array{
    FORM(relu(v[0] - v[1])),
    FORM(abs(v[0] - v[1])),
    FORM(leaky_relu(v[0] - v[1], 0.25)),
    FORM(elu(v[0] - v[1])),
    FORM(clamp_min(v[0], v[1])),
    FORM(masked_fill(v[0] + v[1], v[0] < v[1], 0.5)),
    FORM(masked_select(v[0] + v[1], v[0] < v[1])),
    FORM(l1_loss(v[0] - v[1], zeros_like(v[0] - v[1]), Reduction::None)),
    FORM(maximum(v[0], v[1])),
    FORM(minimum(v[0], v[1])),
    FORM(where(v[0] < v[1], v[0] * 2, v[1])),
    FORM((v[0] > v[1]) * v[0]),
    FORM(v[0] * sum(v[0] < v[1], -1, true).to(DType::Int32) * 0.125),
};

const auto attention_forms = std::array{
    FORM(scaled_dot_product_attention(v[0], v[1], v[2])),
    FORM(scaled_dot_product_attention(v[0], v[1], v[2], {.is_causal = true})),
    FORM(scaled_dot_product_attention(v[0], v[1], v[2], {.dropout_p = 0.25, .is_causal = true})),
    FORM(scaled_dot_product_attention(v[0], v[1], v[2], {.attn_mask = v[3] > 0})),
    FORM(scaled_dot_product_attention(v[0], v[1], v[2], {.attn_mask = v[3].to(v[0].dtype())})),
    FORM(matmul(softmax(matmul(v[0], v[1].transpose(-1, -2)) / 8, -1), v[2])),
};
const auto class_losses = std::array{
    FORM(cross_entropy(v[0], v[1])),
    FORM(cross_entropy(v[0], v[1], {.ignore_index = 0, .reduction = Reduction::None, .label_smoothing = 0.25})),
    FORM(nll_loss(v[0], v[1], {.weight = sigmoid(v[2].detach()) + 1})),
};
const auto elementwise_losses = std::array{
    FORM(mse_loss(v[0], v[1])),
    FORM(binary_cross_entropy_with_logits(v[0] * v[0] + 0.5, sigmoid(v[1]))),
    FORM(huber_loss(tanh(v[0]), tanh(v[1]), Reduction::Mean, 3) + smooth_l1_loss(tanh(v[0]), tanh(v[1]) + 4)),
    FORM(norm(sigmoid(v[0] + v[1]) + 1, 2, -1, true)),
};

class SmoothGenerator final : public Generator {
 public:
  using Generator::Generator;

  RandomProgram run() {
    program_.dtype = chance(25) ? DType::Float64 : DType::Float32;
    input(random_shape(between(1, 4)), true);
    for (int64_t i = between(2, 16); i > 0; --i) grow();
    program_.order = pick(std::array{0, 1, 1, 1, 2});
    return finish();
  }

 private:
  Id input(const Shape& wanted, bool is_parameter) override {
    return add_input(wanted, is_parameter, [&](const Shape& shape) {
      std::vector<double> data(static_cast<std::size_t>(shape.numel()));
      for (double& value : data) value = static_cast<double>(between(-1500000, 1500000)) * 1e-6;
      return tensor(data, shape).to(program_.dtype);
    });
  }

  bool suits(const Tensor& result) override {
    return std::ranges::all_of(result.to_vector<double>(), [](double x) { return std::abs(x) < largest_value; });
  }

  void grow() {
    using Step = void (SmoothGenerator::*)(Id);
    const Id x = random_value();
    if (rank(x) == 0 || chance(40)) {
      const auto steps = std::to_array<Step>(
          {&SmoothGenerator::unary, &SmoothGenerator::binary, &SmoothGenerator::binary, &SmoothGenerator::compare});
      (this->*pick(steps))(x);
      return;
    }
    const auto steps = std::to_array<Step>(
        {&SmoothGenerator::reduce,    &SmoothGenerator::reduce,          &SmoothGenerator::reduce,
         &SmoothGenerator::normalise, &SmoothGenerator::choose,          &SmoothGenerator::rearrange,
         &SmoothGenerator::rearrange, &SmoothGenerator::rearrange,       &SmoothGenerator::rearrange,
         &SmoothGenerator::rearrange, &SmoothGenerator::rearrange,       &SmoothGenerator::multiply,
         &SmoothGenerator::multiply,  &SmoothGenerator::attend,          &SmoothGenerator::rearrange,
         &SmoothGenerator::scatter,   &SmoothGenerator::score,           &SmoothGenerator::feed_forward,
         &SmoothGenerator::convolve,  &SmoothGenerator::multiply_groups, &SmoothGenerator::recur,
         &SmoothGenerator::classify});
    (this->*pick(steps))(x);
    // What follows a view or a reduction may share a loop with what came before it.
    if (chance(40)) binary(latest());
  }

  void unary(Id x) {
    if (chance(6)) {
      const auto read = [](const Tensors& v) { return std::isnan(sum(v[0]).item<double>()) ? -v[0] : v[0] * 0.5; };
      add("isnan(sum(v[0]).item()) ? -v[0] : v[0] * 0.5", {x}, read);
      return;
    }
    const Form form = pick(unary_forms);
    add(form, {x});
  }

  void binary(Id x) {
    const Form form = pick(binary_forms);
    add(form, {x, broadcast_partner(x)});
  }

  void compare(Id x) {
    const Form form = pick(comparing_forms);
    const Id y = broadcast_partner(x);
    if (all(abs(result(x) - result(y)) > margin).item<bool>() && add(form, {x, y})) program_.values.back().jumps = true;
  }

  void reduce(Id x) {
    const Shape axes = random_axes(x);
    const bool keepdim = chance(60);
    const auto call = [&](const char* name) { return fmt::format("{}(v[0], {}, keepdim = {})", name, axes, keepdim); };
    const int64_t choice = result(x).numel() == 0 ? 0 : between(0, 6);
    if (choice <= 1) {
      add(call("sum"), {x}, [=](const Tensors& v) { return sum(v[0], axes, keepdim); });
    } else if (choice <= 3) {
      add(call("mean"), {x}, [=](const Tensors& v) { return mean(v[0], axes, keepdim); });
    } else if (choice == 4) {
      add(call("var"), {x}, [=](const Tensors& v) { return var(v[0], axes, 0, keepdim); });
    } else if (choice == 5) {
      add(call("logsumexp"), {x}, [=](const Tensors& v) { return logsumexp(v[0], axes, keepdim); });
    } else {
      add("v[0] - " + fmt::format("mean(v[0], {}, keepdim = true)", axes), {x},
          [=](const Tensors& v) { return v[0] - mean(v[0], axes, true); });
    }
  }

  void normalise(Id x) {
    const int64_t axis = random_axis(x);
    const Shape last = {shape(x).back()};
    const int64_t choice = result(x).numel() == 0 ? 0 : between(0, 4);
    if (choice == 0) {
      add(fmt::format("cumsum(v[0], {})", axis), {x}, [=](const Tensors& v) { return cumsum(v[0], axis); });
    } else if (choice == 1) {
      add(fmt::format("softmax(v[0], {})", axis), {x}, [=](const Tensors& v) { return softmax(v[0], axis); });
    } else if (choice == 2) {
      add(fmt::format("log_softmax(v[0], {})", axis), {x}, [=](const Tensors& v) { return log_softmax(v[0], axis); });
    } else if (choice == 3) {
      add("layer_norm(v[0], v[1], v[2], eps = 0.5)", {x, partner(last), partner(last)},
          [=](const Tensors& v) { return layer_norm(v[0], last, v[1], v[2], 0.5); });
    } else {
      add("rms_norm(v[0], v[1], eps = 0.5)", {x, partner(last)},
          [=](const Tensors& v) { return rms_norm(v[0], last, v[1], 0.5); });
    }
  }

  /// Ops that pick elements by their order, where the three largest of each line are well apart.
  void choose(Id x) {
    const int64_t axis = random_axis(x);
    const int64_t count = std::min<int64_t>(shape(x)[axis], 3);
    if (count == 0) return;
    const Tensor top = topk(result(x), count, axis).values;
    if (!all(top.slice(axis, 0, -1) - top.slice(axis, 1) > margin).item<bool>()) return;
    const int64_t choice = between(0, 3);
    if (choice == 0) {
      add(fmt::format("amax(v[0], {}, keepdim = true)", axis), {x},
          [=](const Tensors& v) { return amax(v[0], axis, true); });
    } else if (choice == 1) {
      add(fmt::format("amin(-v[0], {})", axis), {x}, [=](const Tensors& v) { return amin(-v[0], axis); });
    } else if (choice == 2 || count == 1) {
      add(fmt::format("max(v[0], {}).values", axis), {x}, [=](const Tensors& v) { return max(v[0], axis).values; });
    } else {
      add(fmt::format("topk(v[0], 2, {}).values", axis), {x},
          [=](const Tensors& v) { return topk(v[0], 2, axis).values; });
    }
    program_.values.back().jumps = true;
  }

  /// A matmul, scaled to keep values moderate, and mostly followed by an elementwise tail.
  void multiply(Id x) {
    const Shape own = shape(x);
    const int64_t inner = own.back();
    const int64_t columns = random_size();
    if (!fits(own.product(0, own.size() - 1) * std::max(columns, inner) / 4)) return;
    const double scale = 1 / std::sqrt(std::max(static_cast<double>(inner), 1.0));
    const int64_t choice = own.size() == 1 ? between(0, 1) : between(0, 3);
    if (choice == 0) {
      add(fmt::format("linear(v[0] * {:.3}, v[1], v[2])", scale), {x, partner({columns, inner}), partner({columns})},
          [=](const Tensors& v) { return linear(v[0] * scale, v[1], v[2]); });
    } else if (choice == 1) {
      add("matmul(v[0], v[1])", {x, partner({inner, columns})}, [](const Tensors& v) { return matmul(v[0], v[1]); });
    } else if (choice == 2) {
      add(fmt::format("matmul(v[0], transpose(v[1])) * {:.3}", scale), {x, partner(own.with(own.size() - 2, columns))},
          [=](const Tensors& v) { return matmul(v[0], transpose(v[1], -1, -2)) * scale; });
    } else {
      add("matmul(transpose(v[0]), v[1])", {x, partner(own.with(own.size() - 1, columns))},
          [](const Tensors& v) { return matmul(transpose(v[0], -1, -2), v[1]); });
    }
    if (chance(30)) binary(latest());
    if (chance(50)) unary(latest());
  }

  /// Two linear layers with other ops between, mostly on enough rows to pass through them in tiles.
  void feed_forward(Id x) {
    using Step = void (SmoothGenerator::*)(Id);
    const auto project = [&](Id from, int64_t columns) {
      const int64_t inner = shape(from).back();
      const double scale = 1 / std::sqrt(std::max(static_cast<double>(inner), 1.0));
      add(fmt::format("linear(v[0], v[1], v[2]) * {:.3}", scale), {from, partner({columns, inner}), partner({columns})},
          [=](const Tensors& v) { return linear(v[0], v[1], v[2]) * scale; });
    };
    if (shape(x).product(0, rank(x) - 1) < 48) x = partner({pick(std::array{1, 2}), 48, between(1, 9)});
    const int64_t width = shape(x).back();
    if (!fits(shape(x).numel()) || width > 100) return;
    if (chance(40)) project(x, width + 5);
    project(x, width + 5);
    const auto steps =
        std::to_array<Step>({&SmoothGenerator::unary, &SmoothGenerator::unary, &SmoothGenerator::binary,
                             &SmoothGenerator::binary, &SmoothGenerator::normalise, &SmoothGenerator::rearrange,
                             &SmoothGenerator::rearrange, &SmoothGenerator::rearrange});
    for (int64_t i = between(1, 3); i > 0 && rank(latest()) > 0; --i) (this->*pick(steps))(latest());
    if (rank(latest()) > 0) project(latest(), width);
  }

  void attend(Id query) {
    const Shape own = shape(query);
    const int64_t keys = random_size();
    if (own.size() < 2 || own.numel() * keys == 0) return;
    // A large query saturates the softmax, whose gradient is then a difference of large and nearly equal sums.
    if (!all(abs(result(query)) < 4).item<bool>()) return;
    const Shape key_shape = own.with(own.size() - 2, keys);
    const Shape value_shape = chance(70) ? key_shape : key_shape.with(own.size() - 1, between(1, 20));
    if (!fits(std::max(own.numel() / own.back() * keys, key_shape.numel()))) return;
    const Form form = pick(attention_forms);
    add(form, {query, partner(key_shape), partner(value_shape), index_input({own[own.size() - 2], keys}, 3)});
  }

  void score(Id x) {
    const Shape own = shape(x);
    if (own.numel() == 0) return;
    if (own.size() >= 2 && chance(50)) {
      const Form form = pick(class_losses);
      add(form, {x, index_input(own.erased(1), own[1]), partner({own[1]})});
    } else {
      const Form form = pick(elementwise_losses);
      add(form, {x, partner(own)});
    }
  }

  void scatter(Id source) {
    const int64_t axis = random_axis(source);
    const Shape own = shape(source);
    const Shape target = own.with(axis, random_size());
    if (target[axis] == 0 || !fits(target.numel())) return;
    if (chance(50)) {
      add(fmt::format("scatter_add(v[0], {}, v[1], v[2])", axis),
          {partner(target), index_input(own, target[axis]), source},
          [=](const Tensors& v) { return scatter_add(v[0], axis, v[1], v[2]); });
    } else {
      add(fmt::format("index_add(v[0], {}, v[1], v[2])", axis),
          {partner(target), index_input({own[axis]}, target[axis]), source},
          [=](const Tensors& v) { return index_add(v[0], axis, v[1], v[2]); });
    }
  }
};

}  // namespace

RandomProgram smooth_program(std::uint64_t seed, int64_t most_elements) {
  return SmoothGenerator(seed, most_elements).run();
}

}  // namespace warmfuse::test
