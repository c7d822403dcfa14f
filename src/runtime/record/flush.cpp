#include <algorithm>
#include <bit>
#include <ranges>
#include <utility>

#include "runtime/record/alias.h"
#include "runtime/record/modes.h"
#include "runtime/record/recorder.h"
#include "runtime/run/events.h"
#include "runtime/run/miss_reason.h"

namespace warmfuse::runtime {
namespace {

using ir::Id;

/// Also marks as spent the nodes from `next` to `last` whose gradient would have to pass a spent one.
void spread_spent(Recording& r, Id& next, Id last) {
  for (; next <= last; ++next) {
    const ir::Node& node = r.builder.program[next];
    if (r.marks(next).spent || !node.tracked) continue;
    r.marks(next).spent = std::ranges::any_of(node.inputs, [&](Id input) { return r.marks(input).spent; });
  }
}

/// Whether a large storage only has some elements added to, as by `index_add_`. A new buffer would need a copy of all
/// the others. A small one is better copied, which lets a run be interrupted for longer.
bool is_scattered_into(Recording& r, const Storage& storage) {
  constexpr std::int64_t largest_copied_bytes = 64 << 10;
  const ir::Node& value = r.builder.program[storage.value];
  return value.op == ir::Op::ScatterAdd && storage.array.bytes() > largest_copied_bytes &&
         !storage.array.buffer->is_shared() && value.inputs[0] == r.input_of.at(&storage).node;
}

/// Whether an update is to write a storage's new value where the old one is.
bool is_updated(Recording& r, const Storage& storage) {
  if (!storage.array.buffer) return false;
  // A GPU reports a failure when it is too late to keep the old buffer, so there every write is an update.
  return (storage.pinned || exec::backend_of(storage.array.device).queues_work || is_scattered_into(r, storage)) &&
         storage.array.is_dense();
}

/// Makes each pending history that a tensor still has an output. Mostly that is its storage's value too.
void choose_histories(Recording& r, Segment& segment) {
  Id unspread = 0;
  for (const Recording::History& history : r.histories) {
    TensorPtr tensor = history.tensor.lock();
    if (!tensor || !tensor->has_pending_history() || (tensor->is_outdated() && !tensor->retains_grad)) continue;
    const Id carrier = tensor->carrier;
    if (r.has_spent_nodes) spread_spent(r, unspread, carrier);
    if (r.has_spent_nodes && r.marks(carrier).spent) {
      segment.spent.push_back(std::move(tensor));
      continue;
    }
    Storage& storage = *tensor->storage;
    const bool is_value = storage.is_pending() && !storage.is_patched && storage.value == carrier;
    if (is_value) storage.value = ir::no_id;
    StoragePtr taker = is_value ? tensor->storage : nullptr;
    segment.outputs.push_back({.storage = std::move(taker), .tensor = std::move(tensor), .node = carrier});
  }
}

/// Makes each other pending storage that a tensor still has an output, an update, or the outputs of its patches.
void choose_results(Recording& r, Segment& segment) {
  ir::Program& program = r.builder.program;
  std::vector<Segment::Output>& outputs = segment.outputs;
  std::vector<Segment::Output> patches;
  if (!r.histories.empty()) choose_histories(r, segment);
  for (const std::weak_ptr<Storage>& written : r.written) {
    StoragePtr storage = written.lock();
    if (!storage) continue;
    if (storage->is_patched) {
      for (const Recording::Patch& patch : r.patches_of.at(storage.get()).all)
        patches.push_back({.storage = storage, .view = patch.view, .node = detach(r.builder[patch.value]).id});
    } else if (storage->value != ir::no_id) {
      const Id value = detach(r.builder[storage->value]).id;
      if (is_updated(r, *storage)) {
        program.updates.push_back({.target = r.input_of.at(storage.get()).node, .value = value});
        segment.updated.push_back(storage.get());
      } else {
        outputs.push_back({.storage = std::move(storage), .node = value});
      }
    }
  }
  const auto node = &Segment::Output::node;
  if (!std::ranges::is_sorted(outputs, {}, node)) std::ranges::stable_sort(outputs, {}, node);
  std::ranges::move(patches, std::back_inserter(outputs));  // They stay in the order of their writes.
  for (const Segment::Output& output : outputs) program.outputs.push_back(output.node);
}

/// For each input: which argument of the compiled function it is, or -1.
std::vector<int> arguments_of_inputs(const Recording& r) {
  PointerMap<int> numbers;
  for (int i = static_cast<int>(r.arguments.size()) - 1; i >= 0; --i) numbers.try_emplace(r.arguments[i]).first = i;
  std::vector<int> arguments;
  arguments.reserve(r.readings.size());
  for (const Recording::Reading& reading : r.readings) {
    const TensorImpl* const user = reading.user < 0 ? nullptr : r.used[reading.user].get();
    arguments.push_back(user != nullptr && numbers.contains(user) ? numbers.at(user) : -1);
  }
  return arguments;
}

/// On a miss the account may take the recording's nodes.
CompiledPtr compile(Recording& r, const Segment& segment) {
  std::vector<int> history_only;
  for (int i = 0; i < std::ssize(segment.outputs); ++i) {
    if (!segment.outputs[i].storage) history_only.push_back(i);
  }
  ir::Program& program = r.builder.program;
  return obtain_forward(program, history_only, r.device, thread_modes.core_maker, r.account.get(), [&] {
    if (!r.account) return eager_miss(program);
    // A watcher reads them again. Spare room would be kept for as long as they are.
    const std::size_t nodes = program.nodes.size();
    if (r.watcher != nullptr || program.nodes.capacity() > 3 * nodes)
      return remember_miss(*r.account, program, arguments_of_inputs(r), r.parting.take());
    MissReason reason = remember_miss(*r.account, std::exchange(program, {}), arguments_of_inputs(r), r.parting.take());
    program.nodes = take_spare_nodes(*r.account);
    if (program.nodes.capacity() < nodes) program.nodes.reserve(2 * nodes);
    return reason;
  });
}

void fill_segment(Recording& r, Segment& segment) {
  trace::Span finding(trace::Category::Hash, "find core");
  r.check_length();
  choose_results(r, segment);
  segment.splits = splits_of_outputs(r);
  segment.compiled = compile(r, segment);
  r.trail = std::rotl(r.trail, 1) * 3 + segment.compiled->id.low;
  // A capture may be replayed in a trace that has yet to begin.
  if ((finding || r.watcher != nullptr) && r.builder.program.size() > 0)
    segment.renames = module_renames(segment.compiled->module_nodes, r.builder.program);
  finding.end();
  segment.account = r.account;
  segment.inputs.swap(r.inputs);
  segment.scalars = r.scalars;
  if (!segment.compiled->needs.outputs.empty() || !segment.spent.empty()) {
    for (const Recording::Source& source : r.sources) segment.sources.push_back(source.edge);
  }
}

void take_back(Recording& r) {
  for (Recording::History& history : r.histories) {
    const TensorPtr tensor = history.tensor.lock();
    if (!tensor) continue;
    tensor->edge = std::move(history.previous_edge);
    ++tensor->histories;
    if (tensor->base) tensor->base_histories = tensor->base->histories - 1;
  }
  for (const Recording::Move& move : r.moved | std::views::reverse) {
    if (const TensorPtr tensor = move.tensor.lock()) move_to(*tensor, move.storage, move.view);
  }
  restore(r.replaced_grads);
  r.builder.program.nodes = std::vector<ir::Node>();  // It may have failed by its length.
}

}  // namespace

void reset(Recording& r, bool succeeded) {
  for (const std::weak_ptr<Storage>& written : r.written) {
    const StoragePtr storage = written.lock();
    if (!storage) continue;
    storage->recording = nullptr;
    storage->is_patched = false;
  }
  for (const Recording::History& history : r.histories) {
    const TensorPtr tensor = history.tensor.lock();
    if (!tensor) continue;
    tensor->recording = nullptr;
    tensor->carrier = ir::no_id;
  }
  if (!succeeded) take_back(r);
  if (++r.segment % segment_numbers_at_once == 0) r.segment = new_segment_number();
  r.first_possible_check = 0;
  r.device = Device::cpu();
  r.has_spent_nodes = false;
  r.has_retainers = false;
  r.parting.end(r.account.get());
  r.must_run = false;
  r.splits = {};
  r.copied_bytes = 0;
  ir::Program& program = r.builder.program;
  const auto clear = [](auto&... lists) { (lists.clear(), ...); };
  clear(program.nodes, program.outputs, program.updates, r.all_marks, r.scalars, r.random_slots, r.inputs, r.readings);
  clear(r.bindings, r.input_of, r.patches_of, r.copy_of, r.written, r.histories);
  clear(r.key_sources, r.sources, r.moved, r.replaced_grads, r.used);
}

SpareSegment::SpareSegment(Recording& r)
    : r_(r), segment_(r.spare_segment ? std::move(r.spare_segment) : std::make_unique<Segment>()) {}

SpareSegment::~SpareSegment() {
  segment_->clear();
  r_.spare_segment = std::move(segment_);
}

void note_replaced(const TensorPtr& owner, std::vector<ReplacedGrad>& grads) {
  const TensorPtr& grad = owner->grad.impl();
  if (grad && grad->storage->array.buffer && grad->segment != recording().segment) grads.push_back({owner, grad});
}

void restore(std::span<const ReplacedGrad> grads) {
  for (const ReplacedGrad& replaced : grads | std::views::reverse) {
    if (const TensorPtr owner = replaced.owner.lock()) owner->grad = Tensor(replaced.grad);
  }
}

void flush(FunctionRef<void(const Segment&)> before_run) {
  Recording& r = recording();
  const SpareSegment spare(r);
  Segment& segment = *spare;
  const bool has_nodes = r.builder.program.size() > 0;
  if (!has_nodes && r.used.empty()) return before_run(segment);

  std::exception_ptr refusal;
  try {
    if (has_nodes) fill_segment(r, segment);
    try {
      before_run(segment);
    } catch (...) {
      refusal = std::current_exception();
    }
    if (has_nodes) run(segment);
  } catch (...) {
    reset(r, false);
    throw;
  }
  reset(r, true);
  if (refusal) std::rethrow_exception(refusal);
}

}  // namespace warmfuse::runtime
