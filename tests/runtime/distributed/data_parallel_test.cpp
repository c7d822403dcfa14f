#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "gpt.h"
#include "ranks.h"
#include "runtime/tensor/tensor_impl.h"
#include "temporary_folder.h"

namespace warmfuse::test {
namespace {

using Names = std::vector<std::vector<std::string>>;

Names names_in(const std::vector<dist::GradientGroup>& groups) {
  Names names;
  for (const dist::GradientGroup& group : groups) names.push_back(group.names);
  return names;
}

TEST(CoalescingAlone, GroupsByLayerSizeAndCount) {
  NamedTensors finished;
  for (const auto& [name, bytes] : {std::pair{"fc2.w", 1'048'576},
                                    {"fc2.b", 2'048},
                                    {"fc1.w", 2'097'152},
                                    {"ln.g", 40},
                                    {"fc1.b", 4'096},
                                    {"emb", 1'048'576}}) {
    finished.emplace_back(name, zeros({bytes / 4}));
  }
  const auto grouped = [&](const dist::CoalesceOptions& options) {
    return names_in(dist::coalesce_gradients(finished, options));
  };
  EXPECT_EQ(grouped({.mode = dist::Grouping::PerLayer}),
            (Names{{"fc2.w", "fc2.b"}, {"fc1.w", "fc1.b"}, {"ln.g"}, {"emb"}}));
  EXPECT_EQ(grouped({.size_limit = 1 << 20}), (Names{{"fc2.w", "fc2.b"}, {"fc1.w", "fc1.b"}, {"ln.g", "emb"}}));
  EXPECT_EQ(grouped({.size_limit = 2 << 20}), (Names{{"fc2.w", "fc2.b", "fc1.w", "fc1.b"}, {"ln.g", "emb"}}));
  EXPECT_EQ(grouped({.size_limit = 100 << 20, .count_limit = 5}),
            (Names{{"fc2.w", "fc2.b", "fc1.w", "fc1.b", "ln.g"}, {"emb"}}));
  const std::vector<dist::GradientGroup> single = dist::coalesce_gradients(finished, {.mode = dist::Grouping::Single});
  ASSERT_EQ(single.size(), 1U);
  EXPECT_THAT(single[0].offsets, ::testing::ElementsAre(0, 1'048'576, 1'050'624, 3'147'776, 3'151'872, 3'152'128));
  EXPECT_EQ(single[0].bytes, 4'200'704);
  expect_error([&] { grouped({.size_limit = 0}); }, "size_limit 0 must be positive");
  expect_error([&] { grouped({.count_limit = 0}); }, "count_limit 0 must be positive");
}

TEST(CoalescingAlone, SplitsAtTheLastDotAndByDtype) {
  const Tensor wide = zeros({2});
  const Tensor narrow = zeros({2}, DType::BFloat16);
  EXPECT_EQ(names_in(dist::coalesce_gradients({{"layers.0.w", wide}, {"layers.1.w", wide}},
                                              {.mode = dist::Grouping::PerLayer})),
            (Names{{"layers.0.w"}, {"layers.1.w"}}));
  EXPECT_EQ(names_in(dist::coalesce_gradients({{"a.w", narrow}, {"a.b", wide}, {"b.w", narrow}, {"b.b", wide}},
                                              {.mode = dist::Grouping::Single})),
            (Names{{"a.w", "b.w"}, {"a.b", "b.b"}}));
}

enum class Compiling : std::uint8_t { Nothing, Forward, Step, StepOnce };
constexpr std::array every_way{Compiling::Nothing, Compiling::Forward, Compiling::Step, Compiling::StepOnce};

using LossOf = std::function<Tensor(const Tensor& x, const Tensor& y)>;

LossOf training_step(Compiling way, const LossOf& loss_of, optim::Optimizer& optimizer, const Tensors& clipped = {}) {
  const LossOf forward = way == Compiling::Forward ? jit(loss_of) : loss_of;
  LossOf step = [forward, clipped, &optimizer](const Tensor& x, const Tensor& y) {
    optimizer.zero_grad();
    Tensor loss = forward(x, y);
    loss.backward();
    if (!clipped.empty()) optim::clip_grad_norm_(clipped, 0.5);
    optimizer.step();
    return loss;
  };
  if (way < Compiling::Step) return step;
  return jit(step, {.capture = way == Compiling::Step ? Capture::Always : Capture::Once});
}

struct TwoBlocks : nn::ModuleOf<TwoBlocks> {
  TwoBlocks() {
    register_module("first", first);
    register_module("second", second);
  }
  Tensor forward(const Tensor& x, const Tensor& y) const { return mse_loss(second(first(x)), y); }

  examples::FeedForward first{6};
  examples::FeedForward second{6};
};

/// Without `options`, one process trains on the whole of each batch.
Tensors train_two_blocks(const Batches& data, Compiling way, const std::optional<dist::CoalesceOptions>& options) {
  manual_seed(options ? 1 + own_rank() : 1);  // Only rank 0 starts with the right weights.
  TwoBlocks model;
  std::optional<dist::DataParallel> parallel;
  if (options) parallel.emplace(model, dist::DataParallelOptions{.coalesce = *options});
  const auto optimizer = two_group_optimizer(model);
  const LossOf step = training_step(way, std::cref(model), *optimizer, model.parameters());
  return train(model, [&](int i) {
    if (!options) return step(data.x[i], data.y[i]);
    return all_reduce(step(own_part(data.x[i]), own_part(data.y[i])).detach(), ReduceOp::Avg);
  });
}

TEST(DataParallel, EqualsOneProcessHoweverItIsCompiledOrGrouped) {
  const Batches data(8, 6);
  const Tensors expected = train_two_blocks(data, Compiling::Step, {});
  for (const Compiling way : every_way) {
    SCOPED_TRACE(static_cast<int>(way));
    expect_close(train_two_blocks(data, way, dist::CoalesceOptions{.size_limit = 600}), expected);
  }
  for (const dist::Grouping mode : {dist::Grouping::PerLayer, dist::Grouping::Single})
    expect_close(train_two_blocks(data, Compiling::StepOnce, dist::CoalesceOptions{.mode = mode}), expected);
}

TEST(DataParallel, TrainsAGptAsOneProcessDoes) {
  const Tensor tokens = randint(11, {steps, 4, 7});
  const auto run = [&](bool parallel) {
    manual_seed(2);
    examples::Gpt model({.vocab = 11, .length = 6, .width = 16, .heads = 2, .layers = 2});
    std::optional<dist::DataParallel> replicas;
    if (parallel) replicas.emplace(model);
    optim::SGD optimizer(model.parameters(), {.lr = 0.02, .momentum = 0.9});
    const LossOf step = training_step(
        Compiling::StepOnce, [&](const Tensor& x, const Tensor& y) { return model.loss(x, y); }, optimizer);
    return train(model, [&](int i) {
      const Tensor rows = parallel ? own_part(tokens[i]) : tokens[i];
      const Tensor loss = step(rows.slice(1, 0, 6), rows.slice(1, 1)).detach();
      return parallel ? all_reduce(loss, ReduceOp::Avg) : loss;
    });
  };
  const Tensors expected = run(false);
  expect_close(run(true), expected);
}

struct TwoNumbers : nn::Module {
  TwoNumbers() {
    register_parameter("p", p);
    register_parameter("q", q);
  }
  Tensor p = ones({});
  Tensor q = ones({});
};

TEST(DataParallel, GivesAllRanksAGradientThatOneHasOnAnyDevice) {
  for (const Compiling way : {Compiling::Forward, Compiling::StepOnce}) {
    TwoNumbers model;
    const dist::DataParallel parallel(model);
    optim::SGD optimizer(model.parameters(), {.lr = 0.1, .weight_decay = 0.1});
    const auto loss_of = [&](const Tensor& x, const Tensor&) {
      return own_rank() == rank_count() - 1 ? model.p * x + model.q * x : model.p * x;
    };
    training_step(way, loss_of, optimizer)(full({}, 2.0), zeros({}));
    const double dq = 2.0 / rank_count();
    expect_values(model.p, {0.79});
    expect_values(model.q, {0.99 - 0.1 * dq});
    expect_values(model.q.grad(), {dq});
  }
}

TEST(DataParallel, LeavesAParameterAloneThatNoRankUses) {
  for (const Compiling way : every_way) {
    for (const bool behind_detach : {false, true}) {
      TwoNumbers model;
      const dist::DataParallel parallel(model);
      optim::SGD optimizer(model.parameters(), {.lr = 0.1, .momentum = 0.5, .weight_decay = 0.1});
      const auto loss_of = [&](const Tensor& x, const Tensor&) {
        return behind_detach ? model.p * x * model.q.detach() : model.p * x;
      };
      training_step(way, loss_of, optimizer)(full({}, 2.0), zeros({}));
      expect_values(model.p, {0.79});
      expect_values(model.q, {1}, 0);
      EXPECT_FALSE(model.q.grad().defined());
      const TensorFile state{.tensors = optimizer.state_dict()};
      expect_values(state.at("state.0.step"), {1});
      expect_values(state.at("state.1.step"), {0});
      expect_values(state.at("state.1.momentum_buffer"), {0});
    }
  }
}

struct Experts : nn::Module {
  Experts() {
    register_module("shared", shared);
    for (std::size_t i = 0; i < experts.size(); ++i) register_module(std::to_string(i), experts[i]);
  }
  /// Each rank has its own number of rows. On some steps a rank uses no parameter at all, or no rank the last expert.
  Tensor loss(const Tensor& x, int rank, int step) const {
    const Tensor rows = x.slice(0, 0, 1 + (rank + step) % 3);
    if ((step + rank) % 5 == 4) return rows.clone().requires_grad_().sum();
    const Tensor h = experts[(rank + step) % 2](tanh(shared(rows)));
    return (step % 3 == 1 && rank == 0 ? experts[2](h) : h).square().mean();
  }

  nn::Linear shared{4, 4};
  std::array<nn::Linear, 3> experts{nn::Linear(4, 4), nn::Linear(4, 4), nn::Linear(4, 4)};
};

TEST(DataParallel, AgreesAcrossShapesAndBranches) {
  const Batches data(3, 4);
  const auto run = [&](std::optional<Compiling> way) {
    manual_seed(3);
    Experts model;
    std::optional<dist::DataParallel> parallel;
    if (way) parallel.emplace(model, dist::DataParallelOptions{.coalesce = {.count_limit = 3}});
    const auto optimizer = two_group_optimizer(model);
    return train(model, [&](int i) {
      const auto loss_of = [&](const Tensor& x, const Tensor&) {
        if (way) return model.loss(x, own_rank(), i);
        Tensor sum = zeros({});
        for (int rank = 0; rank < rank_count(); ++rank) sum = sum + model.loss(x, rank, i);
        return sum / rank_count();
      };
      const Tensor loss = training_step(way.value_or(Compiling::Nothing), loss_of, *optimizer)(data.x[i], data.y[i]);
      return way ? all_reduce(loss.detach(), ReduceOp::Avg) : loss;
    });
  };
  const Tensors expected = run({});
  for (const Compiling way : {Compiling::Nothing, Compiling::Forward, Compiling::Step})
    expect_close(run(way), expected);
}

TEST(DataParallel, AccumulatesWithAndWithoutExchanging) {
  TwoNumbers model;
  const Tensor own = full({}, own_rank() + 1.0);
  const double mean = (rank_count() + 1) / 2.0;
  const auto add = jit([&](const Tensor& x) { (model.p * x).backward(); }, {.capture = Capture::Once});
  add(own);  // This capture knows nothing of other ranks.
  model.zero_grad();

  const dist::DataParallel parallel(model);
  for (int round = 0; round < 3; ++round) {
    model.zero_grad();
    {
      const auto paused = parallel.no_sync();
      add(own);
      add(own);
      expect_values(model.p.grad(), {2 * own.item<double>()});
    }
    add(own);
    if (round == 0) expect_values(model.p.grad(), {3 * mean});
    add(own);
    (model.q * own).backward();
    expect_values(model.p.grad(), {4 * mean});
    expect_values(model.q.grad(), {mean});
  }
}

TEST(DataParallel, KeepsGradientsInOnePinnedBufferWithZerosBetween) {
  const Batches data(8, 6);
  TwoBlocks model;
  const dist::DataParallel parallel(model, {.coalesce = {.mode = dist::Grouping::Single}});
  optim::SGD optimizer(model.parameters(), {.lr = 0.1});
  const LossOf step = training_step(Compiling::StepOnce, std::cref(model), optimizer);
  const auto address = [](const Tensor& parameter) { return parameter.grad().impl()->storage->array.data(); };
  step(data.x[0], data.y[0]);
  const std::byte* const start = address(model.second.down.bias);
  const Tensor kept = model.second.down.bias.grad();
  const std::vector<double> kept_values = kept.to_vector<double>();
  step(data.x[1], data.y[1]);

  const dist::GradientGroup& group = parallel.groups().at(0);
  EXPECT_THAT(group.names,
              ::testing::ElementsAre("second.down.bias", "second.down.weight", "second.up.bias", "second.up.weight",
                                     ::testing::_, ::testing::_, "first.down.bias", ::testing::_, ::testing::_,
                                     ::testing::_, ::testing::_, ::testing::_));
  const TensorFile parameters{.tensors = model.named_parameters()};
  for (std::size_t i = 0; i < group.names.size(); ++i) {
    const Tensor& parameter = parameters.at(group.names[i]);
    EXPECT_EQ(address(parameter), start + group.offsets[i]);
    const std::byte* const end = start + (i + 1 < group.names.size() ? group.offsets[i + 1] : group.bytes);
    EXPECT_TRUE(std::all_of(start + group.offsets[i] + 4 * parameter.numel(), end,
                            [](std::byte each) { return each == std::byte{0}; }));
  }
  expect_values(kept, kept_values, 0);

  // A write to a gradient reaches the update.
  const Tensor before = model.first.up.bias.detach().clone();
  model.first.up.bias.grad().zero_();
  optimizer.step();
  expect_close(model.first.up.bias, before, 0);
}

TEST(DataParallel, StartsEachGroupWhileTheBackwardGoesOn) {
  const Batches data(8, 6);
  for (const Compiling way : {Compiling::Forward, Compiling::Step}) {
    TwoBlocks model;
    const dist::DataParallel parallel(model, {.coalesce = {.count_limit = 6}});
    optim::SGD optimizer(model.parameters());
    const LossOf step = training_step(way, std::cref(model), optimizer);
    const TemporaryFolder folder;
    std::filesystem::path path;
    {
      const Profiler profiler(folder / "trace.json");
      path = profiler.path();
      step(data.x[0], data.y[0]);
    }
    const nlohmann::json trace = nlohmann::json::parse(read_bytes(path));
    std::string order;  // A letter for each matmul of the backward, each start, each wait and each copy.
    for (const nlohmann::json& event : trace.at("traceEvents")) {
      const std::string name = event.value("name", "");
      if (event.value("cat", "") == "collective") order += name == "await" ? 'w' : 's';
      if (name.starts_with("matmul") && event["args"]["role"] == "backward")
        order += name.ends_with("copy") ? 'G' : 'm';
    }
    // Each weight's gradient is written to the buffer by its own matmul.
    EXPECT_THAT(order, ::testing::MatchesRegex(rank_count() > 1 ? "(m*Gm*){2}s(m*Gm*){2}sww" : "(m*Gm*){4}"));
  }
}

TEST(DataParallel, PeersStartExchangesWithinAPlainStackOfLayers) {
  nn::Sequential model;
  for (int layer = 0; layer < 8; ++layer) model.emplace_back<nn::Linear>(16, 16, false);
  const dist::DataParallel parallel(model, {.coalesce = {.count_limit = 1}});
  const auto step = jit([&](const Tensor& x) { model(x).square().sum().backward(); });
  const TemporaryFolder folder;
  std::filesystem::path path;
  {
    const Profiler profiler(folder / "trace.json");
    path = profiler.path();
    step(randn({192, 16}));
  }
  const nlohmann::json trace = nlohmann::json::parse(read_bytes(path));
  std::string order;  // A letter for each exchange, and for each chain of the backward.
  for (const nlohmann::json& event : trace.at("traceEvents")) {
    const std::string kind = event.value("cat", "");
    if (kind == "collective") order += 's';
    if (kind == "instruction" && event["args"]["role"] == "backward" &&
        event["args"].value("ops", "").starts_with("matmul matmul"))
      order += 'c';
  }
  EXPECT_THAT(order, ::testing::MatchesRegex(".*s.*c.*"));
}

TEST(DataParallel, UpdatesTheWholeBufferInAFewLaunchesWithEachGroupsOwnRate) {
  const auto update_of = [](int layers, bool coalesced) {
    manual_seed(9);
    nn::Sequential model;
    for (int i = 0; i < layers; ++i) model.emplace_back<nn::Linear>(3, 3);
    std::optional<dist::DataParallel> parallel;
    if (coalesced) parallel.emplace(model);
    const auto optimizer = two_group_optimizer(model);
    const auto update = jit([&] { optimizer->step(); });
    jit([&] {
      for (const Tensor& parameter : model.parameters()) parameter.set_grad(sin(parameter.detach()));
    })();
    zeros({}).requires_grad_().backward();
    update();
    return std::pair(update.stats().launches, model.parameters());
  };
  const auto [launches, parameters] = update_of(40, true);
  EXPECT_EQ(launches, update_of(2, true).first);
  EXPECT_LE(launches, 3);
  expect_close(parameters, update_of(40, false).second);
}

TEST(DataParallel, AveragesEachDtypeInAGroupOfItsOwn) {
  TwoNumbers model;
  model.q = ones({}, DType::BFloat16).requires_grad_();
  const dist::DataParallel parallel(model);
  ((model.p + model.q) * (own_rank() + 1)).backward();
  EXPECT_EQ(parallel.groups().size(), 2U);
  for (const Tensor& parameter : model.parameters()) expect_values(parameter.grad(), {(rank_count() + 1) / 2.0});
}

TEST(DataParallel, ABadLabelChangesNothing) {
  nn::Linear model(3, 4);
  const dist::DataParallel parallel(model);
  optim::SGD optimizer(model.parameters(), {.lr = 0.1});
  const auto loss_of = [&](const Tensor& x, const Tensor& y) { return cross_entropy(model(x), y); };
  const LossOf step = training_step(Compiling::StepOnce, loss_of, optimizer);
  step(ones({1, 3}), tensor({1}));
  const Tensor before = model.weight.detach().clone();
  expect_error([&] { step(ones({1, 3}), tensor({9})); }, "cross_entropy");
  optimizer.step();
  expect_close(model.weight, before, 0);
  step(ones({1, 3}), tensor({1}));
  EXPECT_FALSE(all_close(model.weight, before, 1e-3));
}

TEST(DataParallel, ARankMayCatchAnErrorIfItStillUpdates) {
  TwoNumbers model;
  const dist::DataParallel parallel(model);
  optim::SGD optimizer(model.parameters(), {.lr = 1});
  const auto twice = jit([&] {
    for (int i = 0; i < 2; ++i) {
      optimizer.zero_grad();
      (model.p + model.q).backward();
      optimizer.step();
      if (own_rank() == 0) model.p.item<double>();  // So its work is cut into other runs.
    }
  });
  for (int i = 0; i < 3; ++i) {
    twice();
    (model.p + model.q).backward();
    if (own_rank() == 0) expect_error([] { cross_entropy(ones({1, 2}), tensor({7})); }, "cross_entropy");
    optimizer.step();
  }
  expect_values(model.p, {-11});
}

TEST(DataParallel, FollowsAConvertedModelOnAnyDevice) {
  const Device device = default_device();
  const double mean = (rank_count() + 1) / 2.0;
  for (const Compiling way : {Compiling::Nothing, Compiling::StepOnce}) {
    const DeviceScope on_cpu(Device::cpu());
    TwoNumbers model;
    const dist::DataParallel parallel(model);
    optim::SGD optimizer(model.parameters(), {.lr = 1, .momentum = 0.5});
    const LossOf step =
        training_step(way, [&](const Tensor& x, const Tensor&) { return (model.p + model.q) * x; }, optimizer);
    const Tensor own = full({}, own_rank() + 1.0);
    step(own, own);
    model.to(DType::Float64);
    expect_values(model.p.grad(), {mean});
    step(own, own);
    EXPECT_EQ(parallel.groups().at(0).dtype, DType::Float64);
    model.to(DType::Float32);  // The simulator sums no other dtype.
    model.to(device);
    step(own, own);
    step(own, own);
    expect_values(model.q, {1 - (1 + 1.5 + 1.75 + 1.875) * mean});
    EXPECT_EQ(optimizer.state_dict().back().second.device(), device);
  }
}

struct Counting : TwoNumbers {
  Counting() {
    register_buffer("mean", mean);
    register_buffer("count", count);
    register_buffer("seen", seen);
  }
  Tensor mean = zeros({2});
  Tensor count = zeros({}, DType::Int64);
  Tensor seen = zeros({1});
};

TEST(DataParallel, EachExchangeCopiesTheBuffersOnAnyDevice) {
  for (const bool copies : {true, false}) {
    for (const Compiling way : {Compiling::Nothing, Compiling::StepOnce}) {
      Counting model;
      const dist::DataParallel parallel(model, {.broadcast_buffers = copies});
      optim::SGD optimizer(model.parameters());
      const auto loss_of = [&](const Tensor& x, const Tensor&) {
        model.mean.add_(x);
        model.count.add_(own_rank() + 1);
        model.seen.sub_(x);
        return model.p * x;
      };
      const LossOf step = training_step(way, loss_of, optimizer);
      for (int i = 0; i < 3; ++i) step(full({}, own_rank() + 1.0), zeros({}));
      const double sum = 3 * (copies ? 1 : own_rank() + 1);
      expect_values(model.mean, {sum, sum});
      expect_values(model.count, {sum});
      expect_values(model.seen, {-sum});
    }
  }
}

TEST(DataParallel, RefusesWhatWouldLetRanksDrift) {
  TwoNumbers model;
  model.q.requires_grad_(false);
  const dist::DataParallel parallel(model);
  expect_error([&] { const dist::DataParallel second(model); }, "\"p\" belongs to another DataParallel");
  expect_error([&] { model.p.set_data(ones({2, 2})); }, "a DataParallel has this");
  expect_error([&] { model.p.square().backward({}, true, true); }, "gradients with a history cannot be exchanged");
  model.p.square().backward();
  EXPECT_EQ(names_in(parallel.groups()), Names{{"p"}});
  model.q.requires_grad_();
  if (rank_count() > 1) expect_error([&] { model.q.square().backward(); }, "\"q\" was frozen");
}

TEST(DataParallel, KeepsItsBackwardProgramsInTheCoreCache) {
  const TwoNumbers model;
  const dist::DataParallel parallel(model);
  const auto loss = jit([&] { return model.p.square(); });
  const auto entries_without_a_miss = [&] {
    clear_core_cache();
    const Stats before = stats();
    loss().backward();
    return core_cache_info().cores - (stats().misses - before.misses) -
           (stats().backward_misses - before.backward_misses);
  };
  EXPECT_EQ(entries_without_a_miss(), 1);
  EXPECT_EQ(entries_without_a_miss(), 1);
  expect_close(model.p.grad(), 4 * model.p.detach());
}

TEST(DataParallel, AGradientThatIsKeptAcrossAnExchangeStaysTheGradient) {
  const TwoNumbers model;
  const dist::DataParallel parallel(model);
  const std::function<void()> eager = [&] { model.p.square().backward(); };
  const auto once = jit(eager, {.capture = Capture::Once});
  const auto captured_earlier = jit(eager, {.capture = Capture::Once});
  eager();
  captured_earlier();
  model.p.grad().zero_();  // Nobody keeps this handle.
  captured_earlier();
  for (const std::function<void()>& pass :
       std::vector<std::function<void()>>{eager, jit(eager), once, once, once, captured_earlier}) {
    const Tensor kept = model.p.grad();
    kept.zero_();
    pass();
    expect_close(kept, 2 * model.p.detach());
    kept.mul_(3);
    expect_close(model.p.grad(), 6 * model.p.detach());
  }
  EXPECT_EQ(once.stats().replays, 2);
}

TEST(DataParallel, AKeptViewOfAGradientShowsTheMeanOverTheRanks) {
  const TwoNumbers model;
  const dist::DataParallel parallel(model);
  const auto pass = [&] { (model.p * (own_rank() + 1)).sum().backward(); };
  const auto step = jit(
      [&] {
        model.zero_grad();
        {
          const auto paused = parallel.no_sync();
          pass();
        }
        const Tensor kept = model.p.grad().view({-1});
        pass();
        kept.mul_(2);
      },
      {.capture = Capture::Once});
  for (int call = 0; call < 3; ++call) {
    step();
    expect_values(model.p.grad(), {2.0 * (rank_count() + 1)});
  }
}

TEST(DataParallel, GoesOnAfterItsModelIsConverted) {
  TwoNumbers model;
  const dist::DataParallel parallel(model);
  const auto pass = jit([&] { (model.p * (own_rank() + 1)).sum().backward(); }, {.capture = Capture::Once});
  pass();
  model.to(DType::Float64);
  pass();
  expect_close(model.p.grad(), full(model.p.shape(), rank_count() + 1, DType::Float64));
}

}  // namespace
}  // namespace warmfuse::test
