// Checkpoints of jobs that are cut in every way.

#include "shared_folder.h"
#include "split_blocks.h"

namespace warmfuse::test {
namespace {

/// A model, its optimizer and their wrappers, as a program that is cut by `layout` makes them.
class CutRun {
 public:
  explicit CutRun(const Layout& layout, double dropout_rate = 0)
      : model(layout.tensor), rows_(layout.data.value_or(ProcessGroup::self())), rate_(dropout_rate) {
    if (layout.data) {
      replicas_.emplace(
          model, dist::DataParallelOptions{.group = rows_, .sharding = layout.sharding, .min_sharded_elements = 1});
    }
    if (!layout.stages) return;
    pipeline.emplace([this](const Tensors& batch) { return model.loss(batch[0], batch[1], rate_); },
                     dist::PipelineOptions{.group = *layout.stages});
  }

  /// The losses of two steps.
  Tensors train(const Batches& data, int first) {
    Tensors losses;
    for (const int i : {first, first + 1}) {
      const Tensor x = own_part(data.x[i], 0, rows_);
      const Tensor y = own_part(data.y[i], 0, rows_);
      losses.push_back(all_reduce(pipeline ? pipeline->step(*optimizer, {x, y}) : step_(x, y), ReduceOp::Avg, rows_));
    }
    return losses;
  }

  SplitBlocks model;
  std::unique_ptr<optim::AdamW> optimizer = two_group_optimizer(model);
  std::optional<dist::Pipeline> pipeline;

 private:
  ProcessGroup rows_;
  double rate_;
  std::optional<dist::DataParallel> replicas_;
  std::function<Tensor(const Tensor&, const Tensor&)> step_ = jit(
      [this](const Tensor& x, const Tensor& y) {
        optimizer->zero_grad();
        const Tensor loss = model.loss(x, y, rate_);
        loss.backward();
        optimizer->step();
        return loss.detach();
      },
      {.capture = Capture::Once});
};

ProcessGroup own_pair() {
  static const ProcessGroup pair = ProcessGroup().split(own_rank() / 2);
  return pair;
}

/// On two ranks each kind of cut, and on four each two kinds together.
std::vector<Layout> every_cut() {
  static const ProcessGroup across = ProcessGroup().split(own_rank() % 2);
  const ProcessGroup pair = own_pair();
  return {{.tensor = pair, .data = across},
          {.tensor = across, .stages = pair},
          {.data = across, .stages = pair},
          {.data = ProcessGroup()},
          {.data = ProcessGroup(), .sharding = dist::Sharding::OptimizerState},
          {.tensor = across, .data = pair, .sharding = dist::Sharding::Parameters},
          {.data = across, .stages = pair, .sharding = dist::Sharding::Parameters}};
}

TEST(JobCheckpoints, PeersWriteTheFileOfOneProcessAndEveryCutResumesIt) {
  const Batches data(8, 6);
  const SharedFolder folder;
  const std::filesystem::path plain_path = folder / ("plain" + std::to_string(own_rank()));
  manual_seed(5);
  CutRun plain({});
  plain.train(data, 0);
  save_checkpoint(plain_path, plain.model, *plain.optimizer);
  const TensorFile expected = load_safetensors(plain_path);
  const Tensors later = plain.train(data, 2);

  int number = 0;
  for (const Layout& layout : every_cut()) {
    SCOPED_TRACE(number);
    const std::filesystem::path path = folder / std::to_string(number++);
    {
      manual_seed(5);
      CutRun run(layout);
      run.train(data, 0);
      run.pipeline.reset();
      save_checkpoint(path, run.model, *run.optimizer);
      save_checkpoint(folder / "shards/", run.model, *run.optimizer);
      ProcessGroup().barrier();  // Each replica has saved.
    }
    for (const std::filesystem::path& saved : {path, folder / "shards"}) {
      const TensorFile file = load_safetensors(saved);
      EXPECT_EQ(file.tensors.size(), expected.tensors.size());
      for (const auto& [name, tensor] : expected.tensors) EXPECT_TRUE(all_close(file.at(name), tensor, 1e-4)) << name;
      load_checkpoint(saved, plain.model, *plain.optimizer);
      expect_close(plain.train(data, 2), later);
    }

    CutRun resumed(layout);
    load_checkpoint(plain_path, resumed.model, *resumed.optimizer);
    expect_close(resumed.train(data, 2), later);
  }
}

TEST(JobCheckpoints, PeersResumeTheirDropoutBitForBit) {
  const Batches data(8, 6);
  const SharedFolder folder;
  for (const Layout& layout : every_cut()) {
    Tensors later;
    RandomState generator;
    {
      manual_seed(5);
      CutRun run(layout, 0.25);
      if (layout.data) manual_seed(10 + layout.data->rank());
      run.train(data, 0);
      // Of whole replicas, the first alone saves.
      if (!layout.data || layout.data->rank() == 0 || layout.sharding != dist::Sharding::None)
        save_checkpoint(folder / "run", run.model, *run.optimizer);
      later = run.train(data, 2);
      generator = get_rng_state();
    }
    manual_seed(6);
    CutRun resumed(layout, 0.25);
    ProcessGroup().barrier();
    load_checkpoint(folder / "run", resumed.model, *resumed.optimizer);
    expect_close(resumed.train(data, 2), later, 0);
    EXPECT_EQ(get_rng_state(), generator);
    ProcessGroup().barrier();
  }
}

TEST(JobCheckpoints, PeersGeneratorsSuitTheJobThatLoads) {
  const SharedFolder folder;
  const auto all_seeds_agree = [] {
    const Tensor seed = tensor({static_cast<std::int64_t>(get_rng_state().seed)});
    return static_cast<bool>(all_close(all_reduce(seed, ReduceOp::Max), all_reduce(seed, ReduceOp::Min), 0));
  };
  {
    CutRun replicas({.data = ProcessGroup()});
    manual_seed(own_rank());
    // The ranks have not met since, so the file has one generator.
    if (own_rank() == 0) save_checkpoint(folder / "one", replicas.model, *replicas.optimizer);
    ProcessGroup().barrier();
    if (own_rank() == 0) save_checkpoint(folder / "each", replicas.model, *replicas.optimizer);
    ProcessGroup().barrier();
    load_checkpoint(folder / "one", replicas.model, *replicas.optimizer);
    EXPECT_FALSE(all_seeds_agree());
  }
  for (const Layout& layout : {Layout{.tensor = ProcessGroup()}, Layout{.stages = ProcessGroup()}}) {
    CutRun run(layout);
    load_checkpoint(folder / "each", run.model, *run.optimizer);
    EXPECT_TRUE(all_seeds_agree());
  }
}

TEST(JobCheckpoints, PeersMayEachHaveAFileAndAllHearOfAFailure) {
  const SharedFolder folder;
  CutRun run({.tensor = ProcessGroup()});
  const std::filesystem::path own = folder / std::to_string(own_rank());
  save_checkpoint(own, run.model, *run.optimizer, {{"rank", std::to_string(own_rank())}});
  EXPECT_EQ(load_safetensors(own).at("model.0.up.weight").shape(), (Shape{16, 6}));
  EXPECT_EQ(load_checkpoint(own, run.model, *run.optimizer).at("rank"), std::to_string(own_rank()));
  expect_error([&] { save_checkpoint(folder / "missing/run", run.model, *run.optimizer); }, "No such file");
}

TEST(JobCheckpoints, PeersStagesMayHaveOptimizersOfTheirOwn) {
  const Batches data(8, 6);
  const SharedFolder folder;
  const std::filesystem::path path = folder / std::to_string(own_rank() / 2);
  const auto rate_of = [](int stage) { return optim::AdamOptions{.lr = 0.01 * (stage + 1)}; };
  SplitBlocks model(ProcessGroup::self());
  optim::Adam own(model.blocks[own_pair().rank()].parameters(), rate_of(own_pair().rank()));
  dist::Pipeline pipeline([&](const Tensors& batch) { return model.loss(batch[0], batch[1]); }, {.group = own_pair()});
  const auto step = [&] { return pipeline.step(own, {data.x[0], data.y[0]}); };
  step();
  pipeline.share_parameters();
  save_checkpoint(path, model, own);
  const Tensors later = {step(), step()};
  load_checkpoint(path, model, own);
  expect_close({step(), step()}, later, 0);

  SplitBlocks plain(ProcessGroup::self());
  optim::Adam both(plain.blocks[1].parameters());
  both.add_param_group(plain.blocks[0].parameters(), {});
  load_checkpoint(path, plain, both);
  plain.loss(data.x[0], data.y[0]).backward();
  both.step();
  expect_close(plain.loss(data.x[0], data.y[0]), later[1]);
}

TEST(JobCheckpoints, PeersOneSavesAPipelineThatHasShared) {
  const Batches data(8, 6);
  const SharedFolder folder;
  CutRun run({.stages = own_pair()});
  run.train(data, 0);
  run.pipeline->share_parameters();
  if (own_rank() == 1) save_checkpoint(folder / "run", run.model, *run.optimizer);
  ProcessGroup().barrier();
  CutRun plain({});
  load_checkpoint(folder / "run", plain.model, *plain.optimizer);
  expect_close(plain.train(data, 2), run.train(data, 2));
}

struct Table : nn::Module {
  explicit Table(Tensor values) : weight(std::move(values)) { register_parameter("weight", weight); }
  Tensor weight;
};

TEST(JobCheckpoints, ShardsOfAnyLengthAndStepCountJoinOnAnyDevice) {
  const SharedFolder folder;
  const std::int64_t start = own_rank() * (own_rank() + 1) / 2;
  const std::int64_t columns = rank_count() * (rank_count() + 1) / 2;
  const Tensor whole = arange(2 * columns).to(DType::Float32).reshape({2, columns});
  Table table(whole.slice(1, start, start + own_rank() + 1).clone());
  dist::mark_sharded(table.weight, {}, -1);
  optim::SGD optimizer(table.parameters(), {.lr = 0, .momentum = 0.5});
  table.weight.set_grad(table.weight.detach().clone());
  for (int i = 0; i <= own_rank(); ++i) optimizer.step();
  save_checkpoint(folder / "run", table, optimizer);
  expect_close(load_safetensors(folder / "run").at("model.weight"), whole, 0);

  Table again(zeros_like(table.weight));
  dist::mark_sharded(again.weight, {}, 1);
  optim::SGD resumed(again.parameters(), {.momentum = 0.5});
  load_checkpoint(folder / "run", again, resumed);
  expect_close(again.weight, table.weight, 0);
  const TensorFile state{.tensors = resumed.state_dict()};
  for (const auto& [name, tensor] : optimizer.state_dict()) expect_close(state.at(name), tensor, 0);

  Table wider(zeros({2, columns}));
  dist::mark_sharded(wider.weight, {}, 1);
  if (rank_count() > 1) expect_error([&] { load_checkpoint(folder / "run", wider); }, "the ranks' shards together are");
}

TEST(PipelinedModels, PeersLoadOnlyTheirStageOfWhatWasMadeShardedEvenIfItIsFrozen) {
  const Batches data(8, 6);
  const SharedFolder folder;
  const std::filesystem::path path = folder / std::to_string(own_rank());
  const ProcessGroup pair = own_pair();
  const dist::ShardScope scope(pair, 0);
  SplitBlocks model(ProcessGroup::self());
  model.blocks[0].requires_grad_(false);
  optim::SGD optimizer(model.parameters(), {.lr = 0.1, .momentum = 0.5});
  dist::Pipeline pipeline([&](const Tensors& batch) { return model.loss(batch[0], batch[1], 0); }, {.group = pair});
  const auto train = [&] { return pipeline.step(optimizer, {data.x[0], data.y[0]}); };
  train();
  save_checkpoint(path, model, optimizer);
  const Tensors expected{train(), train()};
  load_checkpoint(path, model, optimizer);
  expect_error([&] { model.blocks[1 - pair.rank()].up.weight.to_vector<float>(); }, "this rank's copy is out of date");
  expect_close(Tensors{train(), train()}, expected);
}

TEST(PipelinedModels, PeersAreRefusedOutsideTheirPipelineWhileTheyAreStale) {
  const Batches data(8, 6);
  const SharedFolder folder;
  const std::filesystem::path path = folder / std::to_string(own_rank());
  CutRun run({.stages = own_pair()});
  const auto loss = [&] {
    const GradMode guard = no_grad();
    return run.model.loss(data.x[0], data.y[0]);
  };
  const auto staged_loss = [&] {
    const GradMode guard = no_grad();
    return run.pipeline->run({data.x[0], data.y[0]});
  };
  const Tensor others = run.model.blocks[1 - own_pair().rank()].norm.weight;
  const Tensor view = others.detach()[0];
  const std::vector<std::function<void()>> readers = {[&] { view.item<float>(); },
                                                      loss,
                                                      jit(loss),
                                                      jit(loss, {.capture = Capture::Once}),
                                                      [&] { run.model.state_dict(); },
                                                      [&] { others.to_vector<float>(); },
                                                      [&] { others.detach().sum().item<float>(); }};
  const auto by_hand = [&] {
    const GradMode guard = no_grad();
    for (const Tensor& parameter : run.model.parameters()) {
      if (parameter.grad().defined()) parameter.sub_(parameter.grad() * 0.1);
    }
  };
  using Action = std::function<void()>;
  for (const Action& update : {Action([&] { run.optimizer->step(); }), Action(by_hand)}) {
    for (const Action& mend :
         {Action([&] { run.pipeline->share_parameters(); }), Action([&] { load_checkpoint(path, run.model); })}) {
      run.pipeline->run({data.x[0], data.y[0]});
      for (const Action& read : readers) read();
      update();
      for (const Action& read : readers) expect_error(read, "this rank's copy is out of date");
      const Tensor expected = staged_loss();
      save_checkpoint(path, run.model, *run.optimizer);
      mend();
      expect_close(loss(), expected);
    }
  }
}

}  // namespace
}  // namespace warmfuse::test
