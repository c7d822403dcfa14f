// scan and subprogram: record a function once, and move its nodes into the body of a Scan.

#include "ir/scan.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "ir/layout.h"
#include "ir/portions.h"
#include "ir/rewriter.h"
#include "ir/scan_checks.h"
#include "runtime/func/transform.h"
#include "support/error.h"
#include "warmfuse/autograd.h"

namespace warmfuse {
namespace {

using namespace runtime;

/// One call of a function that becomes a body.
class BodyCall {
 public:
  /// With `shows_turns`, the results that are not carried get a first dimension for the turns.
  BodyCall(std::string_view op, ir::attr::Scan turns, bool shows_turns)
      : transform_(op, Transform::Kind::Body), turns_(turns), shows_turns_(shows_turns) {}

  /// The tensor that the function gets for `given`. The carried ones come first.
  Tensor argument(const Tensor& given, ir::Feed feed) {
    const bool tracking = is_grad_enabled();
    const GradMode on(true);
    const ir::Value value = separate_value(transform_.name(), given);
    const Shape shape = feed == ir::Feed::Scanned ? value.shape().erased(0) : value.shape();
    // A carry may get a history in a later turn.
    const bool tracked = value.node().tracked || (feed == ir::Feed::Carried && tracking && is_floating(value.dtype()));
    const ir::Value root = transform_.add_root(value, shape, tracked);
    roots_.emplace(root.id, Root{.operand = value, .feed = feed});
    if (feed == ir::Feed::Carried) carried_.push_back(root.id);
    return transform_.argument(root, given);
  }

  /// The final carries, and then the stack of each of the function's other results; with their devices.
  std::vector<std::pair<ir::Value, Device>> run(const detail::FlatFunction& function, const Tensors& arguments) {
    const detail::Results results = [&] {
      const OriginScope own_choice(ir::Saving::Auto);  // A checkpoint around the scan repeats it as a whole.
      return transform_.call(function, arguments);
    }();
    Tensors returned = results.outputs;
    returned.insert(returned.end(), results.aux.begin(), results.aux.end());
    const GradMode on(true);
    std::vector<ir::Id> outputs;
    outputs.reserve(returned.size());
    for (const Tensor& tensor : returned) outputs.push_back(separate_value(transform_.name(), tensor).id);
    check_carries(std::span(outputs).first(results.outputs.size()));

    const std::vector<ir::Value> values = turns_.length == 0 ? without_turns(outputs) : add_scan(outputs);
    std::vector<std::pair<ir::Value, Device>> placed;
    placed.reserve(returned.size());
    for (std::size_t i = 0; i < returned.size(); ++i) {
      const Shape shape = node(outputs[i]).shape;
      const bool has_turns = shows_turns_ && i >= carried_.size();
      placed.emplace_back(has_turns ? by_turn(values[i], shape) : reshape(values[i], shape), returned[i].device());
    }
    return placed;
  }

 private:
  struct Root {
    ir::Value operand;
    ir::Feed feed;
  };

  static const ir::Node& node(ir::Id id) { return builder().program[id]; }

  void check_carries(std::span<const ir::Id> next) const {
    const std::string_view op = transform_.name();
    if (next.size() != carried_.size())
      fail("{}: the carry has {} tensors, and the body returns one of {}", op, carried_.size(), next.size());
    for (std::size_t i = 0; i < next.size(); ++i) {
      const ir::Node& before = node(carried_[i]);
      const ir::Node& after = node(next[i]);
      if (before.dtype == after.dtype && before.shape == after.shape) continue;
      fail("{}: tensor {} of the carry is {}{}, and the body returns {}{} for it; they must be the same", op, i,
           before.dtype, before.shape, after.dtype, after.shape);
    }
  }

  std::vector<ir::Value> without_turns(const std::vector<ir::Id>& outputs) const {
    std::vector<ir::Value> values;
    for (const ir::Id output : outputs) {
      const std::size_t i = values.size();
      values.push_back(i < carried_.size()
                           ? roots_.at(carried_[i]).operand
                           : builder().constant(0, node(output).dtype, {0, node(output).shape.numel()}));
    }
    return values;
  }

  /// The checks among the function's nodes that differ from turn to turn. Throws if one cannot be in a body.
  std::vector<ir::Id> checks() {
    std::vector<ir::Id> found;
    for (ir::Id id = transform_.first_node(); id < builder().program.size(); ++id) {
      const ir::Op op = node(id).op;
      const bool differs = transform_.depends(id);
      if ((is_exchange(op) && !is_gather_for_read(node(id))) || (differs && op == ir::Op::Replicate))
        forbid_transform(fmt::format("it shares a value between ranks ({})", info(op).name));
      if (differs && op == ir::Op::TableRows) forbid_transform("it looks up an embedding with a sparse gradient");
      if (differs && op == ir::Op::Check) found.push_back(id);
    }
    return found;
  }

  /// Those are the views, and what is computed from numbers and positions alone.
  void find_free_nodes() {
    std::unordered_set<ir::Id> reads_no_memory;
    const auto is_virtual = [&](ir::Id id) {
      return reads_no_memory.contains(id) || (ir::is_virtual(node(id)) && node(id).op != ir::Op::Random);
    };
    for (ir::Id id = transform_.first_node(); id < builder().program.size(); ++id) {
      const ir::Node& own = node(id);
      const bool is_view = kind(own.op) == ir::OpKind::View && !has(own.op, ir::KeepsValue);
      if (transform_.depends(id) || (!is_view && kind(own.op) != ir::OpKind::Elementwise)) continue;
      if (!own.tracked && std::ranges::all_of(own.inputs, is_virtual)) reads_no_memory.insert(id);
      // A gradient may be asked for at a view that a tensor has stood for.
      if (reads_no_memory.contains(id) || (is_view && !recording().marks(id).named)) free_.insert(id);
    }
  }

  /// All else that is the same in all turns is computed once, outside.
  ir::Cut cut(ir::Id id) {
    const ir::Node& own = node(id);
    if (const auto root = roots_.find(id); root != roots_.end())
      return root->second.feed == ir::Feed::Scanned ? ir::Cut::Scanned : ir::Cut::Shared;
    if (transform_.depends(id)) return own.op == ir::Op::Random ? ir::Cut::Scanned : ir::Cut::Inside;
    const bool is_fixed = (own.op == ir::Op::Constant || own.op == ir::Op::Iota) && !own.tracked;
    return is_fixed || free_.contains(id) ? ir::Cut::Inside : ir::Cut::Shared;
  }

  ir::Value operand_for(ir::Id source) {
    const ir::Node own = node(source);  // NOLINT(performance-unnecessary-copy-initialization): adding nodes moves it.
    const Shape rows{turns_.length, own.shape.numel()};
    if (const auto root = roots_.find(source); root != roots_.end())
      return root->second.feed == ir::Feed::Scanned ? reshape(root->second.operand, rows) : root->second.operand;
    if (own.op == ir::Op::Scalar && !own.tracked) return builder().add(own.op, own.dtype, {}, {}, own.attrs);
    if (cut(source) == ir::Cut::Scanned) return builder().add(own.op, own.dtype, rows, {}, own.attrs);
    return builder()[source];
  }

  /// Takes the checks out, and gives each input its operand's shape if that is a number.
  static ir::BodyPtr body_of(ir::Outline part, std::span<const ir::Value> operands, std::size_t carried) {
    ir::Rewriter rewriter(std::move(part.program));
    ir::Builder& inner = rewriter.builder();
    inner.tracking = true;
    auto operand = operands.begin();
    rewriter.visit([&](ir::Id, ir::Node&& own) {
      if (own.op == ir::Op::Check) return harmless(inner[own.inputs[0]], own.attrs.as<ir::attr::Check>());
      if (own.op != ir::Op::Input) return inner.append(std::move(own));
      const bool is_number = (operand++)->rank() == 0 && !own.shape.empty();
      return is_number ? broadcast(inner.input(own.dtype, {}, {}), own.shape) : inner.append(std::move(own));
    });
    return make_body(rewriter.finish(), carried, part.scanned);
  }

  std::vector<ir::Value> add_scan(std::vector<ir::Id> outputs) {
    const std::size_t results = outputs.size();
    const std::vector<ir::Id> all_checks = checks();
    find_free_nodes();
    for (const ir::Id check : all_checks) outputs.push_back(node(check).inputs[0]);
    ir::Outline part = outline(builder().program, carried_, outputs, [&](ir::Id id) { return cut(id); });
    std::vector<ir::Value> operands;
    std::vector<bool> tracked;
    tracked.reserve(part.sources.size());
    for (const ir::Id source : part.sources)
      tracked.push_back(operands.emplace_back(operand_for(source)).node().tracked);
    const ir::BodyPtr body = body_of(std::move(part), operands, carried_.size());

    const ir::Value scan = ir::scan(builder(), body, operands, turns_);
    const ir::PerNode<bool> has_history = leading_to_inputs(*body, tracked);
    std::vector<ir::Value> values;
    for (const ir::Id output : body->program.outputs) {
      const GradMode mode(has_history[output]);
      values.push_back(values.size() < carried_.size() ? final_carry(scan, values.size()) : stack_of(scan, output));
    }
    for (std::size_t i = 0; i < all_checks.size(); ++i)
      builder().add(ir::Op::Check, {values[results + i].id}, ir::Attributes(node(all_checks[i]).attrs));
    return values;
  }

  Transform transform_;
  ir::attr::Scan turns_;
  bool shows_turns_;
  /// The function's nodes that are the same in all turns, and cost less to compute in each than to read.
  std::unordered_set<ir::Id> free_;
  std::unordered_map<ir::Id, Root> roots_;
  std::vector<ir::Id> carried_;
};

std::int64_t length_of(const Tensors& xs, std::optional<std::int64_t> length) {
  if (length && *length < 0) fail("scan: the length cannot be {}", *length);
  for (const Tensor& x : xs) {
    const Shape shape = impl_of("scan", x).shape();
    if (shape.empty()) fail("scan: cannot go through a 0-d tensor; the steps are along the first dimension");
    if (length && shape[0] != *length) fail("scan: there are {} steps, but {} has {}", *length, shape, shape[0]);
    length = shape[0];
  }
  if (!length) fail("scan: needs a tensor to go through, or a length");
  return *length;
}

detail::Results run_as_body(std::string_view op, const detail::FlatFunction& function, ir::attr::Scan turns,
                            const Tensors& carry, const Tensors& others, ir::Feed feed) {
  return record([&] {
    const auto placed = [&] {
      BodyCall call(op, turns, feed == ir::Feed::Scanned);
      Tensors arguments;
      for (const Tensor& tensor : carry) arguments.push_back(call.argument(tensor, ir::Feed::Carried));
      for (const Tensor& tensor : others) arguments.push_back(call.argument(tensor, feed));
      return call.run(function, arguments);
    }();
    const GradMode on(true);  // Whether a result has a history was settled inside the function.
    detail::Results results;
    for (const auto& [value, device] : placed)
      (results.outputs.size() < carry.size() ? results.outputs : results.aux).push_back(tensor_of(value, device));
    return results;
  });
}

}  // namespace

detail::Results detail::scan(const FlatFunction& body, const Tensors& carry, const Tensors& xs,
                             const ScanOptions& options) {
  const ir::attr::Scan turns{.length = length_of(xs, options.length), .reverse = options.reverse};
  return run_as_body("scan", body, turns, carry, xs, ir::Feed::Scanned);
}

Tensors detail::call_subprogram(const FlatFunction& function, const Tensors& arguments) {
  return run_as_body("subprogram", function, {.length = 1, .reverse = false}, {}, arguments, ir::Feed::Shared).aux;
}

}  // namespace warmfuse
