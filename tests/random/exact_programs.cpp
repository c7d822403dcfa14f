#include <cmath>
#include <limits>

#include "random/generator.h"

namespace warmfuse::test {
namespace {

using std::int64_t;

constexpr std::array all_dtypes{DType::Bool,     DType::UInt8,   DType::Int32,   DType::Int64,  DType::Float16,
                                DType::BFloat16, DType::Float32, DType::Float32, DType::Float64};

constexpr double infinity = std::numeric_limits<double>::infinity();
// Zeros, ties of rounding, and each dtype's subnormals and limits.
constexpr std::array special_reals{0.0,    -0.0,    infinity, -infinity, std::numeric_limits<double>::quiet_NaN(),
                                   1.0,    -1.0,    0.5,      -2.5,      1.00390625,
                                   257.0,  65504.,  65520.,   6e-8,      1e-40,
                                   -1e-45, 5e-324,  3.4e38,   -1.7e308,  8388609.,
                                   0x1p31, -0x1p31, 0x1p63,   -0x1p63,   -104.0};
constexpr auto special_integers =
    std::to_array<int64_t>({0, 1, -1, 127, 128, 255, 256, 2049, (1 << 24) + 1, std::numeric_limits<std::int32_t>::max(),
                            std::numeric_limits<std::int32_t>::min(), (int64_t{1} << 53) + 1,
                            std::numeric_limits<int64_t>::max(), std::numeric_limits<int64_t>::min()});

/// Small whole numbers, infinities and NaN, whose sums and products are the same in any order.
Tensor tame(const Tensor& x) { return is_floating(x.dtype()) ? where(isfinite(x), clamp(round(x), -3, 3), x) : x; }
/// Where the order of a reduction decides the sign of a zero.
Tensor unsigned_zeros(const Tensor& x) { return is_floating(x.dtype()) ? x + 0.0 : x; }
Tensor divisor(const Tensor& x) { return is_floating(x.dtype()) ? x : masked_fill(x, x == 0, 1); }

const auto exact_unary_forms = std::array{
    FORM(-v[0]),
    FORM(~v[0]),
    FORM(abs(v[0])),
    FORM(square(v[0])),
    FORM(sign(v[0])),
    FORM(floor(v[0])),
    FORM(ceil(v[0])),
    FORM(round(v[0])),
    FORM(trunc(v[0])),
    FORM(reciprocal(v[0])),
    FORM(sqrt(v[0])),
    FORM(rsqrt(v[0])),
    FORM(relu(v[0])),
    FORM(leaky_relu(v[0], 0.125)),
    FORM(isnan(v[0])),
    FORM(isinf(v[0])),
    FORM(isfinite(v[0])),
    FORM(logical_not(v[0])),
    FORM(pow(v[0], 3)),
    FORM(clone(v[0])),
    FORM(contiguous(v[0])),
    FORM(zeros_like(v[0])),
    FORM(full_like(v[0], 3)),
    FORM(v[0] * ones_like(v[0])),
    FORM(v[0] + zeros_like(v[0])),
    FORM(v[0] * zeros_like(v[0])),
    FORM(dropout(v[0], 0.5)),
    FORM(rand(v[0].shape(), v[0].dtype())),
    FORM(randint(9, v[0].shape(), v[0].dtype())),
    FORM(bernoulli(clamp(nan_to_num(v[0]), 0, 1))),
    FORM(arange(v[0].numel()).reshape(v[0].shape())),
    FORM(linspace(-2, 5, v[0].numel()).reshape(v[0].shape())),
    FORM(randperm(v[0].numel()).reshape(v[0].shape())),
    FORM(v[0] * eye(v[0].size(-2), v[0].size(-1), v[0].dtype())),
    FORM(one_hot(v[0].to(DType::Int64) % 3, 3)),
    FORM(nonzero(v[0])),
    FORM(nan_to_num(v[0], 2)),
    FORM(signbit(v[0])),
    FORM(hardtanh(v[0])),
    FORM(unsigned_zeros(max_pool1d(v[0], 2, {.stride = 1, .padding = 1}))),
    FORM(max_pool2d_with_indices(v[0], 3, {.stride = 2, .padding = 1, .ceil_mode = true}).indices),
    FORM(cummax(v[0], -1).indices),
    FORM(unsigned_zeros(median(v[0], 0).values)),
    FORM(any(v[0] > 1).item<bool>() ? v[0] : logical_not(v[0])),
};
const auto exact_binary_forms = std::array{
    FORM(v[0] + v[1]),
    FORM(v[0] - v[1]),
    FORM(v[0] * v[1]),
    FORM(v[0] / v[1]),
    FORM(v[1] / v[0]),
    FORM(v[0] * v[1] + v[0]),
    FORM(floor_divide(v[0], divisor(v[1]))),
    FORM(v[0] % divisor(v[1])),
    FORM(maximum(v[0], v[1])),
    FORM(minimum(v[0], v[1])),
    FORM(clamp(v[0], v[1], 2)),
    FORM(lerp(v[0], v[1], 0.75)),
    FORM(fmod(v[0], divisor(v[1]))),
    FORM(copysign(v[0], nan_to_num(v[1]))),
    FORM(bitwise_left_shift(v[0], v[1])),
    FORM(bitwise_right_shift(v[0], v[1])),
    FORM(v[0] == v[1]),
    FORM(v[0] != v[1]),
    FORM(v[0] < v[1]),
    FORM(v[0] <= v[1]),
    FORM(v[0] > v[1]),
    FORM(v[0] >= v[1]),
    FORM(isclose(v[0], v[1])),
    FORM(logical_and(v[0], v[1])),
    FORM(logical_or(v[0], v[1])),
    FORM(logical_xor(v[0], v[1])),
    FORM(v[0] & v[1]),
    FORM(v[0] | v[1]),
    FORM(v[0] ^ v[1]),
    FORM(where(v[1] > 0, v[0], v[1])),
    FORM(masked_fill(v[0], v[1] < 1, 7)),
    FORM(masked_select(v[0], v[1] > 0)),
    FORM(clone(v[0]).copy_(v[1])),
    FORM(clone(v[0]).add_(v[1]).mul_(v[0])),
    FORM(clone(v[0]).div_(v[1]).sub_(v[1])),
};
// These round in ways of their own.
const auto rounding_forms = std::array{
    FORM(exp(v[0])),
    FORM(exp2(v[0])),
    FORM(expm1(v[0])),
    FORM(log(v[0])),
    FORM(log2(v[0])),
    FORM(log10(v[0])),
    FORM(log1p(v[0])),
    FORM(sin(v[0])),
    FORM(cos(v[0])),
    FORM(tan(v[0])),
    FORM(tanh(v[0])),
    FORM(sigmoid(v[0])),
    FORM(erf(v[0])),
    FORM(pow(v[0], v[1])),
    FORM(pow(v[0], -1.25)),
    FORM(atan2(v[0], nan_to_num(v[1]))),
    FORM(asinh(v[0])),
    FORM(logaddexp(v[0], v[1])),
    FORM(elu(v[0])),
    FORM(gelu(v[0])),
    FORM(gelu(v[0], Approximate::Tanh)),
    FORM(silu(v[0])),
    FORM(softplus(v[0])),
    FORM(logsigmoid(v[0])),
    FORM(v[0] + randn(v[0].shape(), v[0].dtype())),
    FORM(softmax(v[0], -1)),
    FORM(log_softmax(tame(v[0]), 0)),
    FORM(logsumexp(tame(v[0]), -1)),
    FORM(var(tame(v[0]), -1)),
    FORM(layer_norm(tame(v[0]), {v[0].size(-1)})),
    FORM(norm(tame(v[0]), 3, -1)),
};

class ExactGenerator final : public Generator {
 public:
  using Generator::Generator;

  RandomProgram run() {
    program_.exact = true;
    input(random_shape(between(0, 4)), chance(50));
    for (int64_t i = between(2, 12); i > 0; --i) grow(random_value());
    return finish();
  }

 private:
  Id input(const Shape& wanted, bool is_parameter) override {
    const DType dtype = chance(50) ? usual_ : pick(all_dtypes);
    const int special = pick(std::array{0, 2, 20, 60});
    return add_input(wanted, is_parameter, [&](const Shape& shape) {
      if (is_floating(dtype)) {
        std::vector<double> data(static_cast<std::size_t>(shape.numel()));
        const double unit = chance(50) ? 0.5 : 0.37;
        for (double& x : data) x = chance(special) ? pick(special_reals) : unit * static_cast<double>(between(-20, 20));
        return tensor(data, shape).to(dtype);
      }
      std::vector<int64_t> data(static_cast<std::size_t>(shape.numel()));
      for (int64_t& x : data) x = chance(special) ? pick(special_integers) : between(-3, 3);
      return dtype == DType::Bool ? tensor(data, shape) > 0 : tensor(data, shape).to(dtype);
    });
  }

  bool suits(const Tensor& /*result*/) override { return true; }

  void grow(Id x) {
    const int64_t choice = between(0, rank(x) == 0 ? 10 : 19);
    if (choice < 2) {
      add(pick(exact_unary_forms), {x});
    } else if (choice < 6) {
      const Form form = pick(exact_binary_forms);
      add(form, {x, chance(10) ? x : broadcast_partner(x)});
    } else if (choice < 8) {
      const DType dtype = pick(all_dtypes);
      add(fmt::format("v[0].to({})", dtype), {x}, [=](const Tensors& v) { return v[0].to(dtype); });
    } else if (choice < 10) {
      with_number(x);
    } else if (choice == 10) {
      const Form form = pick(rounding_forms);
      if (!add(form, {x, broadcast_partner(x)})) return;
      program_.values.back().rounds = true;
      seal();
    } else if (choice < 15) {
      rearrange(x);
    } else if (choice < 18) {
      reduce(x);
    } else {
      combine(x);
    }
  }

  void with_number(Id x) {
    const Scalar number = chance(50)   ? Scalar(pick(special_reals))
                          : chance(20) ? Scalar(true)
                                       : Scalar(pick(special_integers));
    using Op = std::pair<const char*, Tensor (*)(const Operand&, const Operand&)>;
    const auto [name, op] = pick(std::to_array<Op>({{"add", warmfuse::add},
                                                    {"sub", sub},
                                                    {"mul", mul},
                                                    {"div", div},
                                                    {"floor_divide", floor_divide},
                                                    {"remainder", remainder},
                                                    {"maximum", maximum},
                                                    {"lt", lt},
                                                    {"eq", eq},
                                                    {"bitwise_and", bitwise_and}}));
    const std::string text =
        is_floating(number.kind()) ? fmt::format("{:#}", number.real()) : std::to_string(number.integer());
    if (chance(70)) {
      add(fmt::format("{}(v[0], {})", name, text), {x},
          [number, op = op](const Tensors& v) { return op(v[0], number); });
    } else {
      add(fmt::format("{}({}, divisor(v[0]))", name, text), {x},
          [number, op = op](const Tensors& v) { return op(number, divisor(v[0])); });
    }
  }

  void reduce(Id x) {
    struct Reduction {
      const char* text;
      Tensor (*apply)(const Tensor& x, const Shape& dims, bool keepdim);
    };
#define REDUCTION(...)                                                                                                 \
  Reduction {                                                                                                          \
    #__VA_ARGS__, [](const Tensor& v, const Shape& dims, [[maybe_unused]] bool keep) -> Tensor { return __VA_ARGS__; } \
  }
    const Reduction reduction = pick(std::array{
        REDUCTION(unsigned_zeros(sum(tame(v), dims, keep))), REDUCTION(unsigned_zeros(sum(tame(v), dims, keep))),
        REDUCTION(unsigned_zeros(mean(tame(v), dims, keep))), REDUCTION(unsigned_zeros(cumsum(tame(v), dims[0]))),
        REDUCTION(unsigned_zeros(amax(v, dims, keep))), REDUCTION(unsigned_zeros(amin(v, dims, keep))),
        REDUCTION(norm(v, infinity, dims, keep)), REDUCTION(norm(v, 0, dims, keep)), REDUCTION(any(v, dims, keep)),
        REDUCTION(all(v, dims, keep)), REDUCTION(argmax(v, dims[0], keep)), REDUCTION(argmin(v, dims[0], keep)),
        REDUCTION(unsigned_zeros(max(v, dims[0], keep).values)), REDUCTION(min(v, dims[0], keep).indices),
        REDUCTION(sort(v, dims[0], keep).values), REDUCTION(argsort(v, dims[0], keep)),
        REDUCTION(topk(v, 2, dims[0], keep).indices)});
#undef REDUCTION
    const Shape dims = random_axes(x);
    const bool keep = chance(60);
    add(fmt::format("{} of v[0], dims = {}, keep = {}", reduction.text, dims, keep), {x},
        [=](const Tensors& v) { return reduction.apply(v[0], dims, keep); });
    if (chance(40)) add(pick(exact_binary_forms), {x, latest()});
  }

  void combine(Id x) {
    const Shape own = shape(x);
    const int64_t axis = random_axis(x);
    const int64_t size = random_size();
    if (chance(60)) {
      if (!fits(own.numel() * size / 8) || !fits(own.back() * size)) return;
      const Form form =
          chance(50)
              ? FORM(unsigned_zeros(matmul(tame(v[0]), tame(v[1].to(v[0].dtype())).t())))
              : FORM(unsigned_zeros(linear(tame(v[0]), tame(v[1].to(v[0].dtype())), tame(v[2].to(v[0].dtype())))));
      add(form, {x, partner({size, own.back()}), partner({size})});
    } else if (size > 0 && fits(own.with(axis, size).numel())) {
      const bool whole_slices = chance(50);
      const Id base = partner(own.with(axis, size));
      add(fmt::format("{}(tame(v[0]), {}, v[1], tame(v[2]))", whole_slices ? "index_add" : "scatter_add", axis),
          {base, index_input(whole_slices ? Shape{own[axis]} : own, size), x}, [=](const Tensors& v) {
            return unsigned_zeros(
                (whole_slices ? index_add : scatter_add)(tame(v[0].to(v[2].dtype())), axis, v[1], tame(v[2])));
          });
    }
  }

  DType usual_ = pick(all_dtypes);
};

}  // namespace

RandomProgram exact_program(std::uint64_t seed, int64_t most_elements) {
  return ExactGenerator(seed, most_elements).run();
}

}  // namespace warmfuse::test
