#include "jit/cuda/executable.h"

#include <algorithm>
#include <atomic>
#include <iterator>
#include <optional>

#include "jit/cuda/compiler.h"
#include "jit/cuda/graphs.h"
#include "jit/cuda/timeline.h"
#include "jit/cuda/tuner.h"
#include "support/error.h"
#include "support/log.h"
#include "support/settings.h"

namespace warmfuse::exec::cuda {
namespace {

using ir::Op;

// A core that has run so often is likely to run much more, and is worth tuning.
constexpr std::int64_t runs_before_tuning = 16;

class CudaExecutable final : public Executable {
 public:
  CudaExecutable(Lowering& lowering, const MemoryPlan& plan, std::vector<Stretch> stretches)
      : gpu_(lowering.gpu),
        temporary_bytes_(plan.temporary_bytes),
        bytes_before_workspace_(lowering.bytes_before_workspace()),
        launches_(std::move(lowering.launches)),
        stretches_(std::move(stretches)),
        workspace_bytes_(lowering.workspace_bytes()),
        open_choices_(std::move(lowering.open_choices)) {
    std::int64_t scalars = 0;
    for (const ir::Node& node : lowering.program.nodes) {
      if (has(node.op, ir::ReadsSlot)) scalars = std::max(scalars, node.attrs.as<ir::attr::Slot>().index + 1);
      may_fail_ = may_fail_ || node.op == Op::Check;
    }
    is_idle_ = launches_.empty();
    if (is_idle_) return;
    table_.resize(static_cast<std::size_t>(scalars) + 1);
    if (scalars > 0 || may_fail_) {
      device_table_ = Buffer(std::ssize(table_) * 8, gpu_.device);
      device_table_.zero();
    }
    if (settings().cuda_graphs && !settings().cuda_sync && launches_.size() >= Graphs::least_launches) {
      graphs_.emplace(gpu_, slots_of(lowering.program, plan));
    }
    if (graphs_ || device_table_.size() != 0) relay_ = request(lowering.kernels, gpu_, codegen::cuda::FixedSpec());
  }

  RunNumber run(std::span<Address> frame, std::span<const Bits> scalars, const RunContext& context) const override {
    if (is_idle_) return 0;
    const trace::Span span(trace::Category::Launch, "launch");
    const Gpu::Use use(gpu_);
    frame[zero_slot] = 0;
    frame[scalars_slot] = address_of(device_table_.data()) - run_number_place.offset;
    if (settings().cuda_sync) return run_in_step(frame, scalars, context);
    if (graphs_) graphs_->watch(frame);
    // A trace would count the time of tuning as the instructions' own.
    if (++runs_ >= runs_before_tuning && !open_choices_.empty() && !span) {
      if (const std::optional<RunNumber> number = run_and_tune(frame, scalars, context)) return *number;
    }
    frame[workspace_slot] =
        workspace_bytes_ == 0 ? 0 : context.allocator->workspace(workspace_bytes_) + bytes_before_workspace_;

    // A trace needs an event after each instruction, which a graph has no place for.
    std::optional<Graphs::Replay> replay = graphs_ && !span ? graphs_->find(frame, context, launches_) : std::nullopt;
    const RunNumber number = begin(frame, scalars, context, replay ? std::move(replay->before) : std::vector<Move>());
    if (!replay) {
      launch_each(frame, context, trace::enabled());
      return number;
    }
    replay->launch(launches_, context);
    relay(frame, context, replay->after);
    return number;
  }

  void execute(Frame frame, const RunContext& context) const override { execute(frame, context, false); }
  std::int64_t added_workspace_bytes() const override { return added_workspace_bytes_; }

 private:
  void execute(Frame given, const RunContext& context, bool traced) const {
    std::vector<Address> frame(given.begin(), given.end());
    frame[workspace_slot] += bytes_before_workspace_;
    std::vector<Buffer> temporaries;  // Only under WARMFUSE_CUDA_SYNC, which captures nothing.
    temporaries.reserve(temporary_bytes_.size());
    for (const std::int64_t bytes : temporary_bytes_)
      frame.push_back(address_of(temporaries.emplace_back(bytes, gpu_.device).data()));
    launch_each(frame, context, traced);
  }

  static std::vector<Graphs::Slot> slots_of(const ir::Program& program, const MemoryPlan& plan) {
    std::vector<Graphs::Slot> slots(first_input_slot);
    for (const ir::Id id : inputs_of(program)) {
      const ir::Node& input = program[id];
      const ir::Reach reach = ir::reach_of(input.shape, input.attrs.as<ir::attr::Strides>().values);
      slots.push_back({.bytes = reach.before == 0 ? reach.after * size_of(input.dtype) : 0});
    }
    for (const ir::Update& update : program.updates) slots[plan.places[update.target].slot].bytes = 0;
    for (const std::int64_t bytes : plan.result_bytes) slots.push_back({.bytes = bytes, .is_result = true});
    return slots;
  }

  /// Empty if there is nothing to time, or no memory for it: the run is then still to be made.
  std::optional<RunNumber> run_and_tune(std::span<Address> frame, std::span<const Bits> scalars,
                                        const RunContext& context) const {
    Tuner tuner(gpu_, context, std::exchange(open_choices_, {}));
    std::optional<RunNumber> number;
    if (tuner.has_contests()) {
      const std::int64_t bytes = std::max(workspace_bytes_, bytes_before_workspace_ + tuner.scratch_end());
      try {
        frame[workspace_slot] = bytes == 0 ? 0 : context.allocator->workspace(bytes) + bytes_before_workspace_;
      } catch (const Error& error) {
        log(Topic::Cuda, fmt::format("gave up tuning: {}", error.what()));
        return std::nullopt;
      }
      number = begin(frame, scalars, context, {});
      for (std::size_t next = 0; next < launches_.size(); ++next) {
        tuner.before_launch(launches_, next, frame);
        launches_[next]->enqueue(frame, context);
      }
    }
    for (Tuner::Change& change : tuner.changes()) apply(std::move(change));
    return number;
  }

  void apply(Tuner::Change change) const {
    if (graphs_) graphs_->forget();
    const auto at = [&](std::size_t launch) { return launches_.begin() + static_cast<std::ptrdiff_t>(launch); };
    launches_.insert(launches_.erase(at(change.first), at(change.end)), std::move_iterator(change.launches.begin()),
                     std::move_iterator(change.launches.end()));
    for (Stretch& stretch : stretches_) {
      if (stretch.end >= change.end) stretch.end = stretch.end - change.end + change.first + change.launches.size();
    }
    const std::int64_t added =
        std::max<std::int64_t>(bytes_before_workspace_ + change.scratch_end - workspace_bytes_, 0);
    workspace_bytes_ += added;
    added_workspace_bytes_ += added;
  }

  void relay(Frame frame, const RunContext& context, std::span<const Move> moves) const {
    enqueue_all(relay_launches(relay_, moves), frame, context);
  }

  /// Makes `moves`, and with them stores the scalars that differ from the last run's. They travel by value, outside any
  /// graph, so each run has its own random keys and rates.
  RunNumber begin(Frame frame, std::span<const Bits> scalars, const RunContext& context,
                  std::vector<Move> moves) const {
    const RunNumber number = gpu_.begin_run(may_fail_);
    for (std::size_t i = 0; i < table_.size(); ++i) {
      const Bits value = i > 0 ? scalars[i - 1] : may_fail_ ? number : 0;
      if (std::exchange(table_[i], value) == value) continue;
      moves.push_back({.to = run_number_place + 8 * static_cast<std::int64_t>(i),
                       .from = {zero_slot, static_cast<Address>(value)}});
    }
    relay(frame, context, moves);
    return number;
  }

  void launch_each(Frame frame, const RunContext& context, bool traced) const {
    std::optional<RunTimer> timer;
    if (traced) timer.emplace(gpu_, stream_of(context));
    std::size_t next = 0;
    for (const Stretch& stretch : stretches_) {
      for (; next < stretch.end; ++next) {
        launches_[next]->enqueue(frame, context);
        if (settings().cuda_sync)
          check(driver().cuStreamSynchronize(stream_of(context)), "running " + launches_[next]->name());
      }
      if (timer) describe(stretch, *timer);
    }
  }

  static void describe(const Stretch& stretch, RunTimer& timer) {
    const Description& first = stretch.tasks.front();
    trace::Args args;
    if (stretch.tasks.size() == 1) {
      first.add_to(args);
      return timer.lap(first.category(), first.name(), std::move(args));
    }
    std::int64_t flops = 0;
    std::int64_t bytes = 0;
    for (const Description& task : stretch.tasks) {
      flops += task.flops();
      bytes += task.bytes();
    }
    args.add("role", stretch.role == ir::Role::Optimizer ? "optimizer" : "forward");
    args.add("shapes", fmt::format("{} tensors", stretch.tasks.size())).add("flops", flops).add("bytes", bytes);
    timer.lap(first.category(), first.name(), std::move(args));
  }

  /// For WARMFUSE_CUDA_SYNC: a stray access leaves its allocation, and a failure shows before the call returns.
  RunNumber run_in_step(std::span<Address> frame, std::span<const Bits> scalars, const RunContext& context) const {
    const Buffer workspace(workspace_bytes_, gpu_.device);
    frame[workspace_slot] = address_of(workspace.data());
    const RunNumber number = begin(frame, scalars, context, {});
    execute(frame, context, trace::enabled());
    backend_of(gpu_.device).synchronize();
    return number;
  }

  Gpu& gpu_;
  std::vector<std::int64_t> temporary_bytes_;
  std::int64_t bytes_before_workspace_;
  bool is_idle_ = false;
  bool may_fail_ = false;
  KernelHandle relay_;
  /// The number of the run, and then the scalars.
  Buffer device_table_;

  // What a run leaves for the next. The GPU's lock guards it. Only tuning changes the first four.
  mutable Launches launches_;
  mutable std::vector<Stretch> stretches_;
  mutable std::int64_t workspace_bytes_;
  mutable std::atomic<std::int64_t> added_workspace_bytes_ = 0;
  mutable std::vector<OpenChoice> open_choices_;
  mutable std::int64_t runs_ = 0;
  mutable std::vector<Bits> table_;
  mutable std::optional<Graphs> graphs_;
};

}  // namespace

std::unique_ptr<Executable> make_executable(Lowering& lowering, const MemoryPlan& plan,
                                            std::vector<Stretch> stretches) {
  return std::make_unique<CudaExecutable>(lowering, plan, std::move(stretches));
}

}  // namespace warmfuse::exec::cuda
