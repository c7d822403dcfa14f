#include "onnx/translate.h"

#include <algorithm>
#include <unordered_map>

#include "ir/convolution.h"
#include "support/error.h"

namespace warmfuse::onnx {
namespace {

Attribute integer_named(std::string name, std::int64_t number) {
  return {.name = std::move(name), .integers = {number}};
}

Attribute list_named(std::string name, Integers numbers) {
  return {.name = std::move(name), .kind = Attribute::Kind::IntegerList, .integers = std::move(numbers)};
}

[[noreturn]] void refuse_primitive(ir::Op op) {
  if (op == ir::Op::Random) fail("the function draws random numbers, as dropout does; call eval() on its modules");
  fail("the function uses the op {}, which has no translation to ONNX", info(op).name);
}

/// Empty if ONNX has no one operator for it.
std::string_view operator_for(ir::Op op, DType operand) {
  using enum ir::Op;
  const bool is_bool = operand == DType::Bool;
  switch (op) {
    case Copy: return "Identity";
    case Neg: return operand == DType::UInt8 ? "" : "Neg";
    case Abs: return "Abs";
    case Floor: return "Floor";
    case Round: return "Round";
    case Sqrt: return "Sqrt";
    case Exp: return "Exp";
    case Log: return "Log";
    case Sin: return "Sin";
    case Cos: return "Cos";
    case Tanh: return "Tanh";
    case Sigmoid: return "Sigmoid";
    case Erf: return "Erf";
    case Add: return "Add";
    case Sub: return "Sub";
    case Mul: return "Mul";
    case Div: return "Div";
    case Pow: return "Pow";
    case Maximum: return "Max";
    case Minimum: return "Min";
    case Equal: return "Equal";
    case And: return is_bool ? "And" : "BitwiseAnd";
    case Or: return is_bool ? "Or" : "BitwiseOr";
    case Xor: return is_bool ? "Xor" : "BitwiseXor";
    case Less: return is_bool ? "" : "Less";
    case LessEqual: return is_bool ? "" : "LessOrEqual";
    case Select: return is_bool ? "" : "Where";  // ONNX Runtime has none for bool.
    case Remainder: return is_floating(operand) ? "" : "Mod";
    default: return "";
  }
}

}  // namespace

Slot Translator::add(std::string type, std::vector<Slot> inputs, std::vector<Attribute> attributes) {
  graph_.nodes.push_back({.type = std::move(type),
                          .inputs = std::move(inputs),
                          .outputs = {contents_.slots},
                          .attributes = std::move(attributes)});
  return contents_.slots++;
}

void Translator::add_output(Slot value, DType dtype, const Shape& shape, std::string name) {
  graph_.outputs.push_back({.slot = add("Identity", {value}), .name = std::move(name), .dtype = dtype, .shape = shape});
}

Slot Translator::constant(const Value& value) {
  std::vector<Bits> key = value.known()->elements;
  key.insert(key.end(), {static_cast<Bits>(value.dtype()), static_cast<Bits>(value.dim())});
  const auto [entry, is_new] = constants_.try_emplace(std::move(key), contents_.slots);
  if (is_new) contents_.stored.push_back({.slot = contents_.slots++, .value = value});
  return entry->second;
}

Slot Translator::list(const Shape& numbers) { return constant(Value::list({numbers.begin(), numbers.end()})); }

Slot Translator::whole(const Held& value, const Shape& shape) {
  return value.shape == shape ? value.slot : add("Expand", {value.slot, list(shape)});
}

Slot Translator::reshape_to(Slot x, const Shape& shape) {
  return add("Reshape", {x, list(shape)}, {integer_named("allowzero", shape.numel() == 0 ? 1 : 0)});
}

Slot Translator::transposed(Slot x, const Shape& order) {
  return add("Transpose", {x}, {list_named("perm", {order.begin(), order.end()})});
}

Slot Translator::cast_to(Slot x, DType dtype) { return add("Cast", {x}, {integer_named("to", code_of(dtype))}); }

Slot Translator::part(Slot x, std::int64_t axis, std::int64_t start, std::int64_t count, std::int64_t step) {
  const std::int64_t end = start + (count * step);
  return add("Slice", {x, list({start}), list({end < 0 ? -to_end : end}), list({axis}), list({step})});
}

Slot Translator::positions(std::int64_t count) {
  const auto number = [&](std::int64_t value) { return constant(Value::of(value, DType::Int64)); };
  return add("Range", {number(0), number(count), number(1)});
}

Slot Translator::elementwise(const ir::Node& node, DType operand, const std::vector<Slot>& x) {
  using ir::Op;
  if (const std::string_view type = operator_for(node.op, operand); !type.empty()) return add(std::string(type), x);
  const auto number = [&](double value) { return constant(Value::of(value, operand)); };
  switch (node.op) {
    case Op::Cast: return cast_to(x[0], node.dtype);
    case Op::Neg: return add("Sub", {number(0), x[0]});
    case Op::Less: return add("And", {add("Not", {x[0]}), x[1]});
    case Op::LessEqual: return add("Or", {add("Not", {x[0]}), x[1]});
    case Op::Select: return add("Or", {add("And", {x[0], x[1]}), add("And", {add("Not", {x[0]}), x[2]})});
    case Op::FloorDiv: return add("Div", {add("Sub", {x[0], add("Mod", x)}), x[1]});
    case Op::Remainder: {
      const Slot left = add("Mod", x, {integer_named("fmod", 1)});
      const Slot is_opposite = add("Less", {add("Mul", {left, add("Sign", {x[1]})}), number(0)});
      return add("Where", {is_opposite, add("Add", {left, x[1]}), left});
    }
    // Both keep their digits near 0.
    case Op::Expm1:
      return add("Mul", {add("Tanh", {add("Mul", {x[0], number(0.5)})}), add("Add", {add("Exp", x), number(1)})});
    case Op::Log1p: {
      const Slot total = add("Add", {x[0], number(1)});
      const Slot kept = add("Sub", {total, number(1)});
      const Slot logarithm = add("Log", {total});
      const Slot corrected = add("Mul", {logarithm, add("Div", {x[0], kept})});
      const Slot inexact = add("Where", {add("Equal", {kept, number(0)}), x[0], corrected});
      return add("Where", {add("Equal", {kept, x[0]}), logarithm, inexact});
    }
    default: refuse_primitive(node.op);
  }
}

Slot Translator::convolution(const ir::Program& program, const ir::Node& node, Slot image, Slot weight) {
  const auto sizes = ir::ConvolutionSizes::of(program, node);
  const int axes = sizes.axes();
  const auto each = [&](const auto& numbers) { return Integers(numbers.begin(), numbers.begin() + axes); };
  Integers pads = each(sizes.window.padding);
  Integers unreached;
  for (int axis = 0; axis < axes; ++axis) {
    const std::int64_t beyond =
        sizes.position(axis, sizes.output[axis + 1] - 1, sizes.kernel()[axis] - 1) + 1 - sizes.image[axis + 1];
    pads.push_back(std::max<std::int64_t>(beyond, 0));
    unreached.push_back(std::max<std::int64_t>(-beyond, 0));
  }
  std::vector attributes{list_named("strides", each(sizes.window.stride)),
                         list_named("dilations", each(sizes.window.dilation)), list_named("pads", pads),
                         integer_named("group", sizes.window.groups)};
  const bool is_forward = node.op == ir::Op::Convolution;
  if (!is_forward) attributes.push_back(list_named("output_padding", unreached));
  Slot result = add(is_forward ? "Conv" : "ConvTranspose",
                    {transposed(image, ir::channels_first_order(axes + 2)), weight}, attributes);
  for (int axis = 0; axis < axes && is_forward; ++axis) {
    if (unreached[axis] >= sizes.window.stride.at(axis)) result = part(result, axis + 2, 0, node.shape[axis + 1]);
  }
  return transposed(result, ir::channels_last_order(axes + 2));
}

std::vector<Slot> Translator::scan(const ir::Program& program, const ir::ScanUse& use,
                                   const std::vector<Slot>& operands) {
  const ir::Body& body = *program[use.scan].body;
  const auto turns = program[use.scan].attrs.as<ir::attr::Scan>();
  const auto graph = std::make_shared<Graph>();
  Translator inner(contents_, *graph, {});
  Node node{.type = "Scan"};
  const auto pass = [&](Slot operand, DType dtype, const Shape& shape) {
    node.inputs.push_back(operand);
    return graph->inputs.emplace_back(Port{.slot = contents_.slots++, .dtype = dtype, .shape = shape}).slot;
  };
  std::vector<Slot> inputs;
  for (std::size_t i = 0; i < operands.size(); ++i) {
    const ir::Node& input = body.program[body.inputs[i]];
    const ir::Feed feed = body.feed(i);
    const Slot operand =
        reshape_to(operands[i], feed == ir::Feed::Scanned ? input.shape.inserted(0, turns.length) : input.shape);
    inputs.push_back(feed == ir::Feed::Shared ? operand : pass(operand, input.dtype, input.shape));
  }
  // ONNX takes the number of turns from what is scanned.
  if (body.scanned == 0) pass(positions(turns.length), DType::Int64, {});

  std::vector<ir::Id> wanted(body.program.outputs.begin(), body.program.outputs.begin() + body.carried);
  std::vector<std::size_t> places;
  for (const ir::Id result : use.results) {
    const bool is_stack = program[result].op == ir::Op::ScanStack;
    places.push_back(is_stack ? wanted.size() : number_of(program[result]));
    if (is_stack) wanted.push_back(number_of(program[result]));
  }
  const std::vector<Slot> values = inner.translate(body.program, inputs, wanted);
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    inner.add_output(values[i], body.program[wanted[i]].dtype, body.program[wanted[i]].shape);
    node.outputs.push_back(contents_.slots++);
  }
  const std::size_t scanned = node.inputs.size() - body.carried;
  node.attributes = {{.name = "body", .kind = Attribute::Kind::Graph, .graph = graph},
                     integer_named("num_scan_inputs", static_cast<std::int64_t>(scanned))};
  if (turns.reverse) node.attributes.push_back(list_named("scan_input_directions", Integers(scanned, 1)));
  if (turns.reverse && wanted.size() > body.carried)
    node.attributes.push_back(list_named("scan_output_directions", Integers(wanted.size() - body.carried, 1)));
  graph_.nodes.push_back(node);
  std::vector<Slot> results;
  results.reserve(places.size());
  for (std::size_t i = 0; i < places.size(); ++i)
    results.push_back(reshape_to(node.outputs[places[i]], program[use.results[i]].shape));
  return results;
}

Held Translator::translate(const ir::Program& program, const ir::Node& node, const ir::PerNode<Held>& held) {
  using ir::Op;
  const Shape single = Shape::filled(node.shape.size(), 1);
  const auto given = [&](std::size_t i) -> const Held& { return held[node.inputs[i]]; };
  const auto in = [&](std::size_t i) { return whole(given(i), program[node.inputs[i]].shape); };
  const auto widened = [&](std::size_t i) {
    return program[node.inputs[i]].dtype == node.dtype ? in(i) : cast_to(in(i), node.dtype);
  };
  const auto axis = [&] { return node.attrs.as<ir::attr::Axis>().axis; };
  const auto done = [&](Slot slot) { return Held{.slot = slot, .shape = node.shape}; };

  if (has(node.op, ir::Uniform)) {
    const Bits bits = node.op == Op::Scalar ? scalars_[node.attrs.as<ir::attr::Slot>().index]
                                            : node.attrs.as<ir::attr::Constant>().bits;
    return {.slot = constant(Known{.dtype = node.dtype, .shape = single, .elements = {bits}}), .shape = single};
  }
  if (has(node.op, ir::KeepsValue) || node.op == Op::Broadcast || node.op == Op::Check) return given(0);
  if (kind(node.op) == ir::OpKind::Elementwise) {
    Shape shape = single;
    std::vector<Slot> operands;
    for (const ir::Id input : node.inputs) {
      operands.push_back(held[input].slot);
      for (int i = 0; i < shape.size(); ++i) shape[i] = held[input].shape[i] == 1 ? shape[i] : node.shape[i];
    }
    return {.slot = elementwise(node, program[node.inputs[operands.size() - 1]].dtype, operands), .shape = shape};
  }
  switch (node.op) {
    case Op::Iota: return done(reshape_to(positions(node.shape.numel()), node.shape));
    case Op::Reshape: return done(reshape_to(in(0), node.shape));
    case Op::Permute: return done(transposed(in(0), node.attrs.as<ir::attr::Order>().values));
    case Op::Slice: {
      const auto slice = node.attrs.as<ir::attr::Slice>();
      return done(part(in(0), slice.axis, slice.start, node.shape[slice.axis], slice.step));
    }
    case Op::Sum:
    case Op::Max:
    case Op::Min: {
      const auto run = node.attrs.as<ir::attr::Axes>();
      Shape axes;
      for (std::int64_t i = run.first; i < run.last; ++i) axes.push_back(i);
      return done(add(node.op == Op::Sum   ? "ReduceSum"
                      : node.op == Op::Max ? "ReduceMax"
                                           : "ReduceMin",
                      {in(0), list(axes)}));
    }
    case Op::Concat: {
      std::vector<Slot> parts(node.inputs.size());
      for (std::size_t i = 0; i < parts.size(); ++i) parts[i] = in(i);
      return done(add("Concat", parts, {integer_named("axis", axis())}));
    }
    case Op::Put: {
      const auto put = node.attrs.as<ir::attr::Put>();
      const std::int64_t end = put.start + program[node.inputs[1]].shape[put.axis];
      const Slot base = in(0);
      return done(add(
          "Concat", {part(base, put.axis, 0, put.start), in(1), part(base, put.axis, end, node.shape[put.axis] - end)},
          {integer_named("axis", put.axis)}));
    }
    case Op::Gather: {
      const Shape listed{node.shape[axis()]};
      if (given(1).shape != single.with(axis(), listed[0]))
        return done(add("GatherElements", {in(0), in(1)}, {integer_named("axis", axis())}));
      return done(add("Gather", {in(0), reshape_to(given(1).slot, listed)}, {integer_named("axis", axis())}));
    }
    case Op::ScatterAdd:
      return done(add(
          "ScatterElements", {in(0), in(1), in(2)},
          {integer_named("axis", axis()), {.name = "reduction", .kind = Attribute::Kind::Texts, .texts = {"add"}}}));
    case Op::Matmul: return done(add("MatMul", {widened(0), widened(1)}));
    case Op::Cumsum: return done(add("CumSum", {in(0), constant(Value::of(axis(), DType::Int64))}));
    case Op::Argsort: {
      const auto sort = node.attrs.as<ir::attr::Sort>();
      add("TopK", {in(0), list({node.shape[sort.axis]})},
          {integer_named("axis", sort.axis), integer_named("largest", sort.descending ? 1 : 0)});
      return done(graph_.nodes.back().outputs.emplace_back(contents_.slots++));
    }
    case Op::Convolution:
    case Op::ConvolutionImage: {
      const Slot image = widened(0);
      return done(convolution(program, node, image, widened(1)));
    }
    default: refuse_primitive(node.op);
  }
}

std::vector<Slot> Translator::translate(const ir::Program& program, std::span<const Slot> inputs,
                                        std::span<const ir::Id> wanted) {
  const ir::PerNode<bool> is_needed = ancestors(program, wanted);
  std::unordered_map<ir::Id, ir::ScanUse> scans;
  for (ir::ScanUse& use : scans_of(program)) scans.emplace(use.scan, std::move(use));
  ir::PerNode<Held> held(program.size());
  const auto wholes = [&](const auto& ids) {
    std::vector<Slot> slots;
    slots.reserve(ids.size());
    for (const ir::Id id : ids) slots.push_back(whole(held[id], program[id].shape));
    return slots;
  };
  auto input = inputs.begin();
  for (ir::Id id = 0; id < program.size(); ++id) {
    const ir::Node& node = program[id];
    if (node.op == ir::Op::Input) {
      held[id] = {.slot = *input++, .shape = node.shape};
    } else if (is_needed[id] && node.op == ir::Op::Scan) {
      const ir::ScanUse& use = scans.at(id);
      const std::vector<Slot> results = scan(program, use, wholes(node.inputs));
      for (std::size_t i = 0; i < results.size(); ++i)
        held[use.results[i]] = {.slot = results[i], .shape = program[use.results[i]].shape};
    } else if (is_needed[id] && !has(node.op, ir::OfScan)) {
      held[id] = translate(program, node, held);
    }
  }
  return wholes(wanted);
}

}  // namespace warmfuse::onnx
