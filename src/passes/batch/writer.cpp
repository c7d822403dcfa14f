#include "passes/batch/writer.h"

#include <algorithm>
#include <map>
#include <unordered_map>

#include "ir/batching.h"
#include "passes/batch/router.h"

namespace warmfuse::passes::batch {
namespace {

using namespace ir;

class BatchWriter {
 public:
  BatchWriter(const Program& recorded, const Survey& survey)
      : recorded_(recorded), survey_(survey), router_(recorded, survey, builder_) {}

  BatchedProgram run(const Agenda& agenda) {
    builder_.program.nodes.reserve(4 * agenda.batches.size());
    for (const Agenda::Batch& batch : agenda.batches) {
      members_ = agenda.members(batch);
      site_ = batch.site;
      axis_ = axis_of_rows(first(), survey_[members_[0]].way);
      builder_.origin = first().origin;
      builder_.tracking = first().tracked;
      if (!router_.is_settled(members_[0])) router_.settle(members_, write_batch());
      if (first().op == Op::Scan) write_scan_results();
    }
    const auto result = [&](Id id) {
      builder_.origin = recorded_[id].origin;
      return router_.take(id, {}).id;
    };
    for (const Id output : survey_.outputs) builder_.program.outputs.push_back(result(output));
    for (const auto& [target, value] : survey_.updates)
      builder_.program.updates.push_back({.target = result(target), .value = result(value)});
    InputFeed feed = router_.finish();
    return {.program = std::move(builder_.program), .feed = std::move(feed)};
  }

 private:
  const Node& first() const { return recorded_[members_[0]]; }
  std::int64_t size() const { return std::ssize(members_); }
  Id operand(Id member, std::size_t slot) const { return survey_.operands(member)[slot]; }
  /// From the axis of the rows on.
  Shape shape_of(Id id) const { return Shape(std::span(recorded_[id].shape).subspan(axis_)); }
  std::int64_t width_of_rows(Id id) const { return step_of(recorded_[id].shape, axis_); }
  bool all_members(const auto& holds) const { return std::ranges::all_of(members_, holds); }
  Router::Reader reader(std::size_t slot) {
    const Item& item = survey_[members_[0]];
    const bool may_repeat = item.way != Way::Alone && !item.is_fixed;
    return {.reach = item.reach, .uses_pool = may_repeat ? &uses_pool_[{site_, slot}] : nullptr};
  }

  Value write_batch() {
    const Item& item = survey_[members_[0]];
    if (item.way == Way::Join || item.way == Way::Total) {
      const Value value = item.way == Way::Join ? join() : total();
      if (!first().tracked) return detach(value);
      return item.is_fixed ? builder_.add(Op::Alias, {value.id}) : value;
    }
    if (item.way == Way::RowDots) return row_dots();
    if (item.way == Way::RowMix) return row_mix();
    if (size() == 1) return alone();
    if (item.way != Way::Product &&
        !all_members([&](Id member) { return survey_[member].close_kind == item.close_kind; }))
      return ragged(along_of(first(), recorded_[operand(members_[0], 0)].shape, item.way).value());
    switch (item.way) {
      case Way::Rows: return first().shape.size() == 1 && have_equal_shapes() ? stack() : by_rows();
      case Way::Product: return same_op({rows_of(0).id, router_.take(item.weight, reader(1)).id});
      case Way::Lookup: return lookup();
      case Way::Scatter: return scatter();
      case Way::RowSum: return have_equal_shapes() ? stack() : row_sum();
      default: return stack();
    }
  }

  Value alone() {
    if (kind(first().op) == OpKind::Source) return router_.copy_source(members_[0]);
    Node node = first();
    for (std::size_t slot = 0; slot < node.inputs.size(); ++slot)
      node.inputs[slot] = router_.take(operand(members_[0], slot), reader(slot)).id;
    return builder_.append(std::move(node));
  }

  /// They follow their scan at once, here as in the recording.
  void write_scan_results() {
    const Id scan = router_.take(members_[0], {}).id;
    for (Id id = members_[0] + 1; id < recorded_.size() && has(recorded_[id].op, OfScan); ++id) {
      if (recorded_[id].inputs[0] != members_[0]) break;
      Node result = recorded_[id];
      result.inputs = {scan};
      router_.settle({&id, 1}, builder_.append(std::move(result)));
    }
  }

  bool have_equal_shapes() const {
    const Id model = members_[0];
    return all_members([&](Id member) {
      return survey_[member].elements == survey_[model].elements &&
             survey_[operand(member, 0)].elements == survey_[operand(model, 0)].elements;
    });
  }

  /// Reads `node_of(member)` for each member.
  void read_each(const auto& node_of) {
    reads_.clear();
    for (const Id member : members_) {
      const Id node = node_of(member);
      reads_.push_back({.node = node, .count = survey_[node].elements});
    }
  }

  /// The reads, as rows of the kind that `shape` has.
  Value take_rows(std::size_t slot, const Shape& shape) {
    std::int64_t elements = 0;
    for (const Router::Read& read : reads_) elements += read.count;
    return router_.take(reads_, shape.with(0, elements / width_of(shape)), reader(slot));
  }
  Value take_rows(std::size_t slot) { return take_rows(slot, shape_of(reads_[0].node)); }

  Value rows_of(std::size_t slot) {
    read_each([&](Id member) { return operand(member, slot); });
    return take_rows(slot);
  }

  Value rows_of(std::size_t slot, const Shape& shape) {
    read_each([&](Id member) { return operand(member, slot); });
    return take_rows(slot, shape);
  }

  Value same_op(IdList inputs, const Shape& shape) {
    std::int64_t elements = 0;
    for (const Id member : members_) elements += survey_[member].elements;
    const Node& node = first();
    const Attributes attrs = axis_ > 0 ? attr::Axis{0} : node.attrs;
    return builder_.add(node.op, node.dtype, shape.with(0, elements / width_of(shape)), std::move(inputs), attrs);
  }
  Value same_op(IdList inputs) { return same_op(std::move(inputs), shape_of(members_[0])); }

  /// The operands of Broadcasts, each with as many rows as its Broadcast.
  Value before_broadcasts(const auto& broadcast_of, std::size_t slot) {
    const std::int64_t stretched = width_of_rows(broadcast_of(members_[0]));
    const std::int64_t width = width_of_rows(operand(broadcast_of(members_[0]), 0));
    reads_.clear();
    for (const Id member : members_) {
      const Id node = broadcast_of(member);
      reads_.push_back({.node = operand(node, 0), .count = survey_[node].elements / stretched * width});
    }
    return take_rows(slot);
  }

  Value by_rows() {
    if (first().op == Op::Broadcast) return same_op({before_broadcasts(std::identity(), 0).id});
    IdList inputs;
    for (std::size_t slot = 0; slot < first().inputs.size(); ++slot) inputs.push_back(rows_of(slot).id);
    return same_op(std::move(inputs));
  }

  Value stack() {
    std::vector<BatchOperand> operands;
    for (std::size_t slot = 0; slot < first().inputs.size(); ++slot) {
      const Id model = operand(members_[0], slot);
      if (all_members([&](Id member) { return operand(member, slot) == model; })) {
        operands.push_back({.value = router_.take(model, {.reach = reader(slot).reach})});
        continue;
      }
      read_each([&](Id member) { return operand(member, slot); });
      const Shape shape = recorded_[model].shape.inserted(0, size());
      operands.push_back({.value = router_.take(reads_, shape, reader(slot)), .is_stacked = true});
    }
    return ir::batch(builder_, first(), operands, size());
  }

  /// The members' indices into a table that has their own tables from the rows `starts` on. An index that is the same
  /// along each row stays so, as kernels then move whole rows.
  Value shifted_indices(std::span<const std::int64_t> starts) {
    const auto index_of = [&](Id member) { return operand(member, 1); };
    const Shape example = shape_of(index_of(members_[0]));
    const bool is_per_row = all_members([&](Id member) {
      const Node& index = recorded_[index_of(member)];
      return index.op == Op::Broadcast && width_of_rows(index.inputs[0]) == 1;
    });
    Value index = is_per_row ? before_broadcasts(index_of, 1) : rows_of(1);
    if (std::ranges::max(starts) > 0) {
      std::vector<std::int64_t> shifts;
      for (std::size_t i = 0; i < members_.size(); ++i)
        shifts.insert(shifts.end(), survey_[index_of(members_[i])].elements / width_of(example), starts[i]);
      index = index + router_.row_numbers(shifts, index.shape());
    }
    return broadcast(index, example.with(0, index.shape()[0]));
  }

  Value lookup() {
    const std::int64_t width = width_of_rows(members_[0]);
    std::unordered_map<Id, std::int64_t> tables;
    std::vector<std::int64_t> starts;
    std::int64_t rows = 0;
    reads_.clear();
    for (const Id member : members_) {
      const Id table = operand(member, 0);
      const auto [entry, is_new] = tables.try_emplace(table, rows);
      starts.push_back(entry->second);
      if (!is_new) continue;
      reads_.push_back({.node = table, .count = survey_[table].elements});
      rows += survey_[table].elements / width;
    }
    const Value table = take_rows(0);
    return same_op({table.id, shifted_indices(starts).id});
  }

  Value scatter() {
    std::vector<std::int64_t> starts{0};
    for (const Id member : members_.first(members_.size() - 1))
      starts.push_back(starts.back() + survey_[member].elements / width_of_rows(members_[0]));
    return same_op({rows_of(0).id, shifted_indices(starts).id, rows_of(2).id});
  }

  Value sum_of_segments(Value rows, std::span<const std::int64_t> lengths) {
    std::vector<std::int64_t> owners;
    for (std::int64_t i = 0; i < std::ssize(lengths); ++i) owners.insert(owners.end(), lengths[i], i);
    const Value zeros = builder_.constant(0, rows.dtype(), rows.shape().with(0, std::ssize(lengths)));
    return scatter_add(zeros, router_.row_numbers(owners, rows.shape()), rows, 0);
  }

  /// Adds up the `rows` of each member, which has `count_of(member)` of them.
  Value sum_by_member(Value rows, const auto& count_of) {
    std::vector<std::int64_t> lengths(members_.size());
    std::ranges::transform(members_, lengths.begin(), count_of);
    return sum_of_segments(rows, lengths);
  }

  Value row_sum() {
    Value rows = rows_of(0);
    const std::int64_t width = width_of(rows.shape());
    if (const std::int64_t last = first().attrs.as<attr::Axes>().last; last > 1)
      rows = builder_.add(Op::Sum, {rows.id}, attr::Axes{1, last});
    return sum_by_member(rows, [&](Id member) { return survey_[operand(member, 0)].elements / width; });
  }

  /// For members that differ in more than their first axis.
  Value ragged(Along along) {
    if (along.segments) return by_segments(along);
    // An elementwise op keeps its last axis if it can, along which a bias is the same for all rows.
    const auto ends_alike = [&](Id member) { return recorded_[member].shape.back() == first().shape.back(); };
    if (along.first == first().shape.size() && all_members(ends_alike)) --along.first;
    const auto as_rows = [&](Shape shape) {
      std::fill_n(shape.begin(), along.first, 1);
      return shape;
    };
    IdList inputs;
    for (std::size_t slot = 0; slot < first().inputs.size(); ++slot)
      inputs.push_back(rows_of(slot, as_rows(recorded_[operand(members_[0], slot)].shape)).id);
    return same_op(std::move(inputs), as_rows(first().shape));
  }

  /// A reduction or a Broadcast, whose long side is rows in segments, and whose short side has a row for each of those.
  Value by_segments(const Along& along) {
    const bool stretches = first().op == Op::Broadcast;
    std::vector<std::int64_t> lengths;
    for (const Id member : members_) {
      const Shape& shape = recorded_[stretches ? member : operand(member, 0)].shape;
      lengths.insert(lengths.end(), shape.product(0, along.first), shape.product(along.first, along.last));
    }
    const auto [shortest, longest] = std::ranges::minmax(lengths);
    const std::int64_t width = step_of(first().shape, along.last - 1);
    const Shape grid{std::ssize(lengths), longest, width};
    const Value rows = rows_of(0, shortest == longest ? grid.with(1, stretches ? 1 : longest) : Shape{0, width});
    if (shortest == longest) return stretches ? broadcast(rows, grid) : reduce(first().op, rows, {1});
    if (first().op == Op::Sum) return sum_of_segments(rows, lengths);
    std::vector<std::int64_t> sources;
    for (std::int64_t segment = 0, start = 0; segment < grid[0]; start += lengths[segment++]) {
      for (std::int64_t i = 0; i < (stretches ? lengths[segment] : longest); ++i)
        sources.push_back(stretches ? segment : start + std::min(i, lengths[segment] - 1));
    }
    const Value spread = gather(rows, router_.row_numbers(sources, {std::ssize(sources), width}), 0);
    return stretches ? spread : reduce(first().op, reshape(spread, grid), {1});
  }

  Value row_dots() {
    const Value rows = cast(rows_of(0), first().dtype);
    reads_.clear();
    for (const Id member : members_)
      reads_.push_back({.node = operand(member, 1), .count = survey_[operand(member, 0)].elements});
    return reduce(Op::Sum, rows * cast(take_rows(1, rows.shape()), first().dtype), {1});
  }

  Value row_mix() {
    const Value rows = cast(rows_of(0), first().dtype);
    const Value weights = cast(rows_of(1, {0, 1}), first().dtype);
    return sum_by_member(rows * broadcast(weights, rows.shape()),
                         [&](Id member) { return survey_[operand(member, 1)].elements; });
  }

  void read_all_operands() {
    reads_.clear();
    for (const Id member : members_) {
      for (const Id node : survey_.operands(member)) reads_.push_back({.node = node, .count = survey_[node].elements});
    }
  }

  Value join() {
    read_all_operands();
    const Value rows = take_rows(0);
    return size() == 1 ? reshape(rows, first().shape) : rows;
  }

  Value total() {
    read_all_operands();
    const Shape shape{std::ssize(reads_), first().shape.numel()};
    const Value terms = router_.take(reads_, shape, reader(0));
    if (size() == 1) return reshape(reduce(Op::Sum, terms, {0}), first().shape);
    return sum_by_member(terms, [&](Id member) { return survey_[member].operands; });
  }

  const Program& recorded_;
  const Survey& survey_;
  Builder builder_;
  Router router_;
  /// By site and slot.
  std::map<std::pair<int, std::size_t>, bool> uses_pool_;

  // Of the batch that is being written.
  std::span<const Id> members_;
  int site_ = 0;
  std::int64_t axis_ = 0;
  std::vector<Router::Read> reads_;
};

}  // namespace

BatchedProgram write_batches(const Program& recorded, const Survey& survey, const Agenda& agenda) {
  return BatchWriter(recorded, survey).run(agenda);
}

}  // namespace warmfuse::passes::batch
