#include "jit/description.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <map>
#include <ranges>

#include "ir/attention.h"
#include "ir/convolution.h"
#include "ir/queries.h"
#include "ir/scan.h"
#include "support/error.h"

namespace warmfuse::exec {
namespace {

using ir::Id;
using ir::Node;
using ir::Op;

constinit thread_local const ModuleRenames* renames_in_force = nullptr;

constexpr auto role_names = std::to_array<std::string_view>({"forward", "backward", "optimizer"});
constexpr std::size_t ops_in_a_name = 5;

/// The products of queries and keys that the mask leaves, times the lengths of the sums that each takes part in.
std::int64_t attention_flops(const ir::Program& program, const Node& node) {
  const Shape& query = program[node.inputs[ir::AttentionOperand::query]].shape;
  const Shape& value = program[node.inputs[ir::AttentionOperand::value]].shape;
  const std::int64_t queries = query[-2];
  const std::int64_t keys = value[-2];
  const std::int64_t square = std::min(queries, keys);
  const std::int64_t pairs =
      ir::AttentionForm::of(node).is_causal() ? square * (square + 1) / 2 + (queries - square) * keys : queries * keys;
  // The gradient computes the scores again, and then four more products.
  const std::int64_t depth = node.op == Op::Attention ? query[-1] + value[-1] : 3 * query[-1] + 2 * value[-1];
  return 2 * query.product(0, query.size() - 2) * pairs * depth;
}

std::int64_t flops_of(const ir::Program& program, Id id) {
  const Node& node = program[id];
  if (node.op == Op::Scan) {
    std::int64_t turn = 0;
    for (Id inner = 0; inner < node.body->program.size(); ++inner) turn += flops_of(node.body->program, inner);
    return turn * node.attrs.as<ir::attr::Scan>().length;
  }
  if (node.op == Op::Matmul) return 2 * node.shape.numel() * program[node.inputs[0]].shape.back();
  if (node.op == Op::GroupedMatmul) return 2 * program[node.inputs[0]].shape.numel() * node.shape.back();
  if (has(node.op, ir::Convolves)) return 2 * ir::ConvolutionSizes::of(program, node).multiply_adds();
  if (is_region(node.op)) return attention_flops(program, node);
  const bool computes = kind(node.op) == ir::OpKind::Reduction || node.op == Op::ScatterAdd || node.op == Op::Cumsum ||
                        (kind(node.op) == ir::OpKind::Elementwise && node.op != Op::Copy && node.op != Op::Cast);
  return computes && is_floating(node.dtype) ? program[node.inputs.back()].shape.numel() : 0;
}

/// How many different elements a value has: a broadcast repeats them.
std::int64_t distinct_elements(const Shape& shape, const Shape& strides) {
  std::int64_t count = 1;
  for (int axis = 0; axis < shape.size(); ++axis)
    count *= strides[axis] != 0 ? shape[axis] : std::min<std::int64_t>(shape[axis], 1);
  return count;
}

std::int64_t bytes_of(const ir::Program& program, const codegen::Schedule& schedule, const codegen::Group& group) {
  const auto size = [&](Id id) { return size_in_bytes(program[id]); };
  std::int64_t bytes = 0;
  // The places that are counted already, or that the group computes itself.
  thread_local std::vector<std::pair<Id, std::int64_t>> known;
  known.clear();
  for (const Id id : group.nodes) {
    const Node& node = program[id];
    const std::span<const Id> operands = schedule.placement.operands(id);
    for (std::size_t i = 0; i < operands.size(); ++i) {
      const ir::Layout& layout = schedule.placement.layout(operands[i]);
      const std::pair place(layout.base, layout.offset);
      if (is_virtual(program[layout.base]) || std::ranges::find(known, place) != known.end()) continue;
      known.push_back(place);
      std::int64_t elements = distinct_elements(program[operands[i]].shape, layout.strides);
      if (node.op == Op::Gather && i == 0) elements = std::min(elements, node.shape.numel());
      bytes += elements * size_of(program[layout.base].dtype);
    }
    known.emplace_back(id, 0);
    if (node.op == Op::ScatterAdd) {
      bytes += 2 * std::min(size(id), size(node.inputs.back()));  // It reads and writes only what it adds to.
    } else if (schedule.stored[id] && node.op != Op::Check) {
      bytes += size(id);
    }
    for (const Id result : schedule.placement.results(id)) bytes += size(result);
  }
  return bytes;
}

/// The node that stands for a group: its anchor, or else the last of those that do the most work.
Id main_node(const ir::Program& program, const codegen::Schedule& schedule, const codegen::Group& group) {
  if (group.anchor != ir::no_id) return group.anchor;
  const auto weight = [&](Id id) { return std::pair(!schedule.per_row[id], info(program[id].op).cost); };
  return *std::ranges::max_element(group.nodes | std::views::reverse, {}, weight);
}

ir::Label renamed(ir::Label module) {
  if (renames_in_force == nullptr) return module;
  const auto found = std::ranges::find(*renames_in_force, module, &ModuleRenames::value_type::first);
  return found == renames_in_force->end() ? module : found->second;
}

}  // namespace

RenameScope::RenameScope(const ModuleRenames& renames) : outer_(std::exchange(renames_in_force, &renames)) {}

RenameScope::~RenameScope() { renames_in_force = outer_; }

Description::Description(const ir::Program& program, const codegen::Schedule& schedule, const codegen::Group& group,
                         std::vector<KernelHandle> kernels) {
  const Id main = main_node(program, schedule, group);
  const Node& node = program[main];
  if (is_collective(node.op)) category_ = trace::Category::Collective;
  facts_.kernels = std::move(kernels);
  facts_.module = node.origin.module;
  facts_.bytes = bytes_of(program, schedule, group);
  facts_.ops.reserve(group.nodes.size());
  for (const Id id : group.nodes) {
    facts_.ops.push_back(program[id].op);
    facts_.flops += flops_of(program, id);
    // A forward value that is computed again serves the backward.
    facts_.role = std::max(facts_.role, program[id].origin.role);
  }
  if (group.anchor != ir::no_id) facts_.role = node.origin.role;

  const auto add_type = [&](DType dtype, const Shape& shape) {
    facts_.types.insert(facts_.types.end(), {static_cast<std::int64_t>(dtype), shape.size()});
    facts_.types.insert(facts_.types.end(), shape.begin(), shape.end());
  };
  facts_.types.reserve(8);
  if (multiplies(node.op) || is_region(node.op) || node.op == Op::Scan) {
    for (const Id input : node.inputs | std::views::take(2)) add_type(program[input].dtype, program[input].shape);
  } else {
    add_type(node.dtype, schedule.placement.domain(main));
  }
}

Description::Description(std::int64_t copied_bytes) {
  facts_.ops = {Op::Copy};
  facts_.types = {static_cast<std::int64_t>(DType::UInt8), 1, copied_bytes};
  facts_.role = ir::Role::Optimizer;
  facts_.bytes = 2 * copied_bytes;
}

Description::Description(Description&& other) noexcept
    : category_(other.category_), facts_(std::move(other.facts_)), text_(other.text_.exchange(nullptr)) {}

Description::~Description() { delete text_.load(); }

void Description::append(const Description& next) {
  if (facts_.stages.empty()) facts_.stages.emplace_back(facts_.module, facts_.flops);
  const bool is_largest =
      std::ranges::all_of(facts_.stages, [&](const auto& stage) { return stage.second < next.facts_.flops; });
  facts_.stages.emplace_back(next.facts_.module, next.facts_.flops);
  facts_.ops.insert(facts_.ops.end(), next.facts_.ops.begin(), next.facts_.ops.end());
  facts_.flops += next.facts_.flops;
  facts_.bytes += next.facts_.bytes;
  if (!is_largest) return;
  facts_.module = next.facts_.module;
  facts_.types = next.facts_.types;
}

const Description::Text& Description::text() const {
  const Text* existing = text_.load(std::memory_order_acquire);
  if (existing != nullptr) return *existing;

  std::vector<std::string_view> ops;
  std::vector<std::string_view> distinct;
  std::vector<std::string_view> kernels;
  const auto add_once = [](std::vector<std::string_view>& names, std::string_view name) {
    if (std::ranges::find(names, name) == names.end()) names.push_back(name);
  };
  for (const Op op : facts_.ops) add_once(distinct, ops.emplace_back(info(op).name));
  for (const KernelHandle& kernel : facts_.kernels) add_once(kernels, kernel->name());
  std::ranges::stable_partition(distinct, [](std::string_view name) { return name == info(Op::Matmul).name; });
  if (distinct.size() > ops_in_a_name) {
    distinct.resize(ops_in_a_name);
    distinct.back() = "...";
  }
  std::vector<std::string> types;
  for (auto at = facts_.types.begin(); at != facts_.types.end(); at += 2 + at[1]) {
    types.push_back(fmt::format("{}[{}]", static_cast<DType>(at[0]), fmt::join(at + 2, at + 2 + at[1], ", ")));
  }

  auto made = std::make_unique<Text>();
  made->name = fmt::to_string(fmt::join(distinct, " "));
  made->args.add("ops", fmt::to_string(fmt::join(ops, " ")))
      .add("shapes", fmt::to_string(fmt::join(types, " ")))
      .add("role", role_names[static_cast<std::size_t>(facts_.role)])
      .add("flops", facts_.flops)
      .add("bytes", facts_.bytes);
  if (!kernels.empty()) made->args.add("kernels", fmt::to_string(fmt::join(kernels, " ")));
  return text_.compare_exchange_strong(existing, made.get()) ? *made.release() : *existing;
}

void Description::add_to(trace::Args& args) const {
  if (const ir::Label module = renamed(facts_.module); module != 0) args.add("module", ir::text_of(module));
  args.add(text().args);
  if (facts_.stages.empty()) return;
  std::map<std::string_view, std::int64_t> shares;
  for (const auto& [module, flops] : facts_.stages) shares[ir::text_of(renamed(module))] += flops;
  for (const auto& [path, flops] : shares) {
    if (shares.size() > 1 && !path.empty()) args.add(std::string("flops in ").append(path), flops);
  }
}

}  // namespace warmfuse::exec
