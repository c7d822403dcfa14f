#include <algorithm>
#include <array>
#include <string>

#include "ir/layout.h"
#include "jit/cuda/lowering.h"
#include "support/arithmetic.h"
#include "support/error.h"
#include "support/settings.h"

namespace warmfuse::exec::cuda {
namespace {

using namespace codegen::cuda;
using ir::AttentionOperand;
using ir::Op;

bool uses_tensor_cores(const Gpu& gpu, DType dtype) {
  return is_half(dtype) && gpu.properties.architecture >= 80 && settings().cuda_tensor_cores;
}

std::optional<AttentionTiling> tiling_of(const Gpu& gpu, const ir::Program& program, const ir::Node& region,
                                         AttentionPass pass) {
  const ir::Node& key = program[region.inputs[AttentionOperand::key]];
  return choose_tiling(pass, key.dtype, key.shape.back(), program[region.inputs[AttentionOperand::value]].shape.back(),
                       uses_tensor_cores(gpu, key.dtype), gpu.properties.most_shared_bytes);
}

std::string way_with(const AttentionTiling& tiling) {
  return fmt::format("{} warps and tiles of {}", tiling.warps, tiling.tile);
}

struct Operand {
  Place place;
  Place key;
  Shape strides;
};

class AttentionLowering {
 public:
  AttentionLowering(Lowering& lowering, ir::Id id)
      : lowering_(lowering),
        program_(lowering.program),
        node_(program_[id]),
        query_(program_[node_.inputs[AttentionOperand::query]].shape),
        value_(program_[node_.inputs[AttentionOperand::value]].shape),
        rank_(query_.size()),
        group_(ir::heads_per_key(program_, node_)),
        operands_(attention_first_side, {.place = {}, .key = {}, .strides = Shape::filled(rank_, 0)}) {
    spec_.form = ir::AttentionForm::of(node_);
    spec_.dtype = program_[node_.inputs[AttentionOperand::query]].dtype;
    spec_.batch_rank = rank_ - (group_ > 1 ? 1 : 2);
    spec_.tensor_cores = uses_tensor_cores(lowering.gpu, spec_.dtype);
    spec_.aligned = true;
    const std::span<const ir::Id> sides = sides_of(node_);
    for (std::size_t i = 0; i < node_.inputs.size() - sides.size(); ++i) add_input(i);
    for (const ir::Id side : sides) add_side(layout(side));
  }

  /// A result may be `no_id`.
  void launch(AttentionPass pass, ir::Id first_result, ir::Id second_result) {
    spec_.pass = pass;
    spec_.tiling = tiling_of(lowering_.gpu, program_, node_, pass).value();
    set_result(attention_first_result, first_result, true);
    set_result(attention_first_result + 1, second_result, pass != AttentionPass::Forward);

    const std::int64_t queries = query_[rank_ - 2];
    const std::int64_t keys = value_[rank_ - 2];
    const std::int64_t batches = query_.product(0, rank_ - 2);
    Words words;
    words.add(queries).add(keys).add(query_.back()).add(value_.back());
    // Heads that share a key get an axis of their own, along which key and value do not move.
    const Shape dims = group_ > 1 ? query_.with(-3, query_[-3] / group_).inserted(rank_ - 2, group_) : query_;
    for (int axis = 0; axis < spec_.batch_rank; ++axis) words.add(dims[axis]);
    words.add(batches);
    for (std::size_t number = 0; number < operands_.size(); ++number) {
      const Operand& operand = operands_[number];
      Shape strides = operand.strides;
      if (group_ > 1) {
        const bool is_shared = number == AttentionOperand::key || number == AttentionOperand::value;
        strides = is_shared ? strides.inserted(rank_ - 2, 0) : strides.inserted(rank_ - 3, strides[-3] * group_);
      }
      words.add(operand.place).add(operand.key);
      for (const std::int64_t stride : strides) words.add(stride);
    }
    std::vector<Written> results;
    for (const ir::Id id : {first_result, second_result}) {
      if (id == ir::no_id) continue;
      const Place place = lowering_.place_of({.base = id});
      results.push_back({place, program_[id].dtype, {program_[id].shape.numel()}, {1}});
    }
    if (batches * queries * keys < least_tuned_elements || value_.back() == 0 || query_.back() == 0) results.clear();

    const std::vector<AttentionTiling> tilings = other_tilings(spec_, lowering_.gpu.properties.most_shared_bytes);
    const auto rivals = [tilings] {
      std::vector<std::string> ways;
      ways.reserve(tilings.size());
      for (const AttentionTiling& tiling : tilings) ways.push_back(way_with(tiling));
      return ways;
    };
    const std::int64_t own_rows = pass == AttentionPass::Keys ? keys : queries;
    const auto lower = [=, usual = spec_](LaunchWriter& writer, std::string_view way) {
      AttentionSpec spec = usual;
      if (const auto found = std::ranges::find(tilings, way, way_with); found != tilings.end()) spec.tiling = *found;
      const AttentionTiling& tiling = spec.tiling;
      const std::int64_t blocks = divide_up(own_rows, 16 * tiling.warps) * batches * tiling.splits;
      writer.launch(spec, {.blocks = blocks, .threads = 32 * tiling.warps, .shared_bytes = tiling.shared_bytes}, words);
      return true;
    };
    cache::Hasher bucket;
    add_to_bucket(bucket.add(key_of(spec_)), {batches, queries, keys});
    lowering_.choose({.name = fmt::format("{} over {}", name_of(spec_), query_),
                      .bucket = bucket.finish(),
                      .rivals = rivals,
                      .lower = lower,
                      .results = std::move(results),
                      .precision = spec_.dtype});
  }

 private:
  const ir::Layout& layout(ir::Id id) const { return lowering_.schedule.placement.layout(id); }

  void add_input(std::size_t number) {
    const ir::Layout& input = layout(node_.inputs[number]);
    operands_[number] = {.place = lowering_.place_of(input), .key = {}, .strides = input.strides};
    if (number > AttentionOperand::gradient) return;
    const auto whole_pieces = [&](std::int64_t elements) { return elements * size_of(spec_.dtype) % 16 == 0; };
    spec_.aligned = spec_.aligned && whole_pieces(input.offset) &&
                    whole_pieces(program_[node_.inputs[number]].shape.back()) &&
                    std::all_of(input.strides.begin(), input.strides.end() - 1, whole_pieces);
  }

  void add_side(const ir::Layout& side) {
    using Kind = AttentionSide::Kind;
    const ir::Node& base = program_[side.base];
    Operand& operand =
        operands_.emplace_back(Operand{.place = {zero_slot, side.offset}, .key = {}, .strides = side.strides});
    AttentionSide& spec = spec_.sides.emplace_back(AttentionSide{.dtype = base.dtype});
    if (base.op == Op::Constant) {
      spec.bits = base.attrs.as<ir::attr::Constant>().bits;
    } else if (has(base.op, ir::Positional)) {
      spec.kind = base.op == Op::Iota ? Kind::Position : Kind::Random;
      operand.key = lowering_.place_of({.base = side.base});
    } else {
      spec.kind = std::ranges::count(side.strides, 0) == rank_ ? Kind::Uniform : Kind::Memory;
      operand.place = lowering_.place_of(side);
    }
  }

  /// The region's large results have their positions outside their heads.
  void set_result(int number, ir::Id id, bool heads_inside) {
    operands_[number].place = id == ir::no_id ? Place() : lowering_.place_of({.base = id});
    if (id == ir::no_id) return;
    const Shape& strides = layout(id).strides;
    operands_[number].strides = heads_inside ? ir::permuted(strides, ir::heads_inside(rank_)) : strides;
  }

  Lowering& lowering_;
  const ir::Program& program_;
  const ir::Node& node_;
  Shape query_;
  Shape value_;
  int rank_;
  std::int64_t group_;
  AttentionSpec spec_;
  std::vector<Operand> operands_;
};

}  // namespace

bool attention_fits(const Gpu& gpu, const ir::Program& program) {
  // A forward that fits may have a backward that does not, so each asks for all three passes.
  return std::ranges::all_of(program.nodes, [&](const ir::Node& node) {
    const auto fits = [&](AttentionPass pass) { return tiling_of(gpu, program, node, pass).has_value(); };
    return !is_region(node.op) ||
           (fits(AttentionPass::Forward) && fits(AttentionPass::Queries) && fits(AttentionPass::Keys));
  });
}

void lower_attention(Lowering& lowering, ir::Id region) {
  // Without the pass that merges equal nodes, a result may be asked for more than once.
  std::array<std::vector<ir::Id>, 3> results;
  for (const ir::Id id : lowering.schedule.placement.results(region))
    results[lowering.program[id].attrs.as<ir::attr::Number>().number].push_back(id);
  const auto nth = [&](std::size_t number, std::size_t i) {
    return i < results[number].size() ? results[number][i] : ir::no_id;
  };

  AttentionLowering attention(lowering, region);
  if (lowering.program[region].op == Op::Attention) return attention.launch(AttentionPass::Forward, region, nth(1, 0));
  attention.launch(AttentionPass::Queries, region, ir::no_id);
  for (std::size_t i = 0; i < std::max(results[1].size(), results[2].size()); ++i) {
    attention.launch(AttentionPass::Keys, nth(AttentionOperand::key, i), nth(AttentionOperand::value, i));
  }
}

}  // namespace warmfuse::exec::cuda
