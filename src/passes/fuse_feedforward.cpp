#include <algorithm>
#include <optional>
#include <ranges>

#include "ir/activations.h"
#include "passes/passes.h"
#include "passes/report.h"

namespace warmfuse::passes {
namespace {

using namespace ir;

// Far more than any activation with its gate and dropout takes. It keeps the search linear.
constexpr std::size_t max_hidden_nodes = 64;

bool is_projection(const Node& node) { return node.op == Op::Matmul && node.shape.size() == 2; }
bool passes_on(const Node& node) { return has(node.op, KeepsOrder) || node.op == Op::Slice; }

/// What lies between the projections and the matmul that ends a block.
struct Block {
  std::vector<Id> projections;
  std::vector<Id> hidden;  ///< In program order.
};

class BlockMatcher {
 public:
  explicit BlockMatcher(const Program& program) : program_(program), states_(program.size()) {
    for (Id id = 0; id < program.size(); ++id) {
      const Node& node = program[id];
      State state = State::Outside;
      for (const Id input : node.inputs) state = std::max(state, states_[input]);
      if (kind(node.op) == OpKind::Elementwise || passes_on(node)) {
        states_[id] = state;
      } else if (kind(node.op) == OpKind::Reduction || node.op == Op::Broadcast) {
        states_[id] = state == State::Outside ? state : State::Mixed;
      } else if (is_projection(node)) {
        states_[id] = State::Hidden;
      }
    }
  }

  /// The block that ends at `matmul`, if its activation's derivative reads more than its result. Else one saved
  /// value serves both the activation and the weight gradient already.
  std::optional<Block> match(Id matmul) const {
    const Id activation = program_[matmul].inputs[0];
    if (!is_hidden(activation)) return std::nullopt;
    Block block;
    std::vector<Id> found{activation};
    for (std::size_t i = 0; i < found.size(); ++i) {
      if (found.size() > max_hidden_nodes) return std::nullopt;
      const Node& node = program_[found[i]];
      (is_projection(node) ? block.projections : block.hidden).push_back(found[i]);
      for (const Id input : node.inputs) {
        if (!is_projection(node) && is_hidden(input) && std::ranges::find(found, input) == found.end())
          found.push_back(input);
      }
    }
    std::ranges::sort(block.hidden);
    Id last = activation;
    while (passes_on(program_[last])) last = program_[last].inputs[0];
    if (std::ranges::none_of(block.hidden, [&](Id id) { return needs_saved_value(id, id == last); }))
      return std::nullopt;
    return block;
  }

  std::string_view refusal(const Block& block, Id matmul) const {
    for (const Id projection : block.projections) {
      if (input_of(projection) != input_of(block.projections.front())) return "its projections have different inputs";
      if (program_[projection].origin.chunk != program_[matmul].origin.chunk) return "it lies in two chunks";
    }
    for (const Id id : block.hidden) {
      if (program_[id].origin.saving != Saving::Auto) return "it is checkpointed";
      for (const Id input : program_[id].inputs) {
        if (!is_hidden(input) && program_[input].tracked && !is_repeated(input))
          return "its activation has another full-size operand with a gradient";
      }
    }
    return {};
  }

  /// The value to save for a projection: its product, after the bias, any rounding to 16 bits, and a ReLU.
  Id saved_value(const Block& block, Id projection) const {
    Id saved = projection;
    for (Id at = projection;;) {
      const auto reads = [&](Id id) { return std::ranges::count(program_[id].inputs, at) > 0; };
      const auto readers = std::ranges::count_if(block.hidden, reads);
      if (readers == 0) break;
      at = *std::ranges::find_if(block.hidden | std::views::reverse, reads);
      if (readers == 2 && is_relu(program_, at)) return at;  // The other is its comparison.
      const Node& node = program_[at];
      if (readers == 1 && node.op == Op::Reshape) continue;
      if (readers != 1 || is_half(program_[saved].dtype)) break;
      if ((node.op != Op::Add || hidden_operands(at) != 1) && (node.op != Op::Cast || !is_half(node.dtype))) break;
      saved = at;
    }
    return saved;
  }

 private:
  /// Hidden values are projections and what follows them element by element. Mixed ones have passed a norm.
  enum class State : std::uint8_t { Outside, Hidden, Mixed };

  bool is_hidden(Id id) const { return states_[id] == State::Hidden; }
  std::ptrdiff_t hidden_operands(Id id) const {
    return std::ranges::count_if(program_[id].inputs, [&](Id input) { return is_hidden(input); });
  }

  /// A bias or a scale. Over a single row, it needs no Broadcast.
  bool is_repeated(Id id) const {
    return program_[id].op == Op::Broadcast || program_[id].shape.numel() == program_[id].shape.back();
  }

  Id input_of(Id projection) const {
    Id id = program_[projection].inputs[0];
    for (;; id = program_[id].inputs[0]) {
      const Op op = program_[id].op;
      if (!has(op, KeepsOrder) && op != Op::Cast && op != Op::Replicate) return id;
    }
  }

  bool needs_saved_value(Id id, bool is_last) const {
    const Op op = program_[id].op;
    if (passes_on(program_[id]) || (kind(op) == OpKind::Elementwise && has(op, Linear))) return false;
    if (op == Op::Mul) return hidden_operands(id) == 2;
    return !has(op, DerivativeFromResult) || !is_last;
  }

  const Program& program_;
  PerNode<State> states_;
};

}  // namespace

Program fuse_feedforward(Program program) {
  if (std::ranges::count_if(program.nodes, is_projection) < 2) return program;
  const BlockMatcher matcher(program);
  std::vector<std::pair<Id, Saving>> choices;
  for (Id id = 0; id < program.size(); ++id) {
    if (!is_projection(program[id]) || program[id].origin.role != Role::Forward) continue;
    const std::optional<Block> block = matcher.match(id);
    if (!block) continue;
    if (const std::string_view reason = matcher.refusal(*block, id); !reason.empty()) {
      report_refused("fuse_feedforward", program, id, reason);
      continue;
    }
    report_fused("fuse_feedforward", program, id, block->projections.size() == 1 ? "a block" : "a gated block");
    for (const Id hidden : block->hidden) choices.emplace_back(hidden, Saving::Recompute);
    for (const Id projection : block->projections)
      choices.emplace_back(matcher.saved_value(*block, projection), Saving::Keep);
  }
  for (const auto& [id, saving] : choices) {
    if (program[id].op != Op::Matmul) program.nodes[static_cast<std::size_t>(id)].origin.saving = saving;
  }
  return program;
}

}  // namespace warmfuse::passes
