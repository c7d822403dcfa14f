#include "passes/batch/router.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "ir/layout.h"

namespace warmfuse::passes::batch {
namespace {

using namespace ir;

/// The dtypes that a ScatterAdd takes.
DType pool_dtype(DType dtype) {
  if (size_of(dtype) >= 4) return dtype;
  return is_floating(dtype) ? DType::Float32 : DType::Int32;
}

/// Routing passes gradients whoever asks for it, and is never computed again in a backward pass.
class RoutingScope {
 public:
  explicit RoutingScope(Builder& builder) : builder_(builder) {}
  RoutingScope(const RoutingScope&) = delete;
  RoutingScope& operator=(const RoutingScope&) = delete;
  ~RoutingScope() {
    builder_.tracking = tracking_;
    builder_.origin.saving = saving_;
  }

 private:
  Builder& builder_;
  bool tracking_ = std::exchange(builder_.tracking, true);
  Saving saving_ = std::exchange(builder_.origin.saving, Saving::Auto);
};

/// As `inputs_of`, without a look at most nodes.
std::vector<Id> surveyed_inputs(const Program& recorded, const Survey& survey) {
  std::vector<Id> inputs;
  for (Id id = 0; id < recorded.size(); ++id) {
    if (survey[id].operands == 0 && recorded[id].op == Op::Input) inputs.push_back(id);
  }
  return inputs;
}

}  // namespace

Router::Router(const Program& recorded, const Survey& survey, Builder& builder)
    : recorded_(recorded),
      survey_(survey),
      builder_(builder),
      feed_(recorded, surveyed_inputs(recorded, survey), builder),
      places_(recorded.size()) {}

void Router::settle(std::span<const Id> members, Value value) {
  std::int64_t offset = 0;
  for (const Id member : members) {
    places_[member] = {.value = value.id, .offset = offset};
    offset += survey_[member].elements;
  }
}

Value Router::row_numbers(std::span<const std::int64_t> numbers, const Shape& shape) {
  return broadcast(feed_.add_indices(numbers, Shape::filled(shape.size(), 1).with(0, shape[0])), shape);
}

bool Router::can_be_packed(Id node) const {
  const Id base = survey_[node].base;
  if (survey_[base].way != Way::Source) return false;
  const Node& source = recorded_[base];
  return source.op != Op::Input || is_dense(source.shape, source.attrs.as<attr::Strides>().values);
}

Value Router::pack(std::span<const Read> reads, const Shape& shape) {
  const Value input = feed_.add_pack(recorded_[reads[0].node].dtype, shape);
  for (const auto& [node, count] : reads) {
    const Item& item = survey_[node];
    feed_.add_part(item.base, item.offset, std::min(item.period, count), count);
  }
  return input;
}

/// Empty unless each read is of one number. Then a row needs it only once, and equal ones stay a number.
Value Router::take_numbers(std::span<const Read> reads, const Shape& shape) {
  const Node& first = recorded_[survey_[reads[0].node].base];
  const std::int64_t width = width_of(shape);
  bool are_equal = true;
  bool fill_rows = true;
  for (const auto& [node, count] : reads) {
    const Id base = survey_[node].base;
    if (survey_[base].way != Way::Source || !has(recorded_[base].op, Uniform)) return {};
    are_equal = are_equal && recorded_[base].op == first.op && recorded_[base].attrs == first.attrs;
    fill_rows = fill_rows && count % width == 0;
  }
  if (are_equal) return builder_.add(first.op, first.dtype, shape, {}, first.attrs);
  if (!fill_rows) return {};
  std::vector<Read> by_row(reads.begin(), reads.end());
  for (Read& read : by_row) read.count /= width;
  return broadcast(pack(by_row, Shape::filled(shape.size(), 1).with(0, shape[0])), shape);
}

void Router::find_runs(std::span<const Read> reads) {
  std::vector<Read> small;
  bool are_many = false;
  for (const Read& read : reads) {
    if (!can_be_packed(read.node)) continue;
    small.push_back(read);
    are_many = are_many || survey_[read.node].base != survey_[small[0].node].base;
  }
  Place packed;
  if (are_many) {
    const auto add_count = [](std::int64_t sum, const Read& read) { return sum + read.count; };
    packed.value = pack(small, {std::accumulate(small.begin(), small.end(), std::int64_t{0}, add_count)}).id;
  }

  runs_.clear();
  for (const auto& [node, count] : reads) {
    const Item& item = survey_[node];
    Run run{.value = packed.value, .offset = packed.offset, .period = count, .count = count};
    if (are_many && can_be_packed(node)) {
      packed.offset += count;
    } else {
      Place& place = places_[item.base];
      if (place.value == no_id) place.value = copy_source(item.base).id;
      run = {.value = place.value, .offset = place.offset + item.offset, .period = item.period, .count = count};
    }
    Run* const last = runs_.empty() || runs_.back().value != run.value ? nullptr : &runs_.back();
    if (last != nullptr && last->offset == run.offset && last->period == run.period) {
      last->count += count;
    } else if (last != nullptr && last->period == last->count && run.period == count &&
               last->offset + last->count == run.offset) {
      last->period = last->count += count;
    } else {
      runs_.push_back(run);
    }
  }
}

Value Router::take(Id node, Reader reader) {
  const Read whole{.node = node, .count = survey_[node].elements};
  return take({&whole, 1}, recorded_[node].shape, reader);
}

Value Router::take(std::span<const Read> reads, const Shape& shape, Reader reader) {
  const RoutingScope scope(builder_);
  const bool is_whole_source = reads.size() == 1 && survey_[reads[0].node].way == Way::Source;
  if (!is_whole_source) {
    if (const Value numbers = take_numbers(reads, shape)) return numbers;
  }
  find_runs(reads);
  const Run first = runs_[0];
  const bool keeps_to_pool = reader.uses_pool != nullptr && *reader.uses_pool;
  if (runs_.size() == 1 && !keeps_to_pool) return take_run(first, shape);

  hasher_.clear();
  hasher_.add(Op::Gather).add(reader.reach).add_all(shape);
  for (const Run& run : runs_) hasher_.add(run.value).add(run.offset).add(run.period).add(run.count);
  const cache::Key key = hasher_.finish();
  if (const auto known = made_.find(key); known != made_.end()) return builder_[known->second];
  return builder_[made_[key] = collect(shape, reader).id];
}

/// One reshape serves all readers, so that their gradients are added up before it is undone.
Value Router::shaped(Id value, const Shape& shape) {
  if (builder_.program[value].shape == shape) return builder_[value];
  hasher_.clear();
  const auto [entry, is_new] = made_.try_emplace(hasher_.add(Op::Reshape).add(value).add_all(shape).finish());
  if (is_new) entry->second = reshape(builder_[value], shape).id;
  return builder_[entry->second];
}

Value Router::take_run(const Run& run, const Shape& shape) {
  Id value = run.value;
  if (const std::int64_t elements = elements_of(value); run.period != elements) {
    const std::int64_t width = width_of(builder_.program[value].shape);
    const std::int64_t unit = std::gcd(std::gcd(run.offset, run.period), elements);
    const Value rows = unit % width == 0 ? builder_[value] : shaped(value, {elements / unit, unit});
    const std::int64_t step = unit % width == 0 ? width : unit;
    hasher_.clear();
    const auto [entry, is_new] =
        made_.try_emplace(hasher_.add(Op::Slice).add(value).add(run.offset).add(run.period).finish());
    if (is_new) entry->second = slice(rows, 0, run.offset / step, run.period / step).id;
    value = entry->second;
  }
  if (run.period == run.count) return shaped(value, shape);
  if (run.period == width_of(shape)) return broadcast(shaped(value, shape.with(0, 1)), shape);
  return reshape(broadcast(shaped(value, {1, run.period}), {run.count / run.period, run.period}), shape);
}

Value Router::gather_runs(Value table, const Starts& starts, std::span<const Run> runs) {
  const std::int64_t unit = table.shape()[1];
  std::vector<std::int64_t> rows;
  for (const Run& run : runs) {
    const std::int64_t first = starts.at(run.value) + run.offset / unit;
    const std::int64_t period = run.period / unit;
    for (std::int64_t done = 0; done < run.count; done += run.period) {
      for (std::int64_t row = first; row < first + period; ++row) rows.push_back(row);
    }
  }
  return gather(table, row_numbers(rows, {std::ssize(rows), unit}), 0);
}

/// Takes the rows that are read out of each large source, such as a table of embeddings, before it would be copied.
void Router::thin_out(std::int64_t unit) {
  std::map<Id, std::vector<Run*>> large;
  for (Run& run : runs_) {
    const Node& node = builder_.program[run.value];
    if (kind(node.op) == OpKind::Source && node.shape.numel() > max_member_elements) large[run.value].push_back(&run);
  }
  for (const auto& [value, reading] : large) {
    std::vector<Run> runs;
    for (const Run* run : reading) runs.push_back(*run);
    const Id rows = gather_runs(shaped(value, {elements_of(value) / unit, unit}), {{value, 0}}, runs).id;
    std::int64_t offset = 0;
    for (Run* run : reading) {
      *run = {.value = rows, .offset = offset, .period = run->count, .count = run->count};
      offset += run->count;
    }
  }
}

Value Router::collect(const Shape& shape, Reader reader) {
  std::int64_t unit = 0;
  for (const Run& run : runs_) {
    for (const std::int64_t elements : {run.offset, run.period, elements_of(run.value)}) {
      if (elements != unit) unit = std::gcd(unit, elements);
    }
  }
  if (const std::int64_t width = width_of(shape); width > 1 && unit % width == 0) unit = width;
  const bool keeps_to_pool = reader.uses_pool != nullptr && *reader.uses_pool;
  const auto from_first = [&](const Run& run) { return run.value == runs_[0].value; };
  if (keeps_to_pool || !std::ranges::all_of(runs_, from_first)) thin_out(unit);

  std::vector<Id> values;
  Starts starts;
  std::int64_t elements = 0;
  bool is_in_order = true;
  for (const Run& run : runs_) {
    const bool is_new = starts.try_emplace(run.value, elements / unit).second;
    is_in_order = is_in_order && is_new && run.period == run.count && run.count == elements_of(run.value);
    if (!is_new) continue;
    values.push_back(run.value);
    elements += elements_of(run.value);
  }

  const DType dtype = builder_.program[values[0]].dtype;
  if (keeps_to_pool || (values.size() > 1 && elements > 2 * shape.numel())) {
    if (reader.uses_pool != nullptr) *reader.uses_pool = true;
    return reshape(cast(through_pool(pools_[{pool_dtype(dtype), unit, reader.reach}], values, unit), dtype), shape);
  }
  std::vector<Value> parts;
  parts.reserve(values.size());
  for (const Id value : values) parts.push_back(shaped(value, {elements_of(value) / unit, unit}));
  const Value table = concat(parts, 0);
  return reshape(is_in_order ? table : gather_runs(table, starts, runs_), shape);
}

Value Router::through_pool(Pool& pool, std::span<const Id> values, std::int64_t unit) {
  const DType dtype = pool_dtype(builder_.program[values[0]].dtype);
  // Adding to -0.0 changes no value. The number of rows is not known yet.
  if (pool.states.empty()) pool.states.push_back(builder_.constant(-0.0, dtype, {0, unit}).id);
  for (const Id value : values) {
    if (!pool.starts.try_emplace(value, pool.rows).second) continue;
    const Shape shape{elements_of(value) / unit, unit};
    std::vector<std::int64_t> rows(shape[0]);
    std::iota(rows.begin(), rows.end(), pool.rows);
    pool.rows += shape[0];
    const Value added = cast(shaped(value, shape), dtype);
    pool.states.push_back(scatter_add(builder_[pool.states.back()], row_numbers(rows, shape), added, 0).id);
  }
  return gather_runs(builder_[pool.states.back()], pool.starts, runs_);
}

InputFeed Router::finish() {
  for (const auto& [key, pool] : pools_) {
    for (const Id state : pool.states) builder_.program.nodes[state].shape[0] = pool.rows;
  }
  return feed_.finish();
}

}  // namespace warmfuse::passes::batch
