#include "warmfuse/distributed/pipeline.h"

#include <algorithm>
#include <ranges>
#include <set>

#include "jit/ranks/message.h"
#include "runtime/autograd/backward.h"
#include "runtime/distributed/share.h"
#include "runtime/distributed/stage.h"
#include "runtime/gradient/gradient.h"
#include "runtime/ranks/spread.h"
#include "runtime/record/recorder.h"
#include "support/error.h"
#include "warmfuse/autograd.h"
#include "warmfuse/ops.h"
#include "warmfuse/random.h"

namespace warmfuse::distributed {

using namespace runtime;

namespace {

constexpr std::string_view pipeline_op = "Pipeline";

/// What one batch does with a leaf.
struct LeafUse {
  TensorPtr leaf;
  std::set<int> readers = {};  ///< Stages, as are the next.
  std::set<int> makers = {};   ///< Of its gradient.
  bool by_rows = false;
  /// This stage's part of the gradient.
  Tensor dense = {};
  Tensor rows = {};
};

/// In the order of their first use, which is the same on all ranks.
class LeafUses {
 public:
  LeafUse& operator[](const TensorPtr& leaf) {
    const auto [position, is_new] = positions_.try_emplace(leaf.get(), all.size());
    return is_new ? all.emplace_back(LeafUse{.leaf = leaf}) : all[position->second];
  }

  std::vector<LeafUse> all;

 private:
  std::unordered_map<const TensorImpl*, std::size_t> positions_;
};

LeafUses leaf_uses(std::span<const MicroBatch> batches, int stages) {
  LeafUses uses;
  for (const MicroBatch& batch : batches) {
    const CutProgram& program = *batch.program;
    for (std::size_t i = 0; i < batch.input_tensors.size(); ++i) {
      if (!batch.input_tensors[i] || !batch.input_tensors[i]->own_leaf) continue;
      std::set<int>& readers = uses[batch.input_tensors[i]].readers;
      for (const int job : program.values.at(program.inputs[i]).readers) readers.insert(stage_of(program, job, stages));
    }
    for (std::size_t i = 0; i < batch.trained.size(); ++i) {
      const CutProgram::Value& gradient = program.values.at(program.gradients[i]);
      LeafUse& use = uses[batch.trained[i]];
      use.makers.insert(stage_of(program, gradient.maker, stages));
      use.readers.insert(stage_of(program, gradient.maker, stages));
      use.by_rows = use.by_rows || batch.forms[i] == GradientForm::Rows;
    }
  }
  return uses;
}

Tensor plus(const Tensor& sum, const Tensor& part) { return sum.defined() ? sum + part : part; }

Tensors micro_batch_of(const Tensors& batch, int index, int count) {
  Tensors parts;
  for (const Tensor& tensor : batch) {
    if (!tensor.defined()) fail("{}: a tensor of the batch is undefined", pipeline_op);
    if (tensor.dim() == 0 || tensor.size(0) % count != 0)
      fail("{}: cannot cut {} into {} equal micro-batches", pipeline_op, tensor.shape(), count);
    const std::int64_t length = tensor.size(0) / count;
    parts.push_back(tensor.slice(0, index * length, (index + 1) * length));
  }
  return parts;
}

}  // namespace

class Pipeline::State {
 public:
  State(Loss loss, const PipelineOptions& options) : loss_(std::move(loss)), options_(options) {
    if (!loss_) fail("{}: the loss function is empty", pipeline_op);
    for (int stage = 0; stage < stages(); ++stage)
      schedules_.push_back(
          schedule_jobs(options.schedule, stages(), stage, options.micro_batches, options.chunks_per_stage));
    account->name = pipeline_op;
    account->disabled = passes::disabled_passes(options.disable_passes);
    recorder_.emplace(account, stages() * options.chunks_per_stage, options.micro_batches);
    share_generator(options.group);
  }

  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() {
    for (const Home& home : homes_) {
      Spread* const spread = find_spread(*home.leaf);
      if (spread == nullptr || std::erase(spread->groups, options_.group.id()) == 0) continue;
      spread->counted_elsewhere = false;
      home.leaf->touch();
    }
  }

  Tensor run(const Tensors& batch) {
    if (recording().depth > 0) fail("{}: it compiles its own jobs, so call it outside wf::jit", pipeline_op);
    count(account.get(), &Stats::calls);
    const RandomState generator = get_rng_state();
    std::vector<MicroBatch> batches = record_batches(batch);
    LeafUses uses = leaf_uses(batches, stages());
    if (take_over(uses)) {
      set_rng_state(generator);
      batches = record_batches(batch);
      uses = leaf_uses(batches, stages());
    }
    agree_on(batches);
    place(uses);

    const bool trains = is_grad_enabled();
    const GradMode off(false);
    Tensor loss;
    try {
      loss = run_jobs(batches, uses);
    } catch (const std::exception& error) {
      // The other stages are waiting, and what they have sent would be taken for the next batch's.
      if (stages() > 1) exec::ranks::end_job(error.what());
      throw;
    }
    if (trains && stages() > 1) divide(uses);
    if (trains) hand_over_gradients(uses);
    return all_reduce(loss, options_.group) / options_.micro_batches;
  }

  void share_parameters() const {
    if (homes_.empty() && stages() > 1)
      fail("{}: share_parameters needs a run with gradients first, which shows the stage of each", pipeline_op);
    std::vector<Staged> parameters;
    parameters.reserve(homes_.size());
    for (const Home& home : homes_)
      parameters.push_back({.parameter = Tensor(home.leaf), .stage = *home.stages.begin()});
    if (stages() > 1) share_from_stages(parameters, options_.group);
  }

  const std::shared_ptr<Account> account = std::make_shared<Account>();

 private:
  /// The stages that update a parameter, and so have its present value.
  struct Home {
    TensorPtr leaf;
    std::set<int> stages;
  };

  int stages() const { return options_.group.size(); }

  std::vector<MicroBatch> record_batches(const Tensors& batch) {
    std::vector<MicroBatch> batches;
    batches.reserve(options_.micro_batches);
    for (int i = 0; i < options_.micro_batches; ++i)
      batches.push_back(recorder_->record(loss_, micro_batch_of(batch, i, options_.micro_batches)));
    return batches;
  }

  /// Moves each parameter that is sharded over the stages to those that read it. Returns whether there was any.
  bool take_over(const LeafUses& uses) {
    bool has_moved = false;
    for (const LeafUse& use : uses.all) {
      const Tensor leaf(use.leaf);
      const Portioned* const held = portioned(leaf);
      if (held == nullptr || use.readers.empty() || !groups_overlap(held->how.group, options_.group.id())) continue;
      if (gradient_group(leaf) != 0)
        fail("{}: a DataParallel shards a parameter {} over several stages; give each a group of its own", pipeline_op,
             leaf.shape());
      join_rows(leaf);
      if (home_of_.try_emplace(use.leaf.get(), homes_.size()).second)
        homes_.push_back({.leaf = use.leaf, .stages = use.readers});
      if (assign_stages(leaf).is_elsewhere()) outdate(leaf);
      has_moved = true;
    }
    return has_moved;
  }

  /// Each stage works out what the others send from its own recording, so all must have recorded the same.
  void agree_on(std::span<const MicroBatch> batches) const {
    cache::Hasher hasher;
    hasher.add(options_.schedule);
    for (const MicroBatch& batch : batches) hasher.add(batch.program->id);
    exec::ranks::agree({.group = &exec::ranks::group(options_.group.id()),
                        .signature = "a pipeline's run of the programs " + to_string(hasher.finish()).substr(0, 12)});
  }

  /// The first batch that trains a parameter gives it a home.
  void place(const LeafUses& uses) {
    for (const LeafUse& use : uses.all) {
      const TensorImpl& leaf = *use.leaf;
      const auto known = home_of_.find(use.leaf.get());
      const std::set<int>& home = known == home_of_.end() ? use.readers : homes_[known->second].stages;
      if (!std::ranges::includes(home, use.readers)) {
        fail("{}: a parameter {}{} is now used on a stage that has not been updating it; keep it in the same chunks",
             pipeline_op, leaf.dtype(), leaf.shape());
      }
      // Only this rank knows, so it cannot throw.
      if (const Spread* const spread = find_spread(*use.leaf);
          spread != nullptr && spread->currency == Currency::Stale && home.contains(options_.group.rank())) {
        exec::ranks::end_job(fmt::format(
            "{}: an earlier pipeline has trained a parameter {} on another stage; call its share_parameters() first",
            pipeline_op, Tensor(use.leaf).shape()));
      }
      if (use.by_rows && home.size() > 1)
        fail("{}: the sparse table {} is used on several stages; leave `sparse` off", pipeline_op, leaf.shape());
    }
    for (const LeafUse& use : uses.all) {
      if (use.makers.empty()) continue;
      const auto [home, is_new] = home_of_.try_emplace(use.leaf.get(), homes_.size());
      if (is_new) homes_.push_back({.leaf = use.leaf, .stages = use.readers});
      if (stages() == 1) continue;
      add_spread(Tensor(use.leaf), options_.group.id());
      spread_of(Tensor(use.leaf)).counted_elsewhere = *homes_[home->second].stages.begin() != options_.group.rank();
    }
  }

  /// Marks a parameter as its home's own. The mark outlasts the pipeline.
  Spread& assign_stages(const Tensor& parameter) {
    Spread& spread = spread_of(parameter);
    if (!division_) {
      const bool continues = spread.division && spread.division->group == options_.group.id();
      division_ = continues ? spread.division : std::make_shared<Division>();
      division_->group = options_.group.id();
    }
    if (std::exchange(spread.division, division_) != division_) parameter.impl()->touch();
    spread.stages = homes_[home_of_.at(parameter.impl().get())].stages;
    return spread;
  }

  /// Does so with those that have a gradient now.
  void divide(const LeafUses& uses) {
    for (const LeafUse& use : uses.all) {
      if (use.makers.empty()) continue;
      Spread& spread = assign_stages(Tensor(use.leaf));
      if (!spread.is_elsewhere()) {
        spread.currency = Currency::Current;
        if (spread.stages.size() > 1) tied_->add(Tensor(use.leaf));
      } else if (spread.currency == Currency::Current) {
        spread.currency = Currency::Awaited;
        division_->awaited.emplace_back(use.leaf);
      }
    }
  }

  /// Returns the sum of the losses that this stage has made.
  Tensor run_jobs(std::span<const MicroBatch> batches, LeafUses& uses) const {
    const DeviceScope scope(batches[0].device);
    Tensor loss = zeros({}, batches[0].program->values.at(batches[0].program->loss).dtype);
    run_stage(batches, schedules_, options_.group, account, [&](const MicroBatch& batch, const auto& made) {
      with_recording([&] {
        if (made.contains(batch.program->loss)) loss = loss + made.at(batch.program->loss).reshape({});
        for (std::size_t i = 0; i < batch.trained.size(); ++i) {
          const auto found = made.find(batch.program->gradients[i]);
          if (found == made.end()) continue;
          LeafUse& use = uses[batch.trained[i]];
          Tensor& sum = batch.forms[i] == GradientForm::Rows ? use.rows : use.dense;
          sum = sum.defined() ? add_gradients(batch.forms[i], sum, found->second) : found->second;
        }
      });
    });
    for (LeafUse& use : uses.all) {
      if (!use.makers.empty()) share_gradient(use, batches[0].device);
    }
    return loss;
  }

  /// Gives each stage of a tied parameter's home the same gradient, so that their copies stay equal.
  void share_gradient(LeafUse& use, Device device) const {
    const int own = options_.group.rank();
    const std::set<int>& home = homes_[home_of_.at(use.leaf.get())].stages;
    if (!home.contains(own)) return;
    for (const int stage : home) {
      if (stage != own && use.makers.contains(own)) send(use.dense, stage, options_.group);
    }
    const TensorImpl& leaf = *use.leaf;
    Tensor sum;
    for (const int stage : use.makers)
      sum =
          plus(sum, stage == own ? use.dense : receive_from(stage, options_.group, leaf.dtype(), leaf.shape(), device));
    use.dense = sum;
  }

  /// As the end of a backward pass, so that hooks fire and a DataParallel exchanges them.
  static void hand_over_gradients(const LeafUses& uses) {
    std::vector<Start> starts;
    for (const LeafUse& use : uses.all | std::views::reverse) {
      starts.push_back({.edge = use.leaf->edge, .grad = use.dense});
      starts.push_back({.edge = use.leaf->edge.in_form(GradientForm::Rows), .grad = use.rows});
    }
    run_backward(starts, {.op = pipeline_op});
  }

  Loss loss_;
  PipelineOptions options_;
  std::vector<std::vector<Job>> schedules_;
  std::optional<MicroBatchRecorder> recorder_;
  std::vector<Home> homes_;
  std::unordered_map<const TensorImpl*, std::size_t> home_of_;
  std::shared_ptr<Division> division_;
  /// Of the parameters that several stages train.
  std::shared_ptr<Lockstep> tied_ = std::make_shared<Lockstep>(options_.group.id());
  LiveStages live_{stages()};
};

Pipeline::Pipeline(Loss loss, const PipelineOptions& options)
    : state_(std::make_unique<State>(std::move(loss), options)) {}

Pipeline::~Pipeline() = default;

Tensor Pipeline::run(const Tensors& batch) { return state_->run(batch); }

Tensor Pipeline::step(optim::Optimizer& optimizer, const Tensors& batch) {
  optimizer.zero_grad();
  Tensor loss = run(batch);
  optimizer.step();
  return loss;
}

void Pipeline::share_parameters() const { state_->share_parameters(); }

Stats Pipeline::stats() const { return read_stats(state_->account.get()); }

}  // namespace warmfuse::distributed
