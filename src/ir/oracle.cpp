#include "ir/oracle.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstring>
#include <numeric>

#include "ir/check.h"
#include "ir/convolution.h"
#include "ir/grouped_matmul.h"
#include "ir/random.h"
#include "ir/scan.h"
#include "support/error.h"

namespace warmfuse::ir {
namespace {

/// A computed node, read by coordinates.
struct Array {
  const Node& node;
  const Elements& elements;

  Bits operator[](const Shape& at) const {
    std::int64_t position = 0;
    for (int axis = 0; axis < at.size(); ++axis) position = (position * node.shape[axis]) + at[axis];
    return elements.at(static_cast<std::size_t>(position));
  }
};

/// A row-major array seen as [outer, length, inner], to work along the lines of its middle axis.
struct Lines {
  /// The axes in [first, last) make up the middle one.
  Lines(const Shape& shape, std::int64_t first, std::int64_t last)
      : length(shape.product(first, last)),
        inner(shape.product(last, shape.size())),
        count(shape.product(0, first) * inner) {}
  Lines(const Shape& shape, std::int64_t axis) : Lines(shape, axis, axis + 1) {}

  std::size_t position(std::int64_t line, std::int64_t k) const {
    return static_cast<std::size_t>((((line / inner * length) + k) * inner) + (line % inner));
  }

  std::int64_t length;
  std::int64_t inner;
  std::int64_t count;
};

/// A running sum: in double for reals, and wrapping for integers.
class Total {
 public:
  explicit Total(DType dtype, double start = 0) : dtype_(dtype), real_(start) {}

  void add(Bits bits) {
    const Scalar value = decode(bits, dtype_);
    real_ += value.real();
    integer_ += static_cast<std::uint64_t>(value.integer());
  }
  Bits bits() const { return encode(is_floating(dtype_) ? Scalar(real_) : Scalar(integer_), dtype_); }

 private:
  DType dtype_;
  double real_;
  std::uint64_t integer_ = 0;
};

std::size_t count_of(const Node& node) { return static_cast<std::size_t>(node.shape.numel()); }

/// `element(position)` for each row-major position of the node.
template <class Element>
Elements by_position(const Node& node, const Element& element) {
  Elements result(count_of(node));
  for (std::size_t position = 0; position < result.size(); ++position) result[position] = element(position);
  return result;
}

/// Moves on to the next coordinates in row-major order.
void step_through(const Shape& shape, Shape& at) {
  for (int axis = at.size() - 1; axis >= 0 && ++at[axis] == shape[axis]; --axis) at[axis] = 0;
}

/// `element(coordinates)` for each element of the node.
template <class Element>
Elements by_coordinates(const Node& node, const Element& element) {
  Elements result(count_of(node));
  Shape at = Shape::filled(node.shape.size(), 0);
  for (Bits& bits : result) {
    bits = element(at);
    step_through(node.shape, at);
  }
  return result;
}

Elements input(const Node& node, const void* first) {
  const std::int64_t size = size_of(node.dtype);
  const Shape strides = node.attrs.as<attr::Strides>().values;
  return by_coordinates(node, [&](const Shape& at) {
    const std::int64_t offset = std::inner_product(at.begin(), at.end(), strides.begin(), std::int64_t{0});
    Bits bits = 0;
    std::memcpy(&bits, static_cast<const std::byte*>(first) + (offset * size), static_cast<std::size_t>(size));
    return bits;
  });
}

Elements elementwise(const Node& node, std::span<const Array> operands) {
  return by_position(node, [&](std::size_t position) {
    std::array<Bits, 3> bits{};
    for (std::size_t i = 0; i < operands.size(); ++i) bits.at(i) = operands[i].elements[position];
    return evaluate_element(node.op, node.dtype, operands.back().node.dtype, std::span(bits).first(operands.size()));
  });
}

Elements permute(const Node& node, const Array& x) {
  const Shape order = node.attrs.as<attr::Order>().values;
  return by_coordinates(node, [&](const Shape& at) {
    Shape from = at;
    for (int axis = 0; axis < at.size(); ++axis) from[order[axis]] = at[axis];
    return x[from];
  });
}

Elements broadcast(const Node& node, const Array& x) {
  return by_coordinates(node, [&](Shape at) {
    for (int axis = 0; axis < at.size(); ++axis) at[axis] = x.node.shape[axis] == 1 ? 0 : at[axis];
    return x[at];
  });
}

Elements slice(const Node& node, const Array& x) {
  const auto taken = node.attrs.as<attr::Slice>();
  return by_coordinates(
      node, [&](const Shape& at) { return x[at.with(taken.axis, taken.start + (at[taken.axis] * taken.step))]; });
}

Elements sum(const Node& node, const Array& x) {
  const auto [first, last] = node.attrs.as<attr::Axes>();
  const Lines lines(x.node.shape, first, last);
  return by_position(node, [&](std::size_t line) {
    Total total(node.dtype);
    for (std::int64_t k = 0; k < lines.length; ++k)
      total.add(x.elements[lines.position(static_cast<std::int64_t>(line), k)]);
    return total.bits();
  });
}

/// Folds with Maximum or Minimum.
Elements extreme(const Node& node, const Array& x, Op choose) {
  const auto [first, last] = node.attrs.as<attr::Axes>();
  const Lines lines(x.node.shape, first, last);
  return by_position(node, [&](std::size_t line) {
    const auto at = [&](std::int64_t k) { return x.elements.at(lines.position(static_cast<std::int64_t>(line), k)); };
    Bits best = at(0);
    for (std::int64_t k = 1; k < lines.length; ++k)
      best = evaluate_element(choose, node.dtype, node.dtype, std::array{best, at(k)});
    return best;
  });
}

Elements concat(const Node& node, std::span<const Array> parts) {
  const std::int64_t axis = node.attrs.as<attr::Axis>().axis;
  Elements result;
  for (std::int64_t outer = 0; outer < node.shape.product(0, axis); ++outer) {
    for (const Array& part : parts) {
      const std::int64_t run = part.node.shape.product(axis, node.shape.size());
      result.insert(result.end(), part.elements.begin() + (outer * run), part.elements.begin() + ((outer + 1) * run));
    }
  }
  return result;
}

Elements put(const Node& node, const Array& base, const Array& part) {
  const std::int64_t axis = node.attrs.as<attr::Put>().axis;
  return by_coordinates(node, [&](const Shape& at) {
    const std::int64_t within = at[axis] - node.attrs.as<attr::Put>().start;
    return within >= 0 && within < part.node.shape[axis] ? part[at.with(axis, within)] : base[at];
  });
}

/// An index that generated code would trust.
std::int64_t trusted_index(const Node& node, Bits bits, std::int64_t bound) {
  const auto index = static_cast<std::int64_t>(bits);
  if (index < 0 || index >= bound) {
    internal_error("oracle: {} got the unchecked index {} for size {}", info(node.op).name, index, bound);
  }
  return index;
}

Elements gather(const Node& node, const Array& x, const Array& index) {
  const std::int64_t axis = node.attrs.as<attr::Axis>().axis;
  return by_coordinates(
      node, [&](const Shape& at) { return x[at.with(axis, trusted_index(node, index[at], x.node.shape[axis]))]; });
}

Elements scatter_add(const Node& node, const Array& base, const Array& index, const Array& source) {
  const Lines to(node.shape, node.attrs.as<attr::Axis>().axis);
  const Lines from(source.node.shape, node.attrs.as<attr::Axis>().axis);
  std::vector<Total> totals(count_of(node), Total(node.dtype, -0.0));  // Adding to it keeps the sign of a zero.
  for (std::size_t position = 0; position < totals.size(); ++position) totals[position].add(base.elements[position]);
  for (std::int64_t line = 0; line < from.count; ++line) {
    for (std::int64_t k = 0; k < from.length; ++k) {
      const std::size_t position = from.position(line, k);
      const std::int64_t target = trusted_index(node, index.elements[position], to.length);
      totals[to.position(line, target)].add(source.elements[position]);
    }
  }
  return by_position(node, [&](std::size_t position) { return totals[position].bits(); });
}

std::vector<double> reals_of(const Array& x) {
  std::vector<double> reals(x.elements.size());
  std::ranges::transform(x.elements, reals.begin(), [&](Bits bits) { return decode(bits, x.node.dtype).real(); });
  return reals;
}

Elements matmul(const Node& node, const Array& a, const Array& b) {
  const auto rows = static_cast<std::size_t>(node.shape[node.shape.size() - 2]);
  const auto columns = static_cast<std::size_t>(node.shape.back());
  const auto depth = static_cast<std::size_t>(a.node.shape.back());
  const std::vector<double> left = reals_of(a);
  const std::vector<double> right = reals_of(b);
  return by_position(node, [&](std::size_t position) {
    const std::size_t row = position / columns;  // Counted across batches.
    const std::size_t column_start = (row / rows * depth * columns) + (position % columns);
    double total = 0;
    for (std::size_t k = 0; k < depth; ++k) total += left[(row * depth) + k] * right[column_start + (k * columns)];
    return encode(total, node.dtype);
  });
}

Elements grouped_matmul(const Node& node, const Array& a, const Array& b, const Array& ends) {
  const GroupedSizes sizes = GroupedSizes::of(a.node.shape, b.node.shape, ends.node.shape);
  const std::vector<double> left = reals_of(a);
  const std::vector<double> right = reals_of(b);
  // Here rows, groups and matrices are counted across batches.
  const auto end_of = [&](std::int64_t group) {
    return std::clamp<std::int64_t>(static_cast<std::int64_t>(ends.elements[group]), 0, sizes.extent());
  };
  const auto dot = [&](std::int64_t row, std::int64_t matrix, std::int64_t column, std::int64_t from, std::int64_t to) {
    double total = 0;
    for (std::int64_t k = from; k < to; ++k)
      total += left[(row * sizes.depth) + k] * right[(((matrix * sizes.depth) + k) * sizes.columns) + column];
    return encode(total, node.dtype);
  };
  return by_position(node, [&](std::size_t position) {
    const std::int64_t column = static_cast<std::int64_t>(position) % sizes.columns;
    const std::int64_t row = static_cast<std::int64_t>(position) / sizes.columns;
    const std::int64_t matrix = row / sizes.rows;
    if (!sizes.by_rows) {
      const std::int64_t batch = matrix / sizes.groups;
      const std::int64_t start = matrix % sizes.groups == 0 ? 0 : end_of(matrix - 1);
      return dot((batch * sizes.rows) + (row % sizes.rows), batch, column, start, end_of(matrix));
    }
    for (std::int64_t group = matrix * sizes.groups; group < (matrix + 1) * sizes.groups; ++group) {
      if (row % sizes.rows < end_of(group)) return dot(row, group, column, 0, sizes.depth);
    }
    return encode(0.0, node.dtype);
  });
}

Elements convolution(const Node& node, const Array& a, const Array& b) {
  const ConvolutionSizes sizes = ConvolutionSizes::of(node, a.node.shape, b.node.shape);
  const std::vector<double> first = reals_of(a);
  const std::vector<double> second = reals_of(b);
  std::vector<double> totals(count_of(node));
  const std::int64_t taps = sizes.taps();
  const Shape kernel = sizes.kernel();
  Shape at = Shape::filled(sizes.output.size(), 0);
  for (std::int64_t y = 0; y < sizes.output.numel(); ++y, step_through(sizes.output, at)) {
    Shape tap = Shape::filled(sizes.axes(), 0);
    for (std::int64_t t = 0; t < taps; ++t, step_through(kernel, tap)) {
      std::int64_t pixel = at[0];
      bool inside = true;
      for (int axis = 0; axis < sizes.axes() && inside; ++axis) {
        const std::int64_t position = sizes.position(axis, at[axis + 1], tap[axis]);
        inside = position >= 0 && position < sizes.image[axis + 1];
        pixel = (pixel * sizes.image[axis + 1]) + position;
      }
      for (std::int64_t c = 0; c < sizes.group_inputs() && inside; ++c) {
        const std::int64_t group = at.back() / sizes.group_outputs();
        const std::int64_t x = (pixel * sizes.image.back()) + (group * sizes.group_inputs()) + c;
        const std::int64_t w = (((at.back() * sizes.group_inputs()) + c) * taps) + t;
        if (node.op == Op::Convolution) totals[y] += first[x] * second[w];
        if (node.op == Op::ConvolutionImage) totals[x] += first[y] * second[w];
        if (node.op == Op::ConvolutionWeight) totals[w] += first[x] * second[y];
      }
    }
  }
  return by_position(node, [&](std::size_t position) { return encode(totals[position], node.dtype); });
}

Elements cumsum(const Node& node, const Array& x) {
  const Lines lines(node.shape, node.attrs.as<attr::Axis>().axis);
  Elements result(count_of(node));
  for (std::int64_t line = 0; line < lines.count; ++line) {
    Total total(node.dtype);
    for (std::int64_t k = 0; k < lines.length; ++k) {
      total.add(x.elements[lines.position(line, k)]);
      result[lines.position(line, k)] = total.bits();
    }
  }
  return result;
}

bool sorts_before(Scalar a, Scalar b) {
  if (!is_floating(a.kind())) return a.integer() < b.integer();
  return !std::isnan(a.real()) && (std::isnan(b.real()) || a.real() < b.real());
}

Elements argsort(const Node& node, const Array& x) {
  const Lines lines(node.shape, node.attrs.as<attr::Sort>().axis);
  const bool descending = node.attrs.as<attr::Sort>().descending;
  Elements result(count_of(node));
  std::vector<std::int64_t> order(static_cast<std::size_t>(lines.length));
  for (std::int64_t line = 0; line < lines.count; ++line) {
    const auto key = [&](std::int64_t k) { return decode(x.elements[lines.position(line, k)], x.node.dtype); };
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, [&](std::int64_t i, std::int64_t j) {
      return descending ? sorts_before(key(j), key(i)) : sorts_before(key(i), key(j));
    });
    std::int64_t k = 0;
    for (const std::int64_t index : order) result[lines.position(line, k++)] = static_cast<Bits>(index);
  }
  return result;
}

Elements check(const Node& node, const Array& x) {
  for (const Bits bits : x.elements) check_element(node.attrs.as<attr::Check>(), static_cast<std::int64_t>(bits));
  return x.elements;
}

/// Any node but an Input.
Elements evaluate_node(const Node& node, std::span<const Array> in, std::span<const Bits> scalars) {
  if (kind(node.op) == OpKind::Elementwise) return elementwise(node, in);
  const auto slot = [&] { return scalars[static_cast<std::size_t>(node.attrs.as<attr::Slot>().index)]; };
  switch (node.op) {
    case Op::Scalar: return by_position(node, [&](std::size_t) { return slot(); });
    case Op::Constant: return by_position(node, [&](std::size_t) { return node.attrs.as<attr::Constant>().bits; });
    case Op::Iota: return by_position(node, [](std::size_t position) { return position; });
    case Op::Random:
      return by_position(node,
                         [&](std::size_t position) { return encode(random_uniform(slot(), position), node.dtype); });
    case Op::Alias:
    case Op::Replicate:
    case Op::TableRows:
    case Op::Graft:
    case Op::Reshape: return in[0].elements;
    case Op::AllReduce:
    case Op::AllGather:
    case Op::ReduceScatter:
    case Op::FromRoot:
    case Op::Send:
    case Op::Receive:
      if (node.attrs.as<attr::Ranks>().size > 1) fail("{}: the oracle cannot reach other ranks", info(node.op).name);
      return in[0].elements;
    case Op::Permute: return permute(node, in[0]);
    case Op::Broadcast: return broadcast(node, in[0]);
    case Op::Slice: return slice(node, in[0]);
    case Op::Sum: return sum(node, in[0]);
    case Op::Max: return extreme(node, in[0], Op::Maximum);
    case Op::Min: return extreme(node, in[0], Op::Minimum);
    case Op::Concat: return concat(node, in);
    case Op::Put: return put(node, in[0], in[1]);
    case Op::Gather: return gather(node, in[0], in[1]);
    case Op::ScatterAdd: return scatter_add(node, in[0], in[1], in[2]);
    case Op::Matmul: return matmul(node, in[0], in[1]);
    case Op::GroupedMatmul: return grouped_matmul(node, in[0], in[1], in[2]);
    case Op::Convolution:
    case Op::ConvolutionImage:
    case Op::ConvolutionWeight: return convolution(node, in[0], in[1]);
    case Op::Cumsum: return cumsum(node, in[0]);
    case Op::Argsort: return argsort(node, in[0]);
    case Op::Check: return check(node, in[0]);
    default: internal_error("oracle: cannot evaluate {}", info(node.op).name);
  }
}

using InputOf = FunctionRef<Elements(const Node& node, std::size_t position)>;
PerNode<Elements> evaluate_program(const Program& program, InputOf input_of, std::span<const Bits> scalars);

/// Takes the turns one after another, and sets the values of the scan's results.
void run_scan(const Program& program, const ScanUse& use, PerNode<Elements>& values) {
  const Node& scan = program[use.scan];
  const Body& body = *scan.body;
  const auto [turns, reverse] = scan.attrs.as<attr::Scan>();
  std::vector<Elements> carries;
  carries.reserve(body.carried);
  for (std::size_t i = 0; i < body.carried; ++i) carries.push_back(values[scan.inputs[i]]);
  for (const Id result : use.results) values[result].resize(count_of(program[result]));

  for (std::int64_t turn = 0; turn < turns; ++turn) {
    const std::int64_t row = reverse ? turns - 1 - turn : turn;
    const auto input_of = [&](const Node& input, std::size_t i) {
      if (body.feed(i) != Feed::Scanned) return i < body.carried ? carries[i] : values[scan.inputs[i]];
      const auto first = values[scan.inputs[i]].begin() + row * input.shape.numel();
      return Elements(first, first + input.shape.numel());
    };
    const PerNode<Elements> inner = evaluate_program(body.program, input_of, {});
    for (std::size_t i = 0; i < body.carried; ++i) carries[i] = inner[body.program.outputs[i]];
    for (const Id result : use.results) {
      const Node& node = program[result];
      if (node.op == Op::ScanCarry) values[result] = carries[number_of(node)];
      if (node.op == Op::ScanStack)
        std::ranges::copy(inner[number_of(node)], values[result].begin() + row * node.shape[1]);
    }
  }
  values[use.scan] = {0};
}

PerNode<Elements> evaluate_program(const Program& program, InputOf input_of, std::span<const Bits> scalars) {
  PerNode<Elements> values(program.size());
  std::size_t next_input = 0;
  const std::vector<ScanUse> scans = scans_of(program);
  auto next_scan = scans.begin();
  for (Id id = 0; id < program.size(); ++id) {
    const Node& node = program[id];
    if (node.op == Op::Scan) run_scan(program, *next_scan++, values);
    if (node.op == Op::Scan || has(node.op, OfScan)) continue;
    std::vector<Array> operands;
    operands.reserve(node.inputs.size());
    for (const Id operand : node.inputs) operands.push_back({.node = program[operand], .elements = values[operand]});
    values[id] = node.op == Op::Input ? input_of(node, next_input++) : evaluate_node(node, operands, scalars);
  }
  return values;
}

}  // namespace

PerNode<Elements> evaluate(const Program& program, std::span<const void* const> inputs, std::span<const Bits> scalars) {
  return evaluate_program(program, [&](const Node& node, std::size_t i) { return input(node, inputs[i]); }, scalars);
}

}  // namespace warmfuse::ir
