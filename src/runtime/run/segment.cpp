#include "runtime/run/segment.h"

#include <algorithm>
#include <exception>
#include <optional>

#include "jit/backend.h"
#include "jit/caller.h"
#include "jit/cpu/packed_weights.h"
#include "jit/ranks/news.h"
#include "runtime/run/check.h"
#include "runtime/run/events.h"
#include "support/settings.h"

namespace warmfuse::runtime {
namespace {

constexpr long own_references = 2;  // To the buffer of a storage that is updated: its own and the segment's.

/// Tensors that another library gave may lie in the same memory, each with a buffer of its own.
void part_from_inputs(const exec::Buffer& written, std::vector<Array>& inputs) {
  for (Array& input : inputs) {
    if (input.buffer.get() != &written && input.buffer->overlaps(written)) input = input.copy_to(input.device);
  }
}

/// The addresses of one run. What lives on another device than the program's is copied there, and back if it changes.
class Arguments {
 public:
  explicit Arguments(Segment& segment) {
    const Compiled& compiled = *segment.compiled;
    for (std::size_t i = 0; i < segment.updated.size(); ++i) {
      if (segment.updated[i]->array.buffer.use_count() > own_references ||
          std::ranges::binary_search(compiled.kept_inputs, compiled.updated_inputs[i])) {
        segment.updated[i]->unshare();
      }
      if (segment.updated[i]->shares_memory()) part_from_inputs(*segment.updated[i]->array.buffer, segment.inputs);
    }
    std::vector<exec::Address>& frame = segment.frame;
    frame.resize(exec::first_input_slot);
    for (Array& input : segment.inputs) {
      if (!input.suits(compiled.device)) input = input.copy_to(compiled.device);
      frame.push_back(exec::address_of(input.data()));
    }
    for (std::size_t i = 0; i < segment.updated.size(); ++i) {
      const Array* target = &segment.updated[i]->array;
      target->buffer->note_write();
      if (!target->suits(compiled.device)) {
        target = &stand_ins_.emplace_back(target, target->copy_to(compiled.device)).second;
      }
      frame[exec::first_input_slot + compiled.updated_inputs[i]] = exec::address_of(target->data());
    }
  }

  void write_back() const {
    for (const auto& [target, stand_in] : stand_ins_) target->overwrite_with(stand_in);
  }

 private:
  std::vector<std::pair<const Array*, Array>> stand_ins_;
};

void queue_run(const Segment& segment, std::span<exec::Address> frame,
               std::span<const std::shared_ptr<exec::Buffer>> results) {
  const Compiled& compiled = *segment.compiled;
  std::optional<exec::CallersContext> callers;
  if (exec::Caller* const caller = exec::Caller::on(compiled.device))
    callers.emplace(*caller, compiled.core->workspace_bytes());
  const std::unique_lock turn = exec::backend_of(compiled.device).hold();
  for (const int input : compiled.read_inputs) segment.inputs[input].check_computed();
  const exec::RunNumber number =
      callers ? compiled.core->run(frame, segment.scalars, callers->get()) : compiled.core->run(frame, segment.scalars);
  for (const auto& result : results) result->set_origin(number);
  for (Storage* const storage : segment.updated) {
    if (storage->array.buffer->is_void()) storage->array.buffer->set_origin(number);  // It has been overwritten whole.
  }
}

exec::Buffer* steady_buffer_at(const Segment& segment, exec::Address address) {
  const auto input = std::ranges::find_if(segment.inputs, [&](const Array& each) {
    const exec::Address start = exec::address_of(each.buffer->data());
    return address >= start && address < start + each.buffer->size();
  });
  if (input == segment.inputs.end()) return nullptr;
  const auto is_its = [&](const Storage* updated) { return updated->array.buffer == input->buffer; };
  return std::ranges::any_of(segment.updated, is_its) ? nullptr : input->buffer.get();
}

void run_core(Segment& segment, const exec::Core& core) {
  const Compiled& compiled = *segment.compiled;
  if (settings().check && !compiled.checked.exchange(true)) {
    check_against_oracle(compiled, function_name(segment.account.get()), segment.inputs, segment.scalars);
  }
  std::vector<exec::Address>& frame = segment.frame;
  std::vector<std::shared_ptr<exec::Buffer>>& results = segment.buffers;
  const bool queues_work = exec::backend_of(compiled.device).queues_work;
  for (const std::int64_t bytes : core.result_bytes()) {
    const std::int64_t size = std::max<std::int64_t>(bytes, 1);
    results.push_back(queues_work ? std::make_shared<exec::Buffer>(exec::memory_for_call(size, compiled.device))
                                  : std::make_shared<exec::Buffer>(size, compiled.device));
    frame.push_back(exec::address_of(results.back()->data()));
  }
  if (queues_work) {
    queue_run(segment, frame, results);
  } else {
    const auto buffer_at = [&](exec::Address address) { return steady_buffer_at(segment, address); };
    const exec::cpu::SteadyInputs steady(buffer_at);
    core.run(frame, segment.scalars);
  }
  count(segment.account.get(), &Stats::launches, core.report().instructions);
  count(segment.account.get(), &Stats::matmul_launches, core.report().matmuls);
  count_peak(segment.account.get(), &Stats::workspace_bytes, core.report().workspace_bytes);

  for (const exec::OutputView& view : core.outputs()) {
    const Array* const input = view.of_input ? &segment.inputs[view.index] : nullptr;
    segment.results.push_back({.dtype = view.dtype,
                               .device = compiled.device,
                               .shape = view.shape,
                               .strides = view.strides,
                               .buffer = input != nullptr ? input->buffer : results[view.index],
                               .byte_offset = view.byte_offset + (input != nullptr ? input->byte_offset : 0)});
  }
  results.clear();
}

/// Its results are then the outputs that storages take, each on the device of its own, and then the saved values.
void compute(Segment& segment) {
  const Compiled& compiled = *segment.compiled;
  if (compiled.feeder) segment.inputs = compiled.feeder->inputs_from(segment.inputs, segment.scalars);
  const Arguments arguments(segment);
  run_core(segment, *compiled.core);
  auto array = segment.results.begin();
  for (const Segment::Output& output : segment.outputs) {
    if (!output.storage) continue;
    // A result may be its input as it is, and must not change with another library's writes.
    const Device home = output.storage->array.device;
    if (home != compiled.device || array->buffer->is_shared()) *array = array->copy_to(home);
    ++array;
  }
  arguments.write_back();
}

/// An output that no update could write, and that must go where its storage's elements are.
struct LateWrite {
  const Segment::Output* output;
  Array value;
};

/// Comes last, so that as few as possible still hold the old values.
void copy_into_place(std::span<LateWrite> writes) {
  for (auto& [output, value] : writes) {
    if (value.buffer == output->storage->array.buffer) value = value.dense_copy();
  }
  for (const auto& [output, value] : writes) {
    if (output->storage->array.buffer.use_count() > 1) output->storage->unshare();
    output->storage->window(output->view).value().overwrite_elements(value);
    output->storage->array.is_patchwork = output->view != nullptr;
  }
}

void run_and_assign(Segment& segment, KeepSaved keep) {
  compute(segment);
  std::vector<LateWrite> late;
  auto array = segment.results.begin();
  for (const Segment::Output& output : segment.outputs) {
    if (!output.storage) continue;
    if (output.view || (output.storage->pinned && output.storage->array.device.is_cpu())) {
      late.push_back({&output, std::move(*array++)});
    } else {
      output.storage->array = std::move(*array++);
    }
  }
  keep(segment, {array, segment.results.end()});
  if (late.empty()) return;
  segment.inputs.clear();
  copy_into_place(late);
}

/// Follows what a run writes, in a job of several ranks.
class RunScope {
 public:
  explicit RunScope(const Segment& segment)
      : segment_(settings().ranks > 1 ? &segment : nullptr),
        exceptions_(segment_ != nullptr ? std::uncaught_exceptions() : 0) {}
  RunScope(const RunScope&) = delete;
  RunScope& operator=(const RunScope&) = delete;
  ~RunScope() {
    if (segment_ != nullptr) finish();
  }

 private:
  void finish() const {
    exec::ranks::note_end_of_run();
    if (std::uncaught_exceptions() > exceptions_) return;
    for (std::size_t i = 0; i < segment_->splits.size(); ++i) {
      if (const StoragePtr& storage = segment_->outputs[i].storage) storage->array.split = segment_->splits[i];
    }
    for (const Storage* const storage : segment_->updated) tell_of_write(*storage);
    for (const Segment::Output& output : segment_->outputs) {
      if (output.storage) tell_of_write(*output.storage);
    }
  }

  static void tell_of_write(const Storage& storage) {
    for (const auto& listener : storage.listeners) listener->after_write();
  }

  const Segment* segment_;
  int exceptions_;
};

}  // namespace

Tensor Segment::add_output(Device device) {
  TensorPtr tensor = make_impl();
  tensor->storage->array.device = device;
  const bool has_history = !compiled->needs.outputs.empty();
  outputs.push_back({.storage = tensor->storage, .tensor = has_history ? tensor : nullptr});
  return Tensor(std::move(tensor));
}

void Segment::clear() {
  compiled = nullptr;
  account = nullptr;
  arrow = 0;
  renames = {};
  [](auto&... lists) { (lists.clear(), ...); }(inputs, scalars, sources, outputs, splits, updated, spent, buffers,
                                               results);
}

void execute(Segment& segment, KeepSaved keep) {
  const RunScope scope(segment);
  trace::Span span(trace::Category::Run, "run core");
  if (!span) return run_and_assign(segment, keep);
  const Compiled& compiled = *segment.compiled;
  span.args().add("function", function_name(segment.account.get())).add("core", short_id(compiled.id));
  span.args().add("device", to_string(compiled.device));
  span.args().add("workspace_bytes", compiled.core->report().workspace_bytes);
  span.args().add("ops_recorded", compiled.recorded_nodes).add("ops_launched", compiled.core->report().instructions);
  trace::flow_end(arrow_name, segment.arrow);
  const exec::RenameScope renames(segment.renames);
  run_and_assign(segment, keep);
  note_memory();
}

}  // namespace warmfuse::runtime
