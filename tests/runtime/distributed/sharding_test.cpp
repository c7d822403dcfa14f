#include "gpt.h"
#include "ranks.h"
#include "runtime/record/portion.h"
#include "split_blocks.h"
#include "temporary_folder.h"

namespace warmfuse::test {
namespace {

using dist::Sharding;

constexpr std::array all_shardings = {Sharding::OptimizerState, Sharding::Gradients, Sharding::Parameters};

dist::DataParallelOptions sharded(Sharding sharding, const ProcessGroup& group = {}) {
  return {.group = group, .sharding = sharding, .min_sharded_elements = 0};
}

/// No group of 2 or 4 divides its rows, and of `thin` some ranks have none. `first` is used twice, and `idle` never.
struct OddLayers : nn::Module {
  OddLayers() {
    register_module("first", first);
    register_module("thin", thin);
    register_module("last", last);
    register_module("idle", idle);
  }
  Tensor loss(const Tensor& x, const Tensor& y, bool uses_thin = true) const {
    const Tensor hidden = tanh(first(x));
    return mse_loss(matmul(last(uses_thin ? hidden + thin(hidden) : hidden), first.weight), y);
  }

  nn::Linear first{6, 7};
  nn::Linear thin{7, 1};
  nn::Linear last{7, 7};
  nn::Linear idle{7, 7};
};

enum class Jitting : std::uint8_t { Nothing, Forward, Always, Once };

struct Recipe {
  Jitting jitting = Jitting::Once;
  std::function<std::unique_ptr<optim::Optimizer>(const nn::Module&)> optimizer = two_group_optimizer;
  /// What a step does before the update. It returns the loss.
  std::function<Tensor(const OddLayers&, const Tensor&, const Tensor&, const dist::DataParallel*)> gradients = {};
};

/// The losses, the parameters and the optimizer's state. Without `sharding`, those of one process.
Tensors train_odd_layers(const Batches& data, std::optional<Sharding> sharding, const Recipe& recipe) {
  manual_seed(3);
  const OddLayers model;
  const auto optimizer = recipe.optimizer(model);
  const ProcessGroup group = sharding ? ProcessGroup() : ProcessGroup::self();
  std::optional<dist::DataParallel> parallel;
  if (sharding) parallel.emplace(model, sharded(*sharding));
  const auto forward = jit([&](const Tensor& x, const Tensor& y) { return model.loss(x, y); });
  const auto step = [&](const Tensor& x, const Tensor& y) {
    optimizer->zero_grad();
    Tensor loss;
    if (recipe.gradients) {
      loss = recipe.gradients(model, x, y, parallel ? &*parallel : nullptr);
    } else {
      loss = recipe.jitting == Jitting::Forward ? forward(x, y) : model.loss(x, y);
      loss.backward();
    }
    optim::clip_grad_norm_(model.parameters(), 0.3);
    optimizer->step();
    return all_reduce(loss.detach(), ReduceOp::Avg, group);
  };
  const auto compiled = jit(step, {.capture = recipe.jitting == Jitting::Once ? Capture::Once : Capture::Always});
  Tensors results = train(model, [&](int i) {
    const Tensor x = own_part(data.x[i], 0, group);
    const Tensor y = own_part(data.y[i], 0, group);
    return recipe.jitting >= Jitting::Always ? compiled(x, y) : step(x, y);
  });
  if (recipe.jitting == Jitting::Once) {
    EXPECT_GE(compiled.stats().replays, steps - 2);
  }
  for (const auto& [name, tensor] : optimizer->state_dict()) results.push_back(tensor.clone());
  return results;
}

void expect_like_one_process(const Recipe& recipe, double tolerance = default_tolerance) {
  const Batches data(8, 6);
  const Tensors expected = train_odd_layers(data, std::nullopt, recipe);
  for (const Sharding sharding : all_shardings) {
    SCOPED_TRACE(static_cast<int>(sharding));
    expect_close(train_odd_layers(data, sharding, recipe), expected, tolerance);
  }
}

TEST(Sharding, EqualsOneProcess) { expect_like_one_process({}); }

TEST(Sharding, PeersGatherAndScatterOnAnyDevice) {
  const Batches data(4, 3);
  const auto run = [&](const ProcessGroup& group) {
    const nn::Linear model(3, 3, false);
    const GradMode off(false);
    model.weight.copy_(data.y[0].slice(0, 0, 3));
    const GradMode on(true);
    const dist::DataParallel parallel(model, sharded(Sharding::Parameters, group));
    jit([&] { model(model(data.x[0])).sum().backward(); })();
    return model.weight.grad().clone();
  };
  expect_close(run({}), run(ProcessGroup::self()));
}

TEST(Sharding, PeersEqualOneProcessHoweverMuchIsCompiled) {
  for (const Jitting jitting : {Jitting::Nothing, Jitting::Forward, Jitting::Always}) {
    SCOPED_TRACE(static_cast<int>(jitting));
    expect_like_one_process({.jitting = jitting});
  }
}

TEST(Sharding, PeersAccumulateWithAndWithoutAPause) {
  const auto gradients = [](const OddLayers& model, const Tensor& x, const Tensor& y,
                            const dist::DataParallel* parallel) {
    model.loss(x, y).backward();
    {
      std::optional<dist::DataParallel::NoSync> paused;
      if (parallel != nullptr) paused.emplace(*parallel);
      model.loss(y, x).backward();
    }
    Tensor loss = model.loss(x, x, false);
    loss.backward();
    return loss;
  };
  expect_like_one_process({.gradients = gradients});
  expect_like_one_process({.jitting = Jitting::Nothing, .gradients = gradients});
}

TEST(Sharding, PeersGiveMuonWholeMatrices) {
  const auto muon = [](const nn::Module& model) {
    Tensors matrices = model.parameters();
    std::erase_if(matrices, [](const Tensor& parameter) { return parameter.dim() != 2; });
    return std::make_unique<optim::Muon>(matrices, optim::MuonOptions{.lr = 0.01});
  };
  // Every rank has the whole batch and the mean is exact, as Muon's 16 bits would magnify any other rounding.
  const auto run = [&](Sharding sharding) {
    manual_seed(3);
    const OddLayers model;
    const Batches data(8, 6);
    const dist::DataParallel parallel(model, sharded(sharding));
    const auto optimizer = muon(model);
    const auto step = jit([&](const Tensor& x, const Tensor& y) {
      model.zero_grad();
      Tensor loss = model.loss(x, y);
      loss.backward();
      optimizer->step();
      return loss;
    });
    return train(model, [&](int i) { return step(data.x[i], data.y[i]); });
  };
  const Tensors expected = run(Sharding::None);
  for (const Sharding sharding : all_shardings) expect_close(run(sharding), expected);
}

TEST(Sharding, PeersMayUseOtherParametersUnlessThoseAreSharded) {
  const Batches data(8, 6);
  const auto run = [&](Sharding sharding) {
    manual_seed(3);
    const OddLayers model;
    const dist::DataParallel parallel(model, sharded(sharding));
    const auto optimizer = two_group_optimizer(model);
    return train(model, [&](int i) {
      optimizer->zero_grad();
      Tensor loss = model.loss(own_part(data.x[i]), own_part(data.y[i]), i % 3 == own_rank() % 2);
      loss.backward();
      if (own_rank() == 0) {
        EXPECT_EQ(model.thin.weight.grad().defined(), i % 3 != 2);
      }
      optimizer->step();
      return loss;
    });
  };
  const Tensors expected = run(Sharding::None);
  expect_close(run(Sharding::OptimizerState), expected);
  expect_close(run(Sharding::Gradients), expected);
}

TEST(Sharding, PeersSkipAStepTogetherUnderAGradScaler) {
  const Batches data(8, 6);
  const auto run = [&](Sharding sharding) {
    manual_seed(3);
    const OddLayers model;
    const dist::DataParallel parallel(model, sharded(sharding));
    optim::SGD optimizer(model.parameters(), {.lr = 0.1, .momentum = 0.9});
    GradScaler scaler;
    const auto step = jit([&](const Tensor& x, const Tensor& y, const Tensor& spoiler) {
      optimizer.zero_grad();
      Tensor loss = model.loss(x, y);
      scaler.scale(loss + (model.last.weight[0] * spoiler).sum()).backward();  // It reaches the first rank's rows.
      scaler.step(optimizer);
      scaler.update();
      return loss;
    });
    Tensors results = train(
        model, [&](int i) { return step(own_part(data.x[i]), own_part(data.y[i]), full({}, i == 4 ? inf : 0.0F)); });
    EXPECT_EQ(scaler.get_scale(), 32768);
    return results;
  };
  const Tensors expected = run(Sharding::None);
  for (const Sharding sharding : all_shardings) expect_close(run(sharding), expected);
}

std::int64_t bytes_held(const Tensor& tensor) {
  return runtime::own_elements(tensor).impl()->storage->array.buffer->size();
}

TEST(Sharding, PeersHoldOnlyTheirRows) {
  constexpr std::int64_t whole = 64 * 32 * 4;
  for (const Sharding sharding : all_shardings) {
    const nn::Linear model(32, 64);
    const dist::DataParallel parallel(model, {.sharding = sharding, .min_sharded_elements = 64 * 32});
    optim::SGD optimizer(model.parameters(), {.lr = 0.1, .momentum = 0.9});
    model(ones({2, 32})).sum().backward();
    optimizer.step();
    const auto own_rows = [&](Sharding from) { return sharding >= from ? 64 / rank_count() : 64; };
    EXPECT_EQ(dist::local_rows(model.weight).size(0), own_rows(Sharding::Parameters));
    EXPECT_EQ(bytes_held(model.weight), whole / 64 * own_rows(Sharding::Parameters));
    EXPECT_EQ(dist::local_rows(model.weight.grad()).size(0), own_rows(Sharding::Gradients));
    EXPECT_EQ(dist::local_rows(model.bias).size(0), 64);
    std::int64_t state = 0;
    for (const auto& [name, tensor] : optimizer.state_dict()) state += tensor.dim() == 2 ? bytes_held(tensor) : 0;
    EXPECT_EQ(state, whole / rank_count());
  }
}

TEST(Sharding, PeersReadAndWriteAShardedTensorAsAWholeOne) {
  const auto use = [](const ProcessGroup& group) {
    manual_seed(4);
    const dist::ShardScope scope(group, 0);
    nn::Embedding table(7, 3, 5);
    const dist::DataParallel parallel(table, {.group = group});
    EXPECT_EQ(dist::local_rows(table.weight).size(0) < 7, group.size() > 1);
    const NamedTensors first = table.state_dict();
    table.weight.t().square().sum().backward();
    Tensors seen{table.weight.detach().clone(), grad(table.weight.sum(), table.weight)};
    const GradMode off(false);
    table.weight.grad().mul_(0.5);
    table.weight.set_grad(table.weight.grad());
    table.weight[1].add_(table.weight.grad()[6]);
    seen.insert(seen.end(), {table.weight.clone(), first[0].second.clone()});
    table.to(DType::Float64);
    EXPECT_EQ(dist::local_rows(table.weight).size(0) < 7, group.size() > 1);
    seen.insert(seen.end(), {table.weight.clone(), table.weight.grad().clone()});
    table.load_state_dict(first);
    dist::unshard(table);
    EXPECT_EQ(dist::local_rows(table.weight).size(0), 7);
    seen.push_back(table.weight.detach());
    return seen;
  };
  expect_close(use({}), use(ProcessGroup::self()));
}

TEST(Sharding, AfterItHasEndedEachRankTrainsByItself) {
  const Batches data(8, 6);
  const auto run = [&](Sharding sharding) {
    manual_seed(3);
    const OddLayers model;
    const auto optimizer = two_group_optimizer(model);
    const auto backward = [&](int i) {
      optimizer->zero_grad();
      model.loss(own_part(data.x[i]), own_part(data.y[i])).backward();
    };
    const auto update = [&] {
      optim::clip_grad_norm_(model.parameters(), 0.3);
      optimizer->step();
    };
    {
      const dist::DataParallel parallel(model, sharded(sharding));
      backward(0);
      update();
      backward(1);
    }
    dist::unshard(model);
    update();
    for (const int i : {2, 3}) {
      backward(i);
      update();
    }
    if (const TemporaryFolder folder; own_rank() == 0) save_checkpoint(folder / "own", model, *optimizer);
    return model.parameters();
  };
  const Tensors expected = run(Sharding::None);
  for (const Sharding sharding : all_shardings) expect_close(run(sharding), expected);
}

TEST(Sharding, PeersGoOnUnderADataParallelOfOtherRanks) {
  const Batches data(8, 6);
  const ProcessGroup half = ProcessGroup().split(own_rank() % 2);
  const auto run = [&](Sharding first, Sharding second) {
    manual_seed(3);
    const OddLayers model;
    const auto optimizer = two_group_optimizer(model);
    const auto step = [&](int i) {
      model.loss(own_part(data.x[i]), own_part(data.y[i])).backward();
      optimizer->step();
    };
    {
      const dist::DataParallel parallel(model, sharded(first));
      step(0);
    }
    dist::unshard(model);
    if (second != Sharding::None) {
      if (first >= Sharding::Gradients)
        expect_error([&] { const dist::DataParallel parallel(model, sharded(second, half)); }, "call zero_grad first");
      optimizer->zero_grad();
    }
    const dist::DataParallel parallel(model, sharded(second, half));
    for (const int i : {1, 2}) step(i);  // They add to any gradient that is left.
    return model.parameters();
  };
  for (const Sharding second : {Sharding::None, Sharding::Gradients}) {
    const Tensors expected = run(Sharding::None, second);
    for (const Sharding first : all_shardings) expect_close(run(first, second), expected);
  }
}

TEST(Sharding, PeersTrainAGptThatWasNeverWhole) {
  const Tensor tokens = randint(0, 11, {steps, 2, 4, 5});
  const auto run = [&](const ProcessGroup& group) {
    manual_seed(2);
    const dist::ShardScope scope(group, 0);
    const examples::Gpt model({.vocab = 11, .length = 5, .width = 8, .heads = 2, .layers = 1});
    std::optional<dist::DataParallel> parallel;
    if (group.size() > 1) parallel.emplace(model);
    optim::SGD optimizer(model.parameters(), {.lr = 0.1});
    const auto step = jit(
        [&](const Tensor& batch) {
          optimizer.zero_grad();
          const Tensor loss = model.loss(batch[0], batch[1]);
          loss.backward();
          optimizer.step();
          return all_reduce(loss.detach(), ReduceOp::Avg, group);
        },
        {.capture = Capture::Once});
    return train(model, [&](int i) { return step(own_part(tokens[i], 1, group)); });
  };
  expect_close(run({}), run(ProcessGroup::self()));
}

TEST(Sharding, PeersPutShardedWeightsToAnyUse) {
  struct Model : nn::Module {
    Model() {
      register_module("cell", cell);
      register_module("convolution", convolution);
    }
    nn::Linear cell{3, 3};
    nn::Conv1d convolution{3, 3, 2};
  };
  const Tensor x = randn({4, 2, 3});
  const auto run = [&](Sharding sharding, bool is_compiled) {
    manual_seed(1);
    const Model model;
    const dist::DataParallel parallel(model, sharded(sharding));
    const auto step = [&] {
      const auto turn = [&](const Tensor& state, const Tensor& row) {
        return std::pair(tanh(model.cell(state + row)), std::tuple());
      };
      const Tensor input = x.clone().requires_grad_();
      const Tensor last = scan(turn, x[0], input).first;
      const Tensor mapped = func::vmap([&](const Tensor& row) { return model.cell(row); })(last);
      const Tensor loss = mapped.sum() + model.convolution(input.transpose(1, 2)).square().sum();
      const Tensor slope = grad({loss}, {input}, {.create_graph = true})[0];
      (loss + slope.square().sum()).backward();
    };
    is_compiled ? jit(step)() : step();
    return Tensors{model.cell.weight.grad().clone(), model.convolution.weight.grad().clone()};
  };
  const Tensors expected = run(Sharding::None, true);
  expect_close(run(Sharding::Parameters, true), expected);
  expect_close(run(Sharding::Parameters, false), expected);
}

TEST(Sharding, PeersGatherInOneOrderThoughOnlyOneCutsItsLogitsIntoChunks) {
  constexpr std::int64_t classes = 1 << 14;
  const Tensor tokens = randint(classes, {own_rank() == 0 ? 600 : 2});
  const auto run = [&](Sharding sharding) {
    manual_seed(1);
    nn::ModuleList<nn::Linear> layers;
    const nn::Linear& inner = layers.emplace_back(4, 4);
    const nn::Linear& head = layers.emplace_back(4, classes);
    const dist::DataParallel parallel(layers, sharded(sharding));
    const auto loss = [&] { return cross_entropy(head(inner(embedding(tokens, head.weight))), tokens); };
    jit([&] { loss().backward(); })();
    jit(loss)().backward();
    return Tensors{inner.weight.grad().clone(), head.weight.grad().clone()};
  };
  expect_close(run(Sharding::Parameters), run(Sharding::None));
}

TEST(Sharding, PeersScatterEachGradientAtOnceWithoutJit) {
  const OddLayers model;
  const dist::DataParallel parallel(model, sharded(Sharding::Parameters));
  const Tensor hidden = model.first(ones({1, 6}));
  std::int64_t rows = 0;
  hidden.register_hook([&](const Tensor& grad) {
    rows = runtime::own_elements(model.last.weight.grad()).size(0);
    return grad;
  });
  model.last(hidden).sum().backward();
  EXPECT_EQ(rows, 8 / rank_count());
}

/// Its weights are far larger than its activations.
struct WideLayers : nn::Module {
  static constexpr int count = 24;
  static constexpr std::int64_t layer_bytes = 64 * 64 * 4;

  WideLayers() {
    for (int i = 0; i < count; ++i) layers.emplace_back(64, 64, false);
    register_module("layers", layers);
  }
  nn::ModuleList<nn::Linear> layers;
};

TEST(Sharding, PeersHaveOnlyAFewWeightsWholeAtATime) {
  const Tensor x = randn({1, 64});
  enum class Variant : std::uint8_t { Plain, Mixed, Checkpointed };
  for (const Variant variant : {Variant::Plain, Variant::Mixed, Variant::Checkpointed}) {
    SCOPED_TRACE(static_cast<int>(variant));
    const Autocast mixed(variant == Variant::Mixed);
    const auto run = [&](Sharding sharding) {
      manual_seed(1);
      const WideLayers model;
      const dist::DataParallel parallel(model, sharded(sharding));
      const auto loss = [&] {
        Tensor hidden = x;
        for (int i = 0; i < WideLayers::count; ++i) {
          const auto body = [&] { return tanh(model.layers[i](hidden)); };
          hidden = variant == Variant::Checkpointed ? checkpoint(body) : body();
        }
        return hidden.sum();
      };
      const auto step = jit([&] { loss().backward(); });
      step();
      const auto forward = jit(loss);
      forward().backward();
      if (sharding == Sharding::Parameters) {
        // Three weights and three gradients, with room for what the plan leaves unused.
        EXPECT_LE(step.stats().workspace_bytes, 9 * WideLayers::layer_bytes);
        EXPECT_LE(forward.stats().workspace_bytes, 9 * WideLayers::layer_bytes);
        EXPECT_LT(forward.stats().saved_bytes, WideLayers::layer_bytes);
      }
      Tensors gradients;
      for (const Tensor& parameter : model.parameters()) gradients.push_back(parameter.grad().clone());
      return gradients;
    };
    expect_close(run(Sharding::Parameters), run(Sharding::None));
  }
}

/// The losses. The model is made sharded over `made_over`.
Tensors train_in_layout(const Batches& data, const Layout& layout, Sharding sharding, const ProcessGroup& made_over) {
  manual_seed(5);
  const dist::ShardScope scope(made_over, 0);
  const SplitBlocks model(layout.tensor);
  const ProcessGroup rows = layout.data.value_or(ProcessGroup::self());
  const ProcessGroup stages = layout.stages.value_or(ProcessGroup::self());
  const dist::DataParallel replicas(model, sharded(sharding, rows));
  dist::Pipeline pipeline(
      [&](const Tensors& batch) { return model.loss(batch[0], batch[1]); },
      {.schedule = dist::Schedule::FThenB, .micro_batches = 2, .chunks_per_stage = 2, .group = stages});
  const auto optimizer = two_group_optimizer(model);
  Tensors losses;
  for (int i = 0; i < steps; ++i) {
    const Tensors batch{own_part(data.x[i], 0, rows), own_part(data.y[i], 0, rows)};
    optimizer->zero_grad();
    const Tensor loss = layout.stages ? pipeline.run(batch) : model.loss(batch[0], batch[1]);
    if (!layout.stages) loss.backward();
    optim::clip_grad_norm_(model.parameters(), 0.5);
    optimizer->step();
    losses.push_back(all_reduce(loss.detach(), ReduceOp::Avg, rows));
  }
  if (stages.size() == 2) {
    EXPECT_EQ(bytes_held(model.blocks[1 - stages.rank()].up.weight), 4);
    EXPECT_GT(bytes_held(model.blocks[stages.rank()].up.weight), 4);
    const NamedTensors state = optimizer->state_dict();
    const auto is_free = [](const auto& entry) { return entry.second.dim() == 2 && bytes_held(entry.second) == 4; };
    EXPECT_EQ(std::ranges::count_if(state, is_free), 4);  // Two moments of two matrices.
  }
  return losses;
}

TEST(Sharding, PeersCombineItWithTheOtherKinds) {
  const Batches data(8, 6);
  const ProcessGroup alone = ProcessGroup::self();
  const Tensors expected = train_in_layout(data, {}, Sharding::None, alone);
  const ProcessGroup pair = ProcessGroup().split(own_rank() / 2);
  const ProcessGroup across = ProcessGroup().split(own_rank() % 2);
  for (const Sharding sharding : all_shardings) {
    SCOPED_TRACE(static_cast<int>(sharding));
    const ProcessGroup made_over = sharding == Sharding::Parameters ? across : alone;
    expect_close(train_in_layout(data, {.tensor = pair, .data = across}, sharding, made_over), expected);
    expect_close(train_in_layout(data, {.data = across, .stages = pair}, sharding, made_over), expected);
  }
  expect_close(train_in_layout(data, {.data = across, .stages = pair}, Sharding::None, {}), expected);
  expect_close(train_in_layout(data, {.data = ProcessGroup()}, Sharding::None, pair), expected);
}

TEST(Sharding, PeersMoveAShardedModelToItsStagesInTheFirstRun) {
  const Batches data(8, 6);
  const ProcessGroup pair = ProcessGroup().split(own_rank() / 2);
  const auto run = [&](const ProcessGroup& made_over) {
    manual_seed(5);
    const dist::ShardScope scope(made_over, 0);
    const SplitBlocks model(ProcessGroup::self());
    model.blocks[0].requires_grad_(false);
    dist::Pipeline pipeline([&](const Tensors& batch) { return model.loss(batch[0], batch[1], 0.5); }, {.group = pair});
    Tensors results{pipeline.run({data.x[0], data.y[0]})};
    EXPECT_EQ(bytes_held(model.blocks[1 - pair.rank()].up.weight) == 4, made_over.size() > 1);
    pipeline.share_parameters();
    for (const Tensor& parameter : model.parameters()) results.push_back(parameter.detach());
    return results;
  };
  expect_close(run(pair), run(ProcessGroup::self()));
}

TEST(Sharding, PeersRefuseWhatItCannotDo) {
  expect_error([] { const dist::ShardScope scope({}, -1); }, "min_elements -1 must not be negative");
  const ProcessGroup reversed = ProcessGroup().split(0, -own_rank());
  const dist::ShardScope scope({}, 0);
  const nn::Embedding table(8, 4);
  const Tensor ids = arange(2);
  expect_error([&] { embedding(ids, table.weight, {}, true); }, "is sharded, so its gradient cannot be sparse");
  expect_error([&] { const dist::DataParallel parallel(table, sharded(Sharding::Gradients, reversed)); },
               "\"weight\" is sharded over ranks 0, 1");
  expect_error([] { const dist::RowParallelLinear layer(8, 4); }, "hold different parts of the model");
  expect_error([&] { dist::mark_sharded(table.weight, {}, 0); }, "hold different parts of the model");
  const auto once = jit([](const Tensor& x) { return x + 1; }, {.capture = Capture::Once});
  expect_error([&] { once(table.weight); }, "takes no sharded argument");
  expect_error([&] { dist::local_rows(table.weight.detach()[0]); }, "only a view of a sharded tensor");
  const nn::Embedding sparse(8, 4, {}, true);
  EXPECT_EQ(dist::local_rows(sparse.weight).size(0), 8);
}

}  // namespace
}  // namespace warmfuse::test
