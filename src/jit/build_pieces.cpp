#include "jit/build_pieces.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "ir/layout.h"
#include "jit/piece_list.h"
#include "passes/cut_pieces.h"

namespace warmfuse::exec {
namespace {

using namespace ir;
using passes::Cutting;

/// A kernel that indexes a table's rows does not know how many there are. So a piece is told this many, whatever the
/// table has, and serves them all.
constexpr std::int64_t nominal_rows = 2;

class PieceBuilder {
 public:
  PieceBuilder(const Program& whole, const Cutting& cutting, PieceStore& store)
      : whole_(whole), cutting_(cutting), store_(store), layouts_(whole.size()), notes_(whole.size()) {}

  std::optional<Built> run() {
    for (const Id input : inputs_of(whole_)) {
      const int block = add_block(0);
      list_.blocks[block].slot = first_input_slot + inputs_++;
      settle(input, {.base = block, .strides = layout_of(whole_, input, layouts_).value().strides});
    }
    for (const Update& update : whole_.updates) uses_[layouts_[update.target].base].target = update.target;
    for (const auto& [kind, first, end] : std::span(cutting_.pieces).first(cutting_.pieces.size() - 1)) {
      if (kind == Cutting::Kind::Join) {
        add_join(cutting_.order[first]);
      } else if (kind == Cutting::Kind::Plain || !add_scatter_in_place(first)) {
        add_plain(first, end);
      }
    }
    if (!add_last(cutting_.pieces.back().first)) return std::nullopt;
    return finish();
  }

 private:
  enum class Whereabouts : std::uint8_t { Unknown, Known, NeedsCopy };
  struct Notes {
    Whereabouts whereabouts = Whereabouts::Unknown;
    /// Its node in the piece of that number.
    int piece = -1;
    Id local = no_id;
  };
  struct BlockUse {
    int last = -1;
    /// The Input whose update overwrites it.
    Id target = no_id;
  };

  // Where values lie. The base of a layout is a block.

  int add_block(std::int64_t bytes) {
    list_.blocks.push_back({.bytes = bytes});
    uses_.emplace_back();
    return static_cast<int>(uses_.size()) - 1;
  }

  void settle(Id id, const Layout& layout) {
    layouts_[id] = layout;
    notes_[id].whereabouts = Whereabouts::Known;
    int& last = uses_[list_.outermost({.block = layout.base, .offset = 0}).block].last;
    last = std::max(last, cutting_.last_uses[cutting_.bases[id]]);
  }

  /// Whether an earlier piece or the caller has left the value in memory, so that strides show it.
  bool locate(Id id) {
    if (notes_[cutting_.bases[id]].whereabouts != Whereabouts::Known) return false;
    views_.clear();
    for (Id view = id; notes_[view].whereabouts == Whereabouts::Unknown; view = whole_[view].inputs[0])
      views_.push_back(view);
    for (const Id view : views_ | std::views::reverse) {
      const bool is_shown = notes_[whole_[view].inputs[0]].whereabouts == Whereabouts::Known;
      const std::optional<Layout> layout = is_shown ? layout_of(whole_, view, layouts_) : std::nullopt;
      notes_[view].whereabouts = layout ? Whereabouts::Known : Whereabouts::NeedsCopy;
      if (layout) layouts_[view] = *layout;
    }
    return notes_[id].whereabouts == Whereabouts::Known;
  }

  std::int64_t bytes_of(Id id) const { return whole_[id].shape.numel() * size_of(whole_[id].dtype); }
  PieceList::Port port_of(Id id) const {
    return {.block = layouts_[id].base, .offset = layouts_[id].offset * size_of(whole_[id].dtype)};
  }

  /// Whether the value is all of a temporary block, in order.
  bool fills_block(Id id) {
    if (!locate(id)) return false;
    const PieceList::Block& block = list_.blocks[layouts_[id].base];
    return block.slot == zero_slot && block.whole < 0 && block.bytes == bytes_of(id) && block.bytes > 0 &&
           layouts_[id].offset == 0 && is_dense(whole_[id].shape, layouts_[id].strides);
  }

  // The piece that is being written.

  void begin_piece(Role role) {
    ++piece_number_;
    role_ = role;
    piece_.nodes.clear();
    piece_.outputs.clear();
    piece_.updates.clear();
    ports_.clear();
    slots_.clear();
  }

  Id append(const Node& node) {
    Node& added = piece_.nodes.emplace_back(node);
    added.tracked = false;
    added.origin.role = role_;
    if (kind(node.op) == OpKind::Source) added.origin.module = 0;
    return piece_.size() - 1;
  }

  Id name(Id id, Id local) {
    notes_[id].piece = piece_number_;
    return notes_[id].local = local;
  }

  Id add_input(Id id, const Shape& shape) {
    ports_.push_back(port_of(id));
    const Id target = uses_[layouts_[id].base].target;
    reads_alias_of_target_ = reads_alias_of_target_ || (makes_updates_ && target != no_id && target != id);
    return append(
        {.op = Op::Input, .dtype = whole_[id].dtype, .shape = shape, .attrs = attr::Strides{layouts_[id].strides}});
  }

  /// Where a view starts is then no part of the piece. But the memory plan must see what an update overwrites.
  bool enters_as_input(Id id) {
    const Id base = cutting_.bases[id];
    return locate(id) && !(makes_updates_ && id != base && uses_[layouts_[base].base].target == base);
  }

  Id bring(Id id) {
    std::vector<Id> views;
    for (; notes_[id].piece != piece_number_ && cutting_.bases[id] != id && !enters_as_input(id);
         id = whole_[id].inputs[0])
      views.push_back(id);
    if (notes_[id].piece != piece_number_) {
      const Node& node = whole_[id];
      name(id, is_virtual(node) ? append(node) : add_input(id, node.shape));
      if (has(node.op, ReadsSlot)) {
        piece_.nodes.back().attrs = attr::Slot{std::ssize(slots_)};
        slots_.push_back(node.attrs.as<attr::Slot>().index);
      }
    }
    Id local = notes_[id].local;
    for (const Id view : views | std::views::reverse) {
      if (!has(whole_[view].op, KeepsValue)) {
        const Id operand = std::exchange(local, append(whole_[view]));
        piece_.nodes.back().inputs[0] = operand;
      }
      name(view, local);
    }
    return local;
  }

  Id copy_node(Id id) {
    const Node& node = whole_[id];
    const Id table = node.inputs[0];
    const bool reads_rows = node.op == Op::Gather && node.attrs.as<attr::Axis>().axis == 0 && bytes_of(table) > 0 &&
                            !makes_updates_ && locate(table);
    IdList inputs;
    for (const Id input : node.inputs) {
      const bool is_table = reads_rows && inputs.empty();
      inputs.push_back(is_table ? add_input(table, whole_[table].shape.with(0, nominal_rows)) : bring(input));
    }
    const Id local = name(id, append(node));
    piece_.nodes.back().inputs = std::move(inputs);
    return local;
  }

  /// Null if it `may_wait`, and has no core yet.
  std::shared_ptr<const Core> core_of_piece(bool may_wait) {
    hasher_.clear();
    hash_into(hasher_, piece_);
    for (const Node& node : piece_.nodes) hasher_.add(node.origin.module);  // A trace names it.
    const cache::Key key = hasher_.finish();
    if (std::shared_ptr<const Core> found = store_.find(key)) return found;
    return may_wait && !store_.is_worth_building(piece_) ? nullptr : store_.build(key, piece_);
  }

  /// `ports_` has those of the results too.
  void add_step(std::shared_ptr<const Core> core) {
    list_.ports.insert(list_.ports.end(), ports_.begin(), ports_.end());
    list_.slots.insert(list_.slots.end(), slots_.begin(), slots_.end());
    list_.steps.push_back(
        {.core = std::move(core), .ports = static_cast<int>(ports_.size()), .slots = static_cast<int>(slots_.size())});
  }

  /// The piece's outputs are the `values`.
  void add_step(std::shared_ptr<const Core> core, std::span<const Id> values) {
    const std::size_t inputs = ports_.size();
    for (const std::int64_t bytes : core->result_bytes()) ports_.push_back({.block = add_block(bytes), .offset = 0});
    for (std::size_t i = 0; i < values.size(); ++i) {
      const OutputView& view = core->outputs()[i];
      const PieceList::Port port = ports_[view.index + (view.of_input ? 0 : inputs)];
      const std::int64_t offset = (port.offset + view.byte_offset) / size_of(view.dtype);
      settle(values[i], {.base = port.block, .offset = offset, .strides = view.strides});
    }
    add_step(std::move(core));
  }

  // The kinds of pieces.

  void add_plain(int first, int end) {
    begin_piece(whole_[cutting_.order[first]].origin.role);
    std::vector<Id> values;
    for (const Id id : std::span(cutting_.order).subspan(first, end - first)) {
      const Id local = copy_node(id);
      if (cutting_.last_uses[id] < end) continue;
      values.push_back(id);
      piece_.outputs.push_back(local);
    }
    if (std::shared_ptr<const Core> core = core_of_piece(end - first > 1)) return add_step(std::move(core), values);
    for (int each = first; each < end; ++each) add_plain(each, each + 1);
  }

  /// It adds to its table where that lies, if nothing else needs the old one.
  bool add_scatter_in_place(int position) {
    const Id id = cutting_.order[position];
    const Node& node = whole_[id];
    const Id table = node.inputs[0];
    if (!fills_block(table) || uses_[layouts_[table].base].last > position || bytes_of(node.inputs[1]) == 0)
      return false;
    const int block = layouts_[table].base;
    begin_piece(node.origin.role);
    Node scatter = node;
    scatter.shape[0] = nominal_rows;
    scatter.inputs = {add_input(table, scatter.shape), bring(node.inputs[1]), bring(node.inputs[2])};
    piece_.nodes.front().attrs = attr::Strides{dense_strides(scatter.shape)};
    piece_.updates.push_back({.target = 0, .value = append(scatter)});
    const auto is_in_table = [&](const PieceList::Port& port) { return list_.outermost(port).block == block; };
    if (std::ranges::count_if(ports_, is_in_table) > 1) return false;
    std::shared_ptr<const Core> core = core_of_piece(false);
    // Any other plan would copy the table, as if it had the nominal rows.
    if (core->report().instructions != 1 || core->report().workspace_bytes != 0) return false;
    add_step(std::move(core));
    settle(id, layouts_[table]);
    return true;
  }

  /// A part that has a block to itself is computed straight into its place.
  void add_join(Id id) {
    const Node& node = whole_[id];
    const int joined = add_block(bytes_of(id));
    std::int64_t offset = 0;
    for (const Id part : node.inputs) {
      if (fills_block(part)) {
        const int block = layouts_[part].base;
        list_.blocks[block].whole = joined;
        list_.blocks[block].offset = offset;
        uses_[joined].last = std::max(uses_[joined].last, uses_[block].last);
      } else if (bytes_of(part) > 0) {
        begin_piece(node.origin.role);
        const Id source = bring(part);
        piece_.outputs.push_back(append({.op = Op::Copy,
                                         .dtype = node.dtype,
                                         .shape = whole_[part].shape,
                                         .inputs = {source},
                                         .origin = node.origin}));
        ports_.push_back({.block = joined, .offset = offset});
        add_step(core_of_piece(false));
      }
      offset += bytes_of(part);
    }
    settle(id, {.base = joined, .strides = dense_strides(node.shape)});
  }

  /// It makes the updates, and the outputs that do not lie in memory yet, or in memory that an update overwrites.
  bool add_last(int first) {
    const int end = static_cast<int>(cutting_.order.size());
    const Role role = first < end ? whole_[cutting_.order[first]].origin.role : Role::Forward;
    if (first < end && whole_.updates.empty()) add_plain(std::exchange(first, end), end);
    begin_piece(role);
    makes_updates_ = true;
    for (const Id id : std::span(cutting_.order).subspan(first)) copy_node(id);
    std::vector<Id> values;
    for (const Id output : whole_.outputs) {
      if (locate(output) && uses_[layouts_[output].base].target == no_id) continue;
      values.push_back(output);
      piece_.outputs.push_back(bring(output));
    }
    for (const auto& [target, value] : whole_.updates) piece_.updates.push_back({bring(target), bring(value)});
    if (reads_alias_of_target_) return false;
    if (piece_.size() > 0) add_step(core_of_piece(false), values);
    return true;
  }

  Built finish() {
    std::vector<std::int64_t> result_bytes;
    std::vector<OutputView> outputs;
    for (const Id id : whole_.outputs) {
      const auto [number, offset] = list_.outermost(port_of(id));
      PieceList::Block& block = list_.blocks[number];
      if (block.slot == zero_slot) {
        block.slot = first_input_slot + inputs_ + static_cast<int>(result_bytes.size());
        result_bytes.push_back(block.bytes);
      }
      outputs.push_back({.of_input = number < inputs_,
                         .index = block.slot - first_input_slot - (number < inputs_ ? 0 : inputs_),
                         .byte_offset = offset,
                         .dtype = whole_[id].dtype,
                         .shape = whole_[id].shape,
                         .strides = layouts_[id].strides});
    }
    Built built = link_pieces(std::move(list_));
    built.result_bytes = std::move(result_bytes);
    built.outputs = std::move(outputs);
    return built;
  }

  const Program& whole_;
  const Cutting& cutting_;
  PieceStore& store_;
  PieceList list_;
  int inputs_ = 0;
  /// Per block.
  std::vector<BlockUse> uses_;
  PerNode<Layout> layouts_;
  PerNode<Notes> notes_;
  std::vector<Id> views_;
  cache::Hasher hasher_;

  Program piece_;
  int piece_number_ = 0;
  Role role_ = Role::Forward;
  std::vector<PieceList::Port> ports_;
  std::vector<std::int64_t> slots_;
  bool makes_updates_ = false;
  /// An earlier piece has passed an update's target on as it is, which the last one's memory plan could not know.
  bool reads_alias_of_target_ = false;
};

}  // namespace

std::optional<Built> build_pieces(const Program& program, PieceStore& store) {
  const std::optional<Cutting> cutting = passes::cut_pieces(program);
  return cutting ? PieceBuilder(program, *cutting, store).run() : std::nullopt;
}

cache::Key outline_of(const Program& program) {
  thread_local cache::Hasher hasher;
  hasher.clear();
  for (const Node& node : program.nodes) hasher.add(node.op).add_all(node.inputs);
  return hasher.add_all(program.outputs).finish();
}

}  // namespace warmfuse::exec
