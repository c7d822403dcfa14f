#include "onnx/operator.h"

#include <algorithm>
#include <limits>
#include <unordered_map>

#include "support/text.h"

namespace warmfuse::onnx {
namespace {

/// The one element of an attribute's `list`; null if the node has no such attribute.
template <class T>
const T* only_element(const Node& node, std::string_view name, std::vector<T> Attribute::* list) {
  const Attribute* const attribute = node.attribute(name);
  if (attribute == nullptr) return nullptr;
  if ((attribute->*list).size() != 1) fail("its attribute {} is of the wrong type", name);
  return (attribute->*list).data();
}

/// What follows `word` in a list of words with `separator` between them, up to the next.
std::optional<std::string_view> rest_of_word(std::string_view words, char separator, std::string_view word) {
  while (!words.empty()) {
    const std::string_view entry = words.substr(0, words.find(separator));
    if (entry.substr(0, entry.find('=')) == word) return entry.substr(std::min(entry.size(), word.size() + 1));
    words.remove_prefix(std::min(words.size(), entry.size() + 1));
  }
  return std::nullopt;
}

}  // namespace

const Value& Call::value(std::size_t input) const {
  if (!has(input)) fail("its input {} is missing", input);
  return run.slots[node.inputs[input]];
}

Values Call::values(std::size_t first) const {
  Values all;
  for (std::size_t i = first; i < size(); ++i) all.push_back(value(i));
  return all;
}

Tensor Call::operator[](std::size_t input) const { return value(input).tensor(); }

Tensor Call::optional(std::size_t input) const { return has(input) ? value(input).tensor() : Tensor(); }

Tensor Call::wide(std::size_t input) const {
  const Tensor x = value(input).tensor();
  return is_floating(x.dtype()) ? x.to(promote_types(x.dtype(), DType::Float32)) : x;
}

std::int64_t Call::integer(std::string_view name, std::optional<std::int64_t> otherwise) const {
  if (const std::int64_t* const given = only_element(node, name, &Attribute::integers)) return *given;
  if (!otherwise) fail("its attribute {} is missing", name);
  return *otherwise;
}

double Call::real(std::string_view name, double otherwise) const {
  const double* const given = only_element(node, name, &Attribute::reals);
  return given == nullptr ? otherwise : *given;
}

std::string_view Call::text(std::string_view name, std::string_view otherwise) const {
  const std::string* const given = only_element(node, name, &Attribute::texts);
  return given == nullptr ? otherwise : *given;
}

Integers Call::integers(std::string_view name, const Integers& otherwise) const {
  const Attribute* const attribute = node.attribute(name);
  if (attribute == nullptr) return otherwise;
  if (attribute->kind != Attribute::Kind::IntegerList) fail("its attribute {} is of the wrong type", name);
  return attribute->integers;
}

DType Call::dtype(std::string_view name, std::optional<DType> otherwise) const {
  const std::int64_t code = integer(name, otherwise ? std::optional(code_of(*otherwise)) : std::nullopt);
  if (!dtype_of_code(code)) fail("its {} is {}, which warmfuse lacks", name, name_of_code(code));
  return dtype_of_code(code).value();
}

const Graph& Call::graph(std::string_view name) const {
  const Attribute* const attribute = node.attribute(name);
  if (attribute == nullptr || !attribute->graph) fail("its graph {} is missing", name);
  return *attribute->graph;
}

std::int64_t Call::axis(std::int64_t rank, std::optional<std::int64_t> otherwise) const {
  return axis_among(integer("axis", otherwise), rank);
}

Integers Call::list(std::string_view name, std::size_t input) const {
  return has(input) ? value(input).integers() : integers(name);
}

std::int64_t axis_among(std::int64_t axis, std::int64_t rank) {
  if (axis < -rank || axis >= rank) fail("the axis {} is out of range for {} dimensions", axis, rank);
  return axis < 0 ? axis + rank : axis;
}

Shape axes_among(const Integers& axes, std::int64_t rank) {
  Shape result;
  for (const std::int64_t given : axes) {
    const std::int64_t axis = axis_among(given, rank);
    if (std::ranges::count(result, axis) > 0) fail("the axis {} is given twice", given);
    result.push_back(axis);
  }
  return result;
}

Dims axes_from(std::int64_t first, int rank) {
  Dims axes;
  for (std::int64_t axis = first; axis < rank; ++axis) axes.push_back(axis);
  return axes;
}

void require_rank(std::string_view what, const Shape& x, int least, int most) {
  if (x.size() >= least && x.size() <= most) return;
  if (least == most) fail("{} is {}, and must have {} dimensions", what, x, least);
  fail("{} is {}, and must have {} to {} dimensions", what, x, least, most);
}

Scalar extreme_of(DType dtype, bool greatest) {
  if (is_floating(dtype)) return (greatest ? 1 : -1) * std::numeric_limits<double>::infinity();
  if (dtype == DType::Bool) return greatest;
  return greatest ? iinfo(dtype).max : iinfo(dtype).min;
}

Tensor along_axis(const Tensor& list, std::int64_t axis, int rank) {
  return list.reshape(Shape::filled(rank, 1).with(axis, list.numel()));
}

Tensor padded_axis(const Tensor& x, std::int64_t axis, std::int64_t before, std::int64_t after, Scalar filling) {
  Integers widths(2 * (x.dim() - axis - 1), 0);
  widths.insert(widths.end(), {before, after});
  return before == 0 && after == 0 ? x : pad(x, widths, filling);
}

Outputs::Outputs(const Tensor& one) : Outputs(Value(one)) {}

Outputs::Outputs(Value one) { values.push_back(std::move(one)); }

Outputs::Outputs(std::initializer_list<Value> several) : values(several) {}

Outputs::Outputs(Values several) : values(std::move(several)) {}

Outputs::~Outputs() = default;

const Operator* operator_named(std::string_view type) {
  static const auto all = [] {
    std::unordered_map<std::string_view, const Operator*> table;
    for (const auto part : {elementwise_operators(), layout_operators(), indexing_operators(), reduction_operators(),
                            layer_operators(), softmax_operators(), attention_operators(), window_operators(),
                            resize_operators(), recurrent_operators(), control_operators()}) {
      for (const Operator& op : part) table.emplace(op.type, &op);
    }
    return table;
  }();
  const auto found = all.find(type);
  return found == all.end() ? nullptr : found->second;
}

void bind_operator(Node& node, std::set<std::string>& lacking) {
  node.op = operator_named(node.type);
  if (node.op == nullptr) {
    lacking.insert(excerpt(node.type));
    return;
  }
  if (node.type == "Scan" && node.opset < 9) lacking.insert("the Scan of opset 8");
  if (node.opset < oldest_opset || node.opset > newest_opset)
    lacking.insert(fmt::format("opset {} (it has {} to {})", node.opset, oldest_opset, newest_opset));
  for (const Attribute& attribute : node.attributes) {
    const std::optional<std::string_view> texts = rest_of_word(node.op->attributes, ' ', attribute.name);
    if (!texts) {
      lacking.insert(fmt::format("{} with {}", node.type, excerpt(attribute.name)));
      continue;
    }
    for (const std::string& text : attribute.texts) {
      if (!texts->empty() && !rest_of_word(*texts, '|', text))
        lacking.insert(fmt::format("{} with {} {}", node.type, attribute.name, excerpt(text)));
    }
    if (attribute.name != "to" && attribute.name != "dtype" && attribute.name != "softmax_precision") continue;
    for (const std::int64_t code : attribute.integers) {
      if (!dtype_of_code(code)) lacking.insert("the type " + name_of_code(code));
    }
  }
}

}  // namespace warmfuse::onnx
