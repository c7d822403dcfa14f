#include "passes/batch/batch_examples.h"

#include <algorithm>
#include <map>
#include <unordered_map>

#include "ir/batching.h"
#include "passes/batch/agenda.h"
#include "passes/batch/router.h"

namespace warmfuse::passes {
namespace batch {
namespace {

using namespace ir;

// Batching moves values between batches, which pays only where it saves many ops that are mostly launch.
constexpr std::int64_t min_saved_ops = 32;
constexpr std::int64_t ops_per_copy = 3;
constexpr std::int64_t max_small_elements = 1 << 13;

class BatchWriter {
 public:
  BatchWriter(const Program& recorded, const Survey& survey)
      : recorded_(recorded), survey_(survey), router_(recorded, survey, builder_, feed_) {}

  BatchedProgram run(const Agenda& agenda) {
    builder_.program.nodes.reserve(4 * agenda.batches.size());
    for (const Agenda::Batch& batch : agenda.batches) {
      members_ = agenda.members(batch);
      site_ = batch.site;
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
    router_.finish();
    return {.program = std::move(builder_.program), .feed = std::move(feed_)};
  }

 private:
  const Node& first() const { return recorded_[members_[0]]; }
  std::int64_t size() const { return std::ssize(members_); }
  Id operand(Id member, std::size_t slot) const { return survey_.operands(member)[slot]; }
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
    if (size() == 1) return alone();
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

  /// The reads, as rows of the kind that the first of them has.
  Value take_rows(std::size_t slot) {
    const Shape& shape = recorded_[reads_[0].node].shape;
    std::int64_t elements = 0;
    for (const Router::Read& read : reads_) elements += read.count;
    return router_.take(reads_, shape.with(0, elements / width_of(shape)), reader(slot));
  }

  Value rows_of(std::size_t slot) {
    read_each([&](Id member) { return operand(member, slot); });
    return take_rows(slot);
  }

  Value same_op(IdList inputs) {
    std::int64_t elements = 0;
    for (const Id member : members_) elements += survey_[member].elements;
    const Node& node = first();
    const Shape shape = node.shape.with(0, elements / width_of(node.shape));
    return builder_.add(node.op, node.dtype, shape, std::move(inputs), node.attrs);
  }

  /// The operands of Broadcasts, each with as many rows as its Broadcast.
  Value before_broadcasts(const auto& broadcast_of, std::size_t slot) {
    const std::int64_t stretched = width_of(recorded_[broadcast_of(members_[0])].shape);
    const std::int64_t width = width_of(recorded_[operand(broadcast_of(members_[0]), 0)].shape);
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
    const Shape& example = recorded_[index_of(members_[0])].shape;
    const bool is_per_row = all_members([&](Id member) {
      const Node& index = recorded_[index_of(member)];
      return index.op == Op::Broadcast && width_of(recorded_[index.inputs[0]].shape) == 1;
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
    const std::int64_t width = width_of(first().shape);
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
      starts.push_back(starts.back() + survey_[member].elements / width_of(first().shape));
    return same_op({rows_of(0).id, shifted_indices(starts).id, rows_of(2).id});
  }

  /// Adds up the `rows` of each member, which has `count_of(member)` of them.
  Value sum_by_member(Value rows, const auto& count_of) {
    std::vector<std::int64_t> owners;
    for (std::int64_t i = 0; i < size(); ++i) owners.insert(owners.end(), count_of(members_[i]), i);
    const Value zeros = builder_.constant(0, rows.dtype(), rows.shape().with(0, size()));
    return scatter_add(zeros, router_.row_numbers(owners, rows.shape()), rows, 0);
  }

  Value row_sum() {
    Value rows = rows_of(0);
    const std::int64_t width = width_of(rows.shape());
    if (const std::int64_t last = first().attrs.as<attr::Axes>().last; last > 1)
      rows = builder_.add(Op::Sum, {rows.id}, attr::Axes{1, last});
    return sum_by_member(rows, [&](Id member) { return survey_[operand(member, 0)].elements / width; });
  }

  void read_all_operands() {
    reads_.clear();
    for (const Id member : members_) {
      for (const Id node : survey_.operands(member)) reads_.push_back({.node = node, .count = survey_[node].elements});
    }
  }

  Value join() {
    read_all_operands();
    return take_rows(0);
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
  InputFeed feed_;
  Router router_;
  /// By site and slot.
  std::map<std::pair<int, std::size_t>, bool> uses_pool_;

  // Of the batch that is being written.
  std::span<const Id> members_;
  int site_ = 0;
  std::vector<Router::Read> reads_;
};

bool is_once_per_step(const Item& item) {
  return item.is_fixed || item.obstacle == Obstacle::Optimizer || item.obstacle == Obstacle::Parameter;
}

bool saves_enough(std::int64_t saved, std::int64_t kept) { return saved >= std::max(min_saved_ops, 2 * kept); }

/// Whatever the agenda: large ops are kept, and so is each of the longest run of ops that wait for each other.
bool may_be_worth_it(const Survey& survey) {
  std::vector<int> depths(survey.items.size());
  std::int64_t small = 0;
  std::int64_t all = 0;
  int deepest = 0;
  for (Id id = 0; id < std::ssize(depths); ++id) {
    for (const Id operand : survey.operands(id)) depths[id] = std::max(depths[id], depths[operand]);
    if (!survey.is_work(id) || is_once_per_step(survey[id])) continue;
    deepest = std::max(deepest, ++depths[id]);
    small += survey[id].elements <= max_small_elements ? 1 : 0;
    ++all;
  }
  const std::int64_t saved = std::min(small, all - deepest);
  return saves_enough(saved, all - saved);
}

bool is_worth_it(const Survey& survey, const Agenda& agenda) {
  std::int64_t saved = 0;
  std::int64_t kept = 0;
  // A loop over parameters looks like one over examples. But each parameter would be copied in, and each update out.
  for (const Update& update : survey.updates)
    kept += survey[survey[update.value].base].obstacle == Obstacle::Optimizer ? 0 : ops_per_copy;
  for (const Agenda::Batch& batch : agenda.batches) {
    const std::span<const Id> members = agenda.members(batch);
    const Item& item = survey[members[0]];
    if (item.is_fixed && item.operands == 0) kept += ops_per_copy;
    if (is_once_per_step(item)) continue;
    const std::int64_t small =
        std::ranges::count_if(members, [&](Id member) { return survey[member].elements <= max_small_elements; });
    saved += std::max<std::int64_t>(small - 1, 0);
    kept += batch.count - std::max<std::int64_t>(small - 1, 0);
  }
  return saves_enough(saved, kept);
}

void fill_report(const Program& recorded, const Survey& survey, const Agenda& agenda, BatchReport& report) {
  report.ops = std::ssize(agenda.all_members);
  report.batches = std::ssize(agenda.batches);
  std::map<std::tuple<Op, Label, Obstacle>, std::int64_t> counts;
  for (const Agenda::Batch& batch : agenda.batches) {
    const Id id = agenda.members(batch)[0];
    if (batch.count == 1 && !is_once_per_step(survey[id]))
      ++counts[{recorded[id].op, recorded[id].origin.module, survey[id].obstacle}];
  }
  for (const auto& [key, count] : counts) {
    const auto& [op, module, obstacle] = key;
    report.left.push_back({.op = op, .module = module, .reason = to_string(obstacle), .count = count});
  }
  std::ranges::stable_sort(report.left, std::greater(), &BatchReport::Left::count);
}

}  // namespace
}  // namespace batch

std::optional<BatchedProgram> batch_examples(const ir::Program& recorded, BatchReport* report) {
  const auto refuse = [&](std::string_view reason) {
    if (report != nullptr) report->refusal = reason;
    return std::nullopt;
  };
  const std::optional<batch::Survey> survey = batch::survey(recorded);
  if (!survey) return refuse("more than 64 of its results and backward passes have gradients of their own");
  if (report == nullptr && !batch::may_be_worth_it(*survey)) return std::nullopt;
  const batch::Agenda agenda = make_agenda(*survey);
  if (report != nullptr) batch::fill_report(recorded, *survey, agenda, *report);
  if (!batch::is_worth_it(*survey, agenda)) return refuse("too few of its ops are small, alike and independent");
  return batch::BatchWriter(recorded, *survey).run(agenda);
}

}  // namespace warmfuse::passes
