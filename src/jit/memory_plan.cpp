#include "jit/memory_plan.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "ir/queries.h"
#include "jit/offsets.h"
#include "support/arithmetic.h"

namespace warmfuse::exec {
namespace {

using namespace ir;
using codegen::Uses;

/// The tasks between which a buffer is in use; -1 for none.
struct Lifetime {
  int first_write = -1;
  int last_write = -1;
  int last_read = -1;
  /// The last that reads it before that one.
  int earlier_read = -1;
  int reads = 0;
};

class Planner {
 public:
  Planner(const passes::Work& work, const PlanOptions& options)
      : program_(*work.program),
        schedule_(work.schedule),
        tasks_(work.tasks),
        chains_(work.chains),
        options_(options),
        lifetimes_(program_.size()),
        is_update_(program_.size()),
        is_chained_(tasks_.size()) {
    for (const Update& update : program_.updates) is_update_[base_of(update.value)] = true;
    plan_.places = Places(program_.size());
    plan_.undoable_tasks = static_cast<int>(tasks_.size());
  }

  MemoryPlan run() {
    for (int i = 0; i < std::ssize(tasks_); ++i) note_uses(i);
    for (const codegen::Chain& chain : chains_) note_chain(chain);
    int slot = first_input_slot;
    for (Id id = 0; id < program_.size(); ++id) {
      const Node& node = program_[id];
      if (node.op == Op::Input) plan_.places[id].slot = slot++;
      if (has(node.op, ir::ReadsSlot)) plan_.places[id] = {scalars_slot, node.attrs.as<ir::attr::Slot>().index * 8};
    }
    place_outputs(slot);
    merge_exchanges();
    merge_carries();
    merge_scatters();
    for (int i = 0; !options_.gated && i + 1 < std::ssize(tasks_); ++i) merge_large_rows(i);

    std::vector<Update> late;
    for (const auto& [target, value] : program_.updates) {
      const Id buffer = base_of(value);
      if (bytes_of(buffer) == 0) continue;
      if (scatters_in_place(target, buffer)) {
        plan_.places[buffer] = plan_.places[target];
        plan_.idle_tasks.push_back(lifetimes_[buffer].first_write);
      } else if (can_overwrite(target, buffer)) {
        plan_.places[buffer] = plan_.places[target];
      } else {
        lifetimes_[buffer].last_read = static_cast<int>(tasks_.size());
        late.push_back({target, buffer});
        continue;
      }
      plan_.undoable_tasks = std::min(plan_.undoable_tasks, lifetimes_[buffer].first_write);
    }
    place_temporaries(slot + static_cast<int>(plan_.result_bytes.size()));
    for (const auto& [part, whole] : merged_ | std::views::reverse) plan_.places[part] = plan_.places[whole];
    std::ranges::sort(plan_.idle_tasks);
    for (const auto& [target, buffer] : late) {
      plan_.late_copies.push_back(
          {.from = plan_.places[buffer], .to = plan_.places[target], .bytes = bytes_of(buffer)});
    }
    return std::move(plan_);
  }

 private:
  Id base_of(Id id) const { return schedule_.placement.layout(id).base; }
  std::int64_t bytes_of(Id id) const { return size_in_bytes(program_[id]); }

  void note_uses(int index) {
    const Task& task = tasks_[index];
    const Uses uses = uses_of(program_, schedule_, task);
    for (const Id buffer : uses.reads) {
      Lifetime& lifetime = lifetimes_[buffer];
      if (lifetime.last_read < index) lifetime.earlier_read = std::exchange(lifetime.last_read, index);
      ++lifetime.reads;
    }
    for (const Id buffer : uses.writes) {
      if (lifetimes_[buffer].first_write < 0) lifetimes_[buffer].first_write = index;
      lifetimes_[buffer].last_write = index;
    }
    wave_starts_.push_back(task.joins_previous ? wave_starts_.back() : index);
    if (task.op == Op::Check) last_check_ = index;
    if (is_collective(task.op)) plan_.undoable_tasks = std::min(plan_.undoable_tasks, index);
    const bool is_heavy = multiplies(task.op) || task.op == Op::Scan || is_region(task.op);
    if (is_heavy && program_[task.anchor].origin.role != Role::Optimizer) last_heavy_task_ = index;
  }

  /// All that a chain touches is in use from its first task to its last.
  void note_chain(const codegen::Chain& chain) {
    const int last = chain.first + chain.count - 1;
    for (const Task& task : std::span(tasks_).subspan(chain.first, chain.count)) {
      const Uses uses = uses_of(program_, schedule_, task);
      for (const Id buffer : uses.reads) lifetimes_[buffer].last_read = std::max(lifetimes_[buffer].last_read, last);
      for (const Id buffer : uses.writes) {
        lifetimes_[buffer].first_write = std::min(lifetimes_[buffer].first_write, chain.first);
        lifetimes_[buffer].last_write = std::max(lifetimes_[buffer].last_write, last);
      }
    }
    std::fill_n(is_chained_.begin() + chain.first, chain.count, true);
    for (const Id buffer : chain.passing) lifetimes_[buffer] = {};
  }

  void merge(Id part, Id whole) {
    lifetimes_[whole].first_write = std::exchange(lifetimes_[part], {}).first_write;
    merged_.emplace_back(part, whole);
  }

  /// An exchange writes where its Await's users read. If it can, it works there in place, so that its operand is
  /// computed there too.
  void merge_exchanges() {
    for (const Task& task : tasks_) {
      if (task.op != Op::Await) continue;
      const Id exchange = program_[task.anchor].inputs[0];
      const Id operand = base_of(program_[task.anchor].inputs[1]);
      merge(exchange, task.anchor);
      constexpr int own_reads = 2;  // The exchange's and the Await's.
      if ((program_[exchange].op == Op::AllReduce || program_[exchange].op == Op::FromRoot) &&
          plan_.places[operand].slot == zero_slot && lifetimes_[operand].reads == own_reads &&
          bytes_of(operand) == bytes_of(exchange) && !is_update_[operand]) {
        merge(operand, task.anchor);
      }
    }
  }

  /// A scan's carry starts where it will end, if its first value is computed for that alone.
  void merge_carries() {
    for (const Task& task : tasks_) {
      if (task.op != Op::Scan) continue;
      for (const Id result : schedule_.placement.results(task.anchor)) {
        const bool is_exchanged_in_place = lifetimes_[result].first_write < 0;
        if (program_[result].op != Op::ScanCarry || is_exchanged_in_place) continue;
        const Id first = program_[task.anchor].inputs[number_of(program_[result])];
        const auto reads_first = [&](Id id) { return base_of(id) == first; };
        if (program_[first].op == Op::Copy && base_of(first) == first && plan_.places[first].slot == zero_slot &&
            lifetimes_[first].reads == 1 && std::ranges::count_if(program_[task.anchor].inputs, reads_first) == 1 &&
            !is_update_[first] && !is_update_[result]) {
          merge(first, result);
        }
      }
    }
  }

  /// A ScatterAdd onto a carry or onto another's result works in that one's memory, if nothing reads it afterwards.
  void merge_scatters() {
    for (const Task& task : tasks_) {
      if (task.op != Op::ScatterAdd) continue;
      const Node& copy = program_[program_[task.anchor].inputs[0]];
      const Id before = copy.inputs[0];
      const int copying = lifetimes_[task.anchor].first_write;
      if (copy.op != Op::Copy || (program_[before].op != Op::ScatterAdd && program_[before].op != Op::ScanCarry) ||
          plan_.places[before].slot != zero_slot || lifetimes_[before].last_read != copying ||
          tasks_[copying].group->nodes.size() != 1 || !runs_alone(copying) || is_update_[before]) {
        continue;
      }
      merge(before, task.anchor);
      plan_.idle_tasks.push_back(copying);
    }
  }

  /// A loop overwrites a value that is larger than the caches and that it is the last to read, as a softmax's gradient
  /// does the logits. Smaller ones would gain little.
  void merge_large_rows(int index) {
    constexpr std::int64_t min_bytes = 16 << 20;
    const Task& task = tasks_[index];
    if (task.anchor != no_id || task.group->numel < min_bytes / 8) return;
    const std::vector<codegen::Binding>& bindings = task.loop->bindings;
    const codegen::Staging staging = stage(task.loop->kernel);
    const auto is_free = [&](Id id) {
      return id != no_id && plan_.places[id].slot == zero_slot && bytes_of(id) >= min_bytes &&
             program_[id].shape.numel() == task.group->numel && !is_update_[id];
    };
    for (const codegen::Store& store : task.loop->kernel.stores) {
      const codegen::Binding& write = bindings[store.operand];
      const Id result = write.layout.base;
      if (!is_free(result) || store.op != Op::Copy || staging.stages[store.value] != staging.last_sweep ||
          lifetimes_[result].first_write != index || lifetimes_[result].last_write != index || !runs_alone(index)) {
        continue;
      }
      for (const codegen::Binding& read : bindings) {
        const Id old = read.layout.base;
        const auto lines_up = [&](const codegen::Binding& other) {
          return other.layout.base != old || (other.index_stride == 0 && other.layout.offset == write.layout.offset &&
                                              other.layout.strides == write.layout.strides);
        };
        if (is_free(old) && bytes_of(old) == bytes_of(result) && lifetimes_[old].last_read == index &&
            lifetimes_[old].first_write >= 0 && lifetimes_[old].last_write < index &&
            std::ranges::all_of(bindings, lines_up)) {
          return merge(old, result);
        }
      }
    }
  }

  /// Whether `buffer` is `target` with some elements added to, which needs no copy of the others.
  bool scatters_in_place(Id target, Id buffer) const {
    const Node& node = program_[buffer];
    if (options_.gated || node.op != Op::ScatterAdd || program_[node.inputs[0]].op != Op::Copy) return false;
    const Lifetime& lifetime = lifetimes_[buffer];
    return program_[node.inputs[0]].inputs[0] == target && tasks_[lifetime.first_write].group->nodes.size() == 1 &&
           runs_alone(lifetime.first_write) && lifetime.last_write > last_check_ &&
           lifetime.last_write > lifetimes_[target].last_read;
  }

  /// For a task that is not the last.
  bool runs_alone(int index) const {
    return !tasks_[index].joins_previous && !tasks_[index + 1].joins_previous && !is_chained_[index];
  }

  /// Whether the task writes `buffer` an element at a time, and no task that runs beside it reads `target`.
  bool can_be_gated(int index, Id target, Id buffer) const {
    const Task& task = tasks_[index];
    if (task.anchor != no_id || lifetimes_[buffer].last_write != index) return false;
    if (std::ranges::any_of(task.loop->kernel.stores,
                            [](const codegen::Store& store) { return store.op != Op::Copy; }) ||
        std::ranges::count(task.loop->kernel.steps, codegen::Step::Kind::Reduce, &codegen::Step::kind) != 0) {
      return false;
    }
    const Lifetime& old = lifetimes_[target];
    return (old.last_read == index ? old.earlier_read : old.last_read) < wave_starts_[index];
  }

  void place_outputs(int first_result_slot) {
    for (const Id output : program_.outputs) {
      const Layout& layout = schedule_.placement.layout(output);
      Place& place = plan_.places[layout.base];
      if (place.slot == zero_slot) {
        place.slot = first_result_slot + static_cast<int>(plan_.result_bytes.size());
        plan_.result_bytes.push_back(bytes_of(layout.base));
      }
      const bool of_input = place.slot < first_result_slot;
      plan_.outputs.push_back({.of_input = of_input,
                               .index = place.slot - (of_input ? first_input_slot : first_result_slot),
                               .byte_offset = layout.offset * size_of(program_[output].dtype),
                               .dtype = program_[output].dtype,
                               .shape = program_[output].shape,
                               .strides = layout.strides});
    }
  }

  bool can_overwrite(Id target, Id buffer) const {
    const int index = lifetimes_[buffer].first_write;
    if (index <= last_check_ || index < lifetimes_[target].last_read) return false;
    if (options_.gated && !can_be_gated(index, target, buffer)) return false;
    if (options_.interruptible && index < last_heavy_task_ && program_[buffer].origin.role == Role::Forward &&
        bytes_of(buffer) <= 64 << 10) {
      return false;
    }
    if (index > lifetimes_[target].last_read) return true;

    // The task reads the old value too: each element must be read just where it is then written, in one sweep.
    const Task& task = tasks_[index];
    if (!task.loop || task.anchor == buffer || stage(task.loop->kernel).last_sweep > 0) return false;
    if (task.anchor != no_id &&
        std::ranges::any_of(program_[task.anchor].inputs, [&](Id input) { return base_of(input) == target; })) {
      return false;
    }
    const std::vector<codegen::Binding>& bindings = task.loop->bindings;
    const auto writes_buffer = [&](const codegen::Binding& binding) { return binding.layout.base == buffer; };
    if (std::ranges::none_of(bindings, writes_buffer)) return false;  // The anchor writes it, before the loop has run.
    return std::ranges::all_of(bindings, [&](const codegen::Binding& read) {
      return read.layout.base != target || std::ranges::all_of(bindings, [&](const codegen::Binding& write) {
               return write.layout.base != buffer ||
                      (!write.folded && read.index_stride == 0 && read.layout.offset == write.layout.offset &&
                       read.layout.strides == write.layout.strides);
             });
    });
  }

  void place_temporaries(int next_slot) {
    // The odd lines keep equal buffers from meeting in the same cache sets.
    const auto padded = [&](Id id) {
      return round_up(bytes_of(id) + (bytes_of(id) >= 16384 ? 5 * 64 : 0), options_.alignment);
    };
    std::vector<std::vector<Id>> born(tasks_.size() + 1);
    std::vector<std::vector<Id>> dead(tasks_.size() + 1);
    for (Id id = 0; id < program_.size(); ++id) {
      const Lifetime& lifetime = lifetimes_[id];
      if (lifetime.first_write < 0 || plan_.places[id].slot != zero_slot) continue;
      born[lifetime.first_write].push_back(id);
      dead[std::max(lifetime.last_read, lifetime.last_write)].push_back(id);
    }
    Offsets offsets;
    for (std::size_t i = 0, freed = 0; i < tasks_.size(); ++i) {
      for (; freed < i && !tasks_[i].joins_previous; ++freed) {
        for (const Id id : dead[freed]) offsets.give_back(plan_.places[id].offset, padded(id));
      }
      for (const Id id : born[i]) plan_.places[id] = {workspace_slot, offsets.take(padded(id))};
      if (tasks_[i].op == Op::Scan) plan_.free_during_scan[tasks_[i].anchor] = offsets.end_of_use();
    }
    plan_.workspace_bytes = offsets.size();
    for (Id id = 0; options_.separate && id < program_.size(); ++id) {
      if (plan_.places[id].slot != workspace_slot) continue;
      plan_.places[id] = {.slot = next_slot++};
      plan_.temporary_bytes.push_back(bytes_of(id));
    }
  }

  const Program& program_;
  const codegen::Schedule& schedule_;
  const std::vector<Task>& tasks_;
  const std::vector<codegen::Chain>& chains_;
  PlanOptions options_;
  PerNode<Lifetime> lifetimes_;
  /// Whether it holds the value of an update.
  PerNode<bool> is_update_;
  // Per task.
  std::vector<bool> is_chained_;
  std::vector<int> wave_starts_;
  /// Values that have the place of another.
  std::vector<std::pair<Id, Id>> merged_;
  int last_check_ = -1;
  int last_heavy_task_ = -1;
  MemoryPlan plan_;
};

}  // namespace

MemoryPlan plan_memory(const passes::Work& work, const PlanOptions& options) { return Planner(work, options).run(); }

}  // namespace warmfuse::exec
