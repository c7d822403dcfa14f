#include "ranks.h"
#include "runtime/gradient/gradient.h"

namespace warmfuse::test {
namespace {

TEST(SparseAlone, HasTheDenseGradientHoweverItIsCompiled) {
  const nn::Embedding table(7, 3, 2, true);
  const Tensor ids = tensor({4, 2, 4, 0, 6, 4}, {2, 3});
  const auto loss_of = [&](bool sparse) {
    return sin(embedding(ids, table.weight, 2, sparse)).sum() +
           embedding(ids[1], table.weight, 2, sparse).square().sum();
  };
  const auto loss = [&] { return loss_of(true); };
  const Tensor expected = grad(loss_of(false), table.weight);
  const auto once = jit(loss, {.capture = Capture::Once});
  const std::vector<std::function<void()>> ways{[&] { loss().backward(); }, [&] { once().backward(); },
                                                jit([&] { loss().backward(); }, {.capture = Capture::Once})};
  for (const auto& way : ways) {
    table.zero_grad();
    EXPECT_FALSE(table.weight.grad().defined());
    for (int times = 1; times <= 3; ++times) {
      way();
      expect_close(table.weight.grad(), expected * times);
    }
  }
  expect_error([&] { table.weight.grad().zero_(); }, "cannot write to the dense form of a sparse gradient");
  expect_close(grad(loss(), table.weight), expected);

  const auto second = [&](bool sparse) {
    return grad(grad(loss_of(sparse), table.weight, {.create_graph = true}).square().sum(), table.weight);
  };
  expect_close(second(true), second(false));
}

TEST(SparseAlone, AddsUpWithADenseGradientInEitherOrder) {
  const nn::Embedding table(3, 1, {}, true);
  const auto rows = [&] { return table(tensor({1, 1})).sum(); };
  rows().backward();
  table.weight.sum().backward();
  rows().backward();
  expect_values(table.weight.grad(), {1, 5, 1});
  table.zero_grad();
  (rows() + table.weight.sum()).backward();
  expect_values(table.weight.grad(), {1, 3, 1});
}

TEST(SparseAlone, OptimizersUpdateOnlyTheRowsTouched) {
  using Make = std::function<std::unique_ptr<optim::Optimizer>(const Tensors&)>;
  const std::vector<Make> optimizers{
      [](const Tensors& p) {
        return std::make_unique<optim::SGD>(p, optim::SGDOptions{.lr = 0.1, .momentum = 0.9, .weight_decay = 0.1});
      },
      [](const Tensors& p) {
        return std::make_unique<optim::Adam>(p, optim::AdamOptions{.lr = 0.1, .weight_decay = 0.1});
      }};
  for (const Make& make : optimizers) {
    const nn::Embedding table(6, 4, 5, true);
    const auto optimizer = make(table.parameters());
    // A dense table of just the rows 1 and 3, which every step touches.
    const Tensor start = table.weight.detach().clone();
    const Tensor dense = index_select(start, 0, tensor({1, 3})).requires_grad_();
    const auto reference = make({dense});
    const auto step = [](optim::Optimizer& own, const Tensor& weight, const Tensor& rows) {
      own.zero_grad();
      sin(rows).sum().backward();
      optim::clip_grad_norm_({weight}, 1.0);
      own.step();
    };
    const auto sparse_step =
        jit([&](const Tensor& ids) { step(*optimizer, table.weight, table(ids)); }, {.capture = Capture::Once});
    for (int i = 0; i < steps; ++i) {
      sparse_step(tensor({3, 5, 1, 3}));
      step(*reference, dense, embedding(tensor({1, 0, 1}), dense));
    }
    expect_close(index_select(table.weight, 0, tensor({1, 3})), dense);
    const Tensor others = tensor({0, 2, 4, 5});
    expect_close(index_select(table.weight, 0, others), index_select(start, 0, others), 0);

    // Momentum does not carry on a row that is no longer looked up.
    const Tensor row = table.weight.detach()[3].clone();
    sparse_step(tensor({0, 0, 0, 0}));
    expect_close(table.weight[3], row, 0);
    expect_error([&] { sparse_step(tensor({3, 6, 0, 0})); }, "embedding");
    expect_close(table.weight[3], row, 0);
    sparse_step(zeros({0}, DType::Int64));
  }
}

TEST(SparseAlone, AStepNeverCopiesTheTable) {
  const nn::Embedding table(20'000, 16, {}, true);
  optim::Adam optimizer(table.parameters());
  const auto step = jit([&] {
    optimizer.zero_grad();
    table(tensor({7, 19'999, 7})).sum().backward();
    optimizer.step();
  });
  step();
  EXPECT_LT(step.stats().workspace_bytes, 10'000);
}

struct Lookup : nn::Module {
  Lookup() {
    register_module("table", table);
    register_module("unused", unused);
    register_module("head", head);
  }
  /// Ranks look up different numbers of rows, and now and then none.
  Tensor loss(const Tensor& ids, int rank, int step) const {
    const std::int64_t count = (rank + step) % 3;
    return head(count == 0 ? ones({1, 4}) : table(ids[rank].slice(0, 0, 2 * count))).square().mean();
  }

  nn::Embedding table{9, 4, {}, true};
  nn::Embedding unused{9, 4, {}, true};
  nn::Linear head{4, 2};
};

TEST(Sparse, RowsAreExchangedApartFromTheGroups) {
  const Tensor ids = randint(9, {steps, rank_count(), 4});
  const auto run = [&](bool parallel) {
    manual_seed(4);
    const Lookup model;
    std::optional<dist::DataParallel> replicas;
    if (parallel) replicas.emplace(model);
    const auto optimizer = two_group_optimizer(model);
    Tensors results = train(model, jit([&](int i) {
                              optimizer->zero_grad();
                              Tensor loss = parallel ? model.loss(ids[i], own_rank(), i) : zeros({});
                              for (int rank = 0; !parallel && rank < rank_count(); ++rank)
                                loss = loss + model.loss(ids[i], rank, i) / rank_count();
                              loss.backward();
                              optimizer->step();
                              return parallel ? all_reduce(loss.detach(), ReduceOp::Avg) : loss;
                            }));
    if (parallel) {
      EXPECT_EQ(replicas->groups().size(), 1U);
      EXPECT_EQ(replicas->groups().at(0).names, (std::vector<std::string>{"head.bias", "head.weight"}));
    }
    EXPECT_FALSE(model.unused.weight.grad().defined());
    return results;
  };
  const Tensors expected = run(false);
  expect_close(run(true), expected);
}

TEST(Sparse, AccumulatedRowsAreExchangedOnce) {
  const nn::Embedding table(5, 1, {}, true);
  const dist::DataParallel parallel(table);
  const auto accumulate = [&] { (table(tensor({own_rank() % 2})).sum() * rank_count()).backward(); };
  for (int i = 0; i < 6; ++i) accumulate();
  EXPECT_EQ(runtime::held_gradient(table.weight).rows.size(0), 6 * rank_count());
  const double odd = rank_count() / 2;  // NOLINT(bugprone-integer-division): a count of ranks.
  const double even = rank_count() - odd;
  expect_values(table.weight.grad(), {6 * even, 6 * odd, 0, 0, 0});
  // Clipping merges the entries, old and new.
  {
    const auto paused = parallel.no_sync();
    accumulate();
  }
  optim::clip_grad_norm_(table.parameters(), 1e6);
  accumulate();
  expect_values(table.weight.grad(), {8 * even, 8 * odd, 0, 0, 0});
}

TEST(SparseAlone, ACaptureTakesAnyTableAsItsArgument) {
  const auto f = jit([](const Tensor& table, const Tensor& ids) { return embedding(ids, table, {}, true).sum(); },
                     {.capture = Capture::Once});
  for (int i = 0; i < 2; ++i) {
    const Tensor table = ones({3, 1}).requires_grad_();
    f(table, tensor({1, 2})).backward();
    expect_values(table.grad(), {0, 1, 1});
  }
}

TEST(SparseAlone, AMomentThatOverflowsLeavesTheWeightFinite) {
  const Tensor table = ones({2, 1}).requires_grad_();
  optim::Adam optimizer({table}, {.lr = 0.1});
  for (const double scale : {1e25, 1.0, 1.0}) {
    optimizer.zero_grad();
    (embedding(tensor({1}), table, {}, true).sum() * scale).backward();
    optimizer.step();
  }
  expect_values(table, {1, 1});
}

}  // namespace
}  // namespace warmfuse::test
