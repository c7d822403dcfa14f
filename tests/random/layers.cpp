// The larger ops of smooth programs: those on images, grouped products, recurrences and vocabulary heads.

#include <cmath>

#include "random/generator.h"

namespace warmfuse::test {

using std::int64_t;

namespace {

// These take an image of [N, C, H, W], and two vectors of C.
const auto image_forms = std::array{
    FORM(batch_norm(v[0], {}, {}, {.weight = v[1], .bias = v[2], .training = true, .eps = 0.5})),
    FORM(silu(batch_norm(v[0], {}, {}, {.weight = v[1], .bias = v[2], .training = true, .eps = 0.5}))),
    FORM(batch_norm(v[0], v[1].detach(), sigmoid(v[2].detach()), {.eps = 0.5})),
    FORM(group_norm(v[0], v[0].size(1) % 2 == 0 ? 2 : 1, v[1], v[2], 0.5)),
    FORM(avg_pool2d(v[0], 2, {.stride = 1, .padding = 1, .count_include_pad = false})),
    FORM(avg_pool2d(v[0], 3, {.stride = 2, .padding = 1, .ceil_mode = true})),
    FORM(adaptive_avg_pool2d(v[0], {2, 3})),
    FORM(interpolate(v[0], {.size = {5, 3}, .mode = InterpolateMode::Bilinear})),
    FORM(interpolate(v[0], {.scale_factor = {1.5}, .mode = InterpolateMode::Bicubic, .align_corners = true})),
    FORM(fold(unfold(v[0], 2, {.padding = 1}), {v[0].size(2), v[0].size(3)}, 2, {.padding = 1})),
};

double scale_for(int64_t terms) { return 1 / std::sqrt(static_cast<double>(std::max<int64_t>(terms, 1))); }

}  // namespace

/// One or two convolutions, each perhaps with a norm or a pool. `x` is replaced if it is no image.
void Generator::convolve(Id x) {
  if (rank(x) < 3 || result(x).numel() == 0) {
    const int64_t channels = pick(std::array{1, 2, 3, 4, 4, 6, 8, 17, 32});
    x = partner({between(1, 2), channels, between(2, 7), between(2, 7)});
  }
  const Shape own = shape(x);
  const int axes = own.size() - 2;
  const int64_t groups = chance(25) ? own[1] : own[1] % 2 == 0 && chance(30) ? 2 : 1;
  const int64_t outputs = groups * (groups > 2 ? between(1, 2) : chance(30) ? own[1] : between(1, 9));
  const bool is_transposed = chance(25);
  const bool is_usual = chance(40);
  Shape kernel = is_transposed ? Shape{own[1], outputs / groups} : Shape{outputs, own[1] / groups};
  Shape stride;
  Shape padding;
  Shape dilation;
  for (int axis = 0; axis < axes; ++axis) {
    kernel.push_back(is_usual ? 3 : between(1, 3));
    stride.push_back(is_usual ? 1 : between(1, 3));
    padding.push_back(is_usual ? 1 : between(0, 2));
    dilation.push_back(is_usual ? 1 : between(1, 2));
  }
  const int64_t terms = kernel.numel() / outputs;
  if (!fits(kernel.numel() / 4) || !fits(own.numel() / own[1] * outputs * terms / 64)) return;

  const double scale = scale_for(terms);
  const auto apply = [=](const Tensors& v) {
    if (is_transposed) {
      return std::array{conv_transpose1d, conv_transpose2d, conv_transpose3d}.at(axes - 1)(
          v[0], v[1] * scale, v[2], {.stride = stride, .padding = padding, .groups = groups, .dilation = dilation});
    }
    return std::array{conv1d, conv2d, conv3d}.at(axes - 1)(
        v[0], v[1] * scale, v[2], {.stride = stride, .padding = Dims(padding), .dilation = dilation, .groups = groups});
  };
  if (!add(fmt::format("conv{}{}d(v[0], v[1] * {:.3}, v[2], stride = {}, padding = {}, dilation = {}, groups = {})",
                       is_transposed ? "_transpose" : "", axes, scale, stride, padding, dilation, groups),
           {x, partner(kernel), partner({outputs})}, apply)) {
    return;
  }
  if (const Id image = latest(); axes == 2 && chance(60)) {
    const Form form = pick(image_forms);
    add(form, {image, partner({outputs}), partner({outputs})});
  }
  if (rank(latest()) == own.size() && chance(35)) convolve(latest());
}

/// `grouped_mm`, with the rows, the columns or the depth of a matrix cut into groups.
void Generator::multiply_groups(Id x) {
  if (rank(x) != 2) x = partner({between(1, 40), between(1, 9)});
  const int64_t rows = shape(x)[0];
  const int64_t depth = shape(x)[1];
  const int64_t groups = between(1, 4);
  const int64_t columns = between(1, 20);
  if (!fits(groups * std::max(rows, depth) * columns)) return;
  const int64_t choice = between(0, 2);
  const Id ends = index_input({groups}, (choice == 0 ? rows : depth) + 1);
  if (choice == 0) {
    add(FORM(grouped_mm(v[0] * 0.25, v[1], sort(v[2]).values)), {x, partner({groups, depth, columns}), ends});
  } else if (choice == 1) {
    add(FORM(grouped_mm(v[1], v[0] * 0.25, sort(v[2]).values)), {x, partner({groups, columns, rows}), ends});
  } else {
    add(FORM(grouped_mm(v[0] * 0.25, v[1], sort(v[2]).values)), {x, partner({depth, columns}), ends});
  }
}

/// A scan over the first dimension. The oracle gets the plain loop.
void Generator::recur(Id x) {
  const Shape own = shape(x);
  if (own.size() < 2 || own[0] == 0 || own[0] > 9 || !fits(own.back() * own.back())) return;
  const double scale = scale_for(own.back());
  const bool reverse = chance(30);
  const bool gives_carry = chance(30);
  const auto turn_by = [=](const Tensor& weight) {
    return [=](const Tensor& state, const Tensor& row) {
      return std::pair(tanh(matmul(state, weight) * scale + row), state * row);
    };
  };
  const auto by_scan = [=](const Tensors& v) {
    const auto [carry, rows] = scan(turn_by(v[2]), v[1], v[0], {.reverse = reverse});
    return gives_carry ? carry : rows;
  };
  const auto by_loop = [=](const Tensors& v) {
    Tensor carry = v[1];
    Tensors rows(own[0]);
    for (int64_t i = 0; i < own[0]; ++i) {
      const int64_t at = reverse ? own[0] - 1 - i : i;
      std::tie(carry, rows[at]) = turn_by(v[2])(carry, v[0][at]);
    }
    return gives_carry ? carry : stack(rows);
  };
  add_with_stand_in(
      fmt::format("the {} of a scan of v[0] from v[1] by v[2], reverse = {}", gives_carry ? "carry" : "stack", reverse),
      {x, partner(own.erased(0)), partner({own.back(), own.back()})}, by_scan, by_loop);
}

/// The loss of a layer that has several times as many classes as features, with some labels ignored.
void Generator::classify(Id x) {
  if (rank(x) != 2 || shape(x)[1] > 9 || result(x).numel() == 0) x = partner({between(2, 40), between(1, 6)});
  const Shape own = shape(x);
  const int64_t classes = (4 * own[1]) + between(0, 20);
  if (!fits(own[0] * classes)) return;
  const Form form = pick(std::array{
      FORM(cross_entropy(linear(v[0], v[1], v[2]), v[3])),
      FORM(cross_entropy(linear(v[0], v[1]), v[3] % 2 * v[3], {.ignore_index = 0, .reduction = Reduction::Sum}) / 16),
      FORM(cross_entropy(linear(v[0], v[1], v[2]), v[3] % 2 * v[3], {.ignore_index = 0, .reduction = Reduction::None})),
      FORM(linear_cross_entropy(v[0], v[1], v[3], {.linear_bias = v[2], .label_smoothing = 0.25})),
      FORM(gather(log_softmax(linear(v[0], v[1]), 1), 1, v[3].unsqueeze(1))),
  });
  add(form, {x, partner({classes, own[1]}), partner({classes}), index_input({own[0]}, classes)});
}

}  // namespace warmfuse::test
