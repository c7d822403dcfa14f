#include <algorithm>
#include <deque>

#include "ir/layout.h"
#include "ir/queries.h"
#include "ir/rewriter.h"
#include "passes/passes.h"

namespace warmfuse::passes {
namespace {

using namespace ir;

struct Draft;

/// Says which draft has each position along an axis: one for all, or each half has a tiling of its own. Tilings never
/// change, so those before and after a write share all but a few.
struct Tiling {
  Draft* source = nullptr;
  /// Where the source's first element goes.
  std::int64_t shift = 0;
  const Tiling* low = nullptr;
  const Tiling* high = nullptr;
};

/// A value that is written out only when something reads all of it: a Put, or a Reshape or Permute of a draft.
struct Draft {
  Op op = Op::Input;
  Shape shape = {};
  /// Of a Put.
  std::int64_t axis = 0;
  /// Of a Permute.
  Shape order = {};
  Origin origin = {};
  Draft* source = nullptr;
  const Tiling* tiling = nullptr;
  /// How many drafts it is made of, one inside the other.
  int depth = 0;
  Value value = {};
};

struct Range {
  std::int64_t first;
  std::int64_t last;

  std::int64_t length() const { return last - first; }
  Range low() const { return {first, first + length() / 2}; }
  Range high() const { return {first + length() / 2, last}; }
  bool meets(Range other) const { return first < other.last && other.first < last; }
};

struct Tile {
  const Tiling* leaf;
  Range range;
};

void list_tiles(const Tiling* tiling, Range whole, Range wanted, std::vector<Tile>& tiles) {
  if (!whole.meets(wanted)) return;
  if (tiling->source == nullptr) {
    list_tiles(tiling->low, whole.low(), wanted, tiles);
    list_tiles(tiling->high, whole.high(), wanted, tiles);
    return;
  }
  if (tiles.empty() || tiles.back().leaf != tiling) tiles.push_back({tiling, {std::max(whole.first, wanted.first), 0}});
  tiles.back().range.last = std::min(whole.last, wanted.last);
}

class WriteResolver {
 public:
  explicit WriteResolver(const Program& program) : old_(program), rewriter_(program), drafts_of_(program.size()) {}

  Program run() {
    PerNode<bool> is_result(old_.size());
    for (const Id result : result_nodes(old_)) is_result[result] = true;
    const PerNode<bool> live = live_nodes(old_);
    rewriter_.visit([&](Id id, Node&& node) -> Value {
      if (!live[id] && node.op != Op::Input) return {};  // It would have a draft written out for nothing.
      if (Draft* const draft = drafts_of_[id] = redraft(old_[id])) return is_result[id] ? write_out(*draft) : Value();
      for (std::size_t i = 0; i < node.inputs.size(); ++i) {
        if (Draft* const operand = drafts_of_[old_[id].inputs[i]]) node.inputs[i] = write_out(*operand).id;
      }
      return rewriter_.builder().append(std::move(node));
    });
    return rewriter_.finish();
  }

 private:
  // Enough for a write to one element of any tensor, and it bounds the recursion.
  static constexpr int max_depth = 3 * max_rank;

  /// Null for a node that stays as it is.
  Draft* redraft(const Node& node) {
    if (node.op == Op::Put) return overwritten(node, draft_of(node.inputs[0]), draft_of(node.inputs[1]));
    Draft* const operand = node.inputs.empty() ? nullptr : drafts_of_[node.inputs[0]];
    if (operand == nullptr || operand->op == Op::Input) return nullptr;
    if (node.op == Op::Alias) return operand;
    if (has(node.op, Rearranges)) return rearranged(node, *operand);
    if (node.op != Op::Slice) return nullptr;
    const auto [axis, start, step] = node.attrs.as<attr::Slice>();
    return step == 1 ? sliced(*operand, axis, {start, start + node.shape[axis]}) : nullptr;
  }

  Draft* add(const Draft& draft) {
    Draft& added = drafts_.emplace_back(draft);
    return added.depth > max_depth ? finished(write_out(added)) : &added;
  }
  Draft* finished(Value value) { return &drafts_.emplace_back(Draft{.shape = value.shape(), .value = value}); }
  Draft& draft_of(Id id) { return *(drafts_of_[id] != nullptr ? drafts_of_[id] : finished(rewriter_[id])); }
  const Tiling* one_tile(Draft& source, std::int64_t shift) {
    return &tilings_.emplace_back(Tiling{.source = &source, .shift = shift});
  }

  const Tiling* retiled(const Tiling* tiling, Range whole, const Tile& tile) {
    if (!whole.meets(tile.range)) return tiling;
    if (tile.range.first <= whole.first && whole.last <= tile.range.last) return tile.leaf;
    const bool is_leaf = tiling->source != nullptr;
    const Tiling* const low = retiled(is_leaf ? tiling : tiling->low, whole.low(), tile);
    const Tiling* const high = retiled(is_leaf ? tiling : tiling->high, whole.high(), tile);
    return &tilings_.emplace_back(Tiling{.low = low, .high = high});
  }

  Draft* overwritten(const Node& put, Draft& base, Draft& part) {
    const auto [axis, start] = put.attrs.as<attr::Put>();
    const bool goes_on = base.op == Op::Put && base.axis == axis;
    const Tiling* const before = goes_on ? base.tiling : one_tile(base, 0);
    const Tile tile{one_tile(part, start), {start, start + part.shape[axis]}};
    return add({.op = Op::Put,
                .shape = put.shape,
                .axis = axis,
                .origin = put.origin,
                .tiling = retiled(before, {0, put.shape[axis]}, tile),
                .depth = std::max(base.depth + (goes_on ? 0 : 1), part.depth + 1)});
  }

  /// A write through a view undoes the view's steps, and the next one takes them again.
  Draft* rearranged(const Node& node, Draft& operand) {
    const bool merges = operand.op == node.op;
    Draft& source = merges ? *operand.source : operand;
    Shape order;
    if (node.op == Op::Permute) order = node.attrs.as<attr::Order>().values;
    if (merges) order = permuted(operand.order, order);
    if (node.shape == source.shape && std::ranges::is_sorted(order)) return &source;
    return add({.op = node.op,
                .shape = node.shape,
                .order = order,
                .origin = node.origin,
                .source = &source,
                .depth = source.depth + 1});
  }

  Draft* sliced(Draft& draft, std::int64_t axis, Range range) {
    if (range.length() == draft.shape[axis]) return &draft;
    if (draft.op == Op::Put && draft.axis == axis) return joined(draft, range);
    return finished(slice(write_out(draft), axis, range.first, range.length()));
  }

  /// A range of a Put. If that takes a concatenation, later reads start from it.
  Draft* joined(Draft& put, Range range) {
    const std::int64_t axis = put.axis;
    const auto part_of = [&](const Tile& tile) {
      return sliced(*tile.leaf->source, axis,
                    {tile.range.first - tile.leaf->shift, tile.range.last - tile.leaf->shift});
    };
    std::vector<Tile> tiles;
    list_tiles(put.tiling, {0, put.shape[axis]}, range, tiles);
    if (tiles.size() == 1) return part_of(tiles[0]);
    std::vector<Value> parts;
    parts.reserve(tiles.size());
    for (const Tile& tile : tiles) parts.push_back(write_out(*part_of(tile)));
    Draft* const whole = finished(with_origin(put.origin, [&] { return concat(parts, axis); }));
    put.tiling = retiled(put.tiling, {0, put.shape[axis]}, {one_tile(*whole, range.first), range});
    return whole;
  }

  Value write_out(Draft& draft) {
    if (draft.value) return draft.value;
    if (draft.op == Op::Put) return draft.value = write_out(*joined(draft, {0, draft.shape[draft.axis]}));
    const Value source = write_out(*draft.source);
    return draft.value = with_origin(draft.origin, [&] {
             return draft.op == Op::Reshape ? reshape(source, draft.shape) : permute(source, draft.order);
           });
  }

  Value with_origin(Origin origin, FunctionRef<Value()> build) {
    std::swap(origin, rewriter_.builder().origin);
    const Value value = build();
    rewriter_.builder().origin = origin;
    return value;
  }

  const Program& old_;
  Rewriter rewriter_;
  PerNode<Draft*> drafts_of_;
  std::deque<Draft> drafts_;
  std::deque<Tiling> tilings_;
};

}  // namespace

Program resolve_writes(Program program) {
  if (!contains(program, Op::Put)) return program;
  return WriteResolver(program).run();
}

}  // namespace warmfuse::passes
