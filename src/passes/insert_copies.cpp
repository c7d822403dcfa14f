#include <unordered_map>
#include <unordered_set>

#include "ir/attention.h"
#include "ir/layout.h"
#include "ir/rewriter.h"
#include "ir/scan.h"
#include "passes/passes.h"

namespace warmfuse::passes {
namespace {

using namespace ir;

class CopyInserter {
 public:
  explicit CopyInserter(Program program) : rewriter_(std::move(program)), out_(rewriter_.builder().program) {}

  Program run() {
    rewriter_.visit([&](Id, Node&& node) {
      for (std::size_t i = 0; i < node.inputs.size(); ++i) {
        Id& input = node.inputs[i];
        if (writes_into_result(node, i)) {
          input = part(input, node);
        } else if (!readable(node, i)) {
          input = shared_copy(input);
        }
      }
      return rewriter_.builder()[append(std::move(node))];
    });
    separate_results();
    return rewriter_.finish();
  }

 private:
  Id append(Node&& node) {
    const Id id = rewriter_.builder().append(std::move(node)).id;
    layouts_.push_back(layout_of(out_, id, layouts_).value());
    return id;
  }

  Id copy(Id id) {
    const Node& node = out_[id];
    const Origin origin = rewriter_.builder().origin;
    return append({.op = Op::Copy, .dtype = node.dtype, .shape = node.shape, .inputs = {id}, .origin = origin});
  }

  Id shared_copy(Id id) {
    const auto [entry, is_new] = copies_.try_emplace(id);
    if (is_new) entry->second = copy(id);
    return entry->second;
  }

  /// A copy that is written straight into `whole`. Where a reshape needed a copy already, one does for both.
  Id part(Id id, const Node& whole) {
    const Node reshaped = out_[id];
    if (reshaped.op != Op::Reshape || out_[reshaped.inputs[0]].op != Op::Copy) return copy(id);
    const Node& earlier = out_[reshaped.inputs[0]];
    const auto shared = copies_.find(earlier.inputs[0]);
    if (shared == copies_.end() || shared->second != reshaped.inputs[0] ||
        !restride(reshaped.shape, dense_strides(whole.shape), earlier.shape)) {
      return copy(id);
    }
    Node view = reshaped;
    view.inputs = {copy(shared->first)};
    return append(std::move(view));
  }

  bool in_memory(Id id) const { return !is_virtual(out_[layouts_[id].base]); }
  bool dense(Id id) const { return is_dense(out_[id].shape, layouts_[id].strides); }

  /// Such an operand is a Copy, or a reshape of one, that has no buffer of its own.
  static bool writes_into_result(const Node& node, std::size_t operand) {
    return operand < placed_operands(node).size();
  }

  /// A body is built for the strides of what its turns share, and reads a number in the scalar table.
  bool can_feed(Id id, Feed feed) const {
    const Shape& shape = out_[id].shape;
    if (shape.numel() == 0) return true;
    switch (feed) {
      case Feed::Carried: return in_memory(id) && dense(id);
      case Feed::Scanned: return in_memory(id) && (shape[1] == 1 || layouts_[id].strides[1] == 1);
      case Feed::Shared: break;
    }
    return in_memory(id) || out_[layouts_[id].base].op == Op::Scalar;
  }

  bool readable(const Node& node, std::size_t operand) const {
    const Id id = node.inputs[operand];
    const Shape& shape = out_[id].shape;
    const Shape& strides = layouts_[id].strides;
    if (node.op == Op::Reshape) return restride(shape, strides, node.shape).has_value();
    if (node.op == Op::Gather) return operand == 1 || in_memory(id);
    if (node.op == Op::Scan) return can_feed(id, node.body->feed(operand));
    if (has(node.op, Serial) || (node.op == Op::GroupedMatmul && operand == 2)) return in_memory(id) && dense(id);
    if (has(node.op, Convolves))  // A weight may have any strides.
      return in_memory(id) && (dense(id) || (operand == 1 && node.op != Op::ConvolutionWeight));
    if (is_exchange(node.op)) return operand > 0 || node.op == Op::Receive || (in_memory(id) && dense(id));
    const auto unit = [&](int axis) { return shape[axis] == 1 || strides[axis] == 1; };
    if (node.op == Op::Matmul || node.op == Op::GroupedMatmul)
      return in_memory(id) && (unit(shape.size() - 1) || unit(shape.size() - 2));
    if (is_region(node.op)) {
      const bool is_matrix =
          operand <= (node.op == Op::Attention ? AttentionOperand::value : AttentionOperand::gradient);
      return !is_matrix || (in_memory(id) && unit(shape.size() - 1));
    }
    if (kind(node.op) == OpKind::Reduction) {  // A kernel's row has one stride.
      const std::int64_t row = codegen::reduction_form(node, shape).row;
      return row == 0 || collapse(shape, strides).sizes.back() % row == 0;
    }
    return true;
  }

  /// Makes every output real memory that no update overwrites, and every update's value a buffer of its own.
  void separate_results() {
    const auto replace_with_copy = [&](Id& id) {
      rewriter_.builder().origin = out_[id].origin;
      id = copy(id);
    };
    std::unordered_set<Id> taken;
    for (const Update& update : out_.updates) taken.insert(update.target);
    for (Id& output : out_.outputs) {
      if (!in_memory(output) || taken.contains(layouts_[output].base)) replace_with_copy(output);
    }
    for (const Id output : out_.outputs) taken.insert(layouts_[output].base);
    for (Update& update : out_.updates) {
      const Id base = layouts_[update.value].base;
      const bool whole = kind(out_[base].op) != OpKind::Source && dense(update.value) &&
                         out_[base].shape.numel() == out_[update.value].shape.numel();
      if (!whole || !taken.insert(base).second) replace_with_copy(update.value);
    }
  }

  Rewriter rewriter_;
  Program& out_;
  PerNode<Layout> layouts_;
  std::unordered_map<Id, Id> copies_;
};

}  // namespace

Program insert_copies(Program program) { return CopyInserter(std::move(program)).run(); }

}  // namespace warmfuse::passes
