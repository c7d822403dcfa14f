#include "ir/layout.h"

#include <cstdlib>

namespace warmfuse::ir {

Shape dense_strides(const Shape& shape) {
  Shape strides = shape;
  std::int64_t step = 1;
  for (int i = shape.size() - 1; i >= 0; --i) {
    strides[i] = shape[i] == 1 ? 0 : step;
    step *= shape[i];
  }
  return strides;
}

Shape normalised_strides(const Shape& shape, Shape strides) {
  for (int i = 0; i < shape.size(); ++i) {
    if (shape[i] == 1) strides[i] = 0;
  }
  return strides;
}

bool is_dense(const Shape& shape, const Shape& strides) {
  return shape.numel() == 0 || normalised_strides(shape, strides) == dense_strides(shape);
}

Shape permuted(const Shape& values, const Shape& order) {
  Shape result;
  for (const std::int64_t axis : order) result.push_back(values[axis]);
  return result;
}

Shape inverse_permutation(const Shape& order) {
  Shape inverse = order;
  for (int i = 0; i < order.size(); ++i) inverse[order[i]] = i;
  return inverse;
}

std::int64_t Runs::stride_at(std::int64_t elements) const {
  std::int64_t inner = 1;
  for (int i = sizes.size() - 1; i >= 0; --i) {
    if (elements < inner * sizes[i]) return strides[i] * (elements / inner);
    inner *= sizes[i];
  }
  return 0;
}

Reach reach_of(const Shape& shape, const Shape& strides) {
  if (shape.numel() == 0) return {};
  Reach reach{.after = 1};
  for (int axis = 0; axis < shape.size(); ++axis) {
    (strides[axis] < 0 ? reach.before : reach.after) += (shape[axis] - 1) * std::abs(strides[axis]);
  }
  return reach;
}

Runs collapse(const Shape& shape, const Shape& strides) {
  Runs runs;
  for (int i = 0; i < shape.size(); ++i) {
    if (shape[i] == 1) continue;
    const int last = runs.sizes.size() - 1;
    if (last >= 0 && runs.strides[last] == strides[i] * shape[i]) {
      runs.sizes[last] *= shape[i];
      runs.strides[last] = strides[i];
    } else {
      runs.sizes.push_back(shape[i]);
      runs.strides.push_back(strides[i]);
    }
  }
  return runs;
}

std::optional<Shape> restride(const Shape& from, const Shape& strides, const Shape& to) {
  if (to.numel() == 0) return dense_strides(to);
  const Runs runs = collapse(from, strides);
  Shape result = Shape::filled(to.size(), 0);
  int run = runs.sizes.size() - 1;
  std::int64_t taken = 1;  // How much of the current run the later dimensions cover.
  for (int i = to.size() - 1; i >= 0; --i) {
    if (to[i] == 1) continue;
    if (runs.sizes[run] % (taken * to[i]) != 0) return std::nullopt;
    result[i] = runs.strides[run] * taken;
    taken *= to[i];
    if (taken == runs.sizes[run]) {
      --run;
      taken = 1;
    }
  }
  return result;
}

std::optional<Layout> layout_of(const Program& program, Id id, const PerNode<Layout>& layouts) {
  const Node& node = program[id];
  if (node.op == Op::Input)
    return Layout{.base = id, .strides = normalised_strides(node.shape, node.attrs.as<attr::Strides>().values)};
  if (has(node.op, Uniform)) {
    return Layout{.base = id, .strides = Shape::filled(node.shape.size(), 0)};
  }
  if (kind(node.op) != OpKind::View) return Layout{.base = id, .strides = dense_strides(node.shape)};

  Layout layout = layouts[node.inputs[0]];  // Broadcast and Alias keep it: stretched dimensions have stride 0 already.
  if (node.op == Op::Reshape) {
    const std::optional<Shape> strides = restride(program[node.inputs[0]].shape, layout.strides, node.shape);
    if (!strides) return std::nullopt;
    layout.strides = *strides;
  } else if (node.op == Op::Permute) {
    layout.strides = permuted(layout.strides, node.attrs.as<attr::Order>().values);
  } else if (node.op == Op::Slice) {
    const auto [axis, start, step] = node.attrs.as<attr::Slice>();
    layout.offset += start * layout.strides[axis];
    layout.strides[axis] = node.shape[axis] == 1 ? 0 : layout.strides[axis] * step;
  }
  return layout;
}

}  // namespace warmfuse::ir
