#include <deque>

#include "gpt.h"
#include "ranks.h"
#include "split_blocks.h"

namespace warmfuse::test {
namespace {

/// The losses, and then the parameters made whole.
Tensors train_split_blocks(const Batches& data, const Layout& layout) {
  manual_seed(5);
  const SplitBlocks model(layout.tensor);
  std::optional<dist::DataParallel> replicas;
  if (layout.data)
    replicas.emplace(model, dist::DataParallelOptions{.group = *layout.data, .coalesce = {.count_limit = 4}});
  const ProcessGroup rows = layout.data.value_or(ProcessGroup::self());
  const ProcessGroup stages = layout.stages.value_or(ProcessGroup::self());
  dist::Pipeline pipeline(
      [&](const Tensors& batch) { return model.loss(batch[0], batch[1]); },
      {.schedule = dist::Schedule::FThenB, .micro_batches = 2, .chunks_per_stage = 2, .group = stages});
  const auto optimizer = two_group_optimizer(model);
  const auto step = [&](const Tensor& x, const Tensor& y) {
    optimizer->zero_grad();
    const Tensor loss = layout.stages ? pipeline.run({x, y}) : model.loss(x, y);
    if (!layout.stages) loss.backward();
    optim::clip_grad_norm_(model.parameters(), 0.5);
    optimizer->step();
    return all_reduce(loss.detach(), ReduceOp::Avg, rows);
  };
  const auto compiled = jit(step, {.capture = Capture::Once});
  Tensors results;
  for (int i = 0; i < steps; ++i) {
    const Tensor x = own_part(data.x[i], 0, rows);
    const Tensor y = own_part(data.y[i], 0, rows);
    results.push_back(layout.stages ? step(x, y) : compiled(x, y));
  }
  pipeline.share_parameters();
  for (const auto& [name, parameter] : model.named_parameters()) {
    const bool by_columns = name.find(".up.") != std::string::npos;
    const bool is_split = by_columns || name.ends_with("down.weight");
    results.push_back(is_split ? all_gather(parameter.detach(), by_columns ? 0 : 1, layout.tensor)
                               : parameter.detach().clone());
  }
  return results;
}

TEST(TensorParallel, EqualsOneProcess) {
  const Batches data(8, 6);
  expect_close(train_split_blocks(data, {.tensor = {}}), train_split_blocks(data, {}));
}

TEST(TensorParallel, PeersCombineItWithTheOtherKinds) {
  const Batches data(8, 6);
  const Tensors expected = train_split_blocks(data, {});
  const ProcessGroup pair = ProcessGroup().split(own_rank() / 2);
  const ProcessGroup across = ProcessGroup().split(own_rank() % 2);
  expect_close(train_split_blocks(data, {.tensor = pair, .data = across}), expected);
  expect_close(train_split_blocks(data, {.tensor = across, .stages = pair}), expected);
  expect_close(train_split_blocks(data, {.data = across, .stages = pair}), expected);
}

TEST(TensorParallel, LayersAreThePartsOfALinear) {
  const Tensor x = randn({3, 8});
  manual_seed(6);
  const nn::Linear first(8, 12);
  const nn::Linear second(8, 5, false);
  manual_seed(6);
  const dist::ColumnParallelLinear columns(8, 12, {}, true, true);
  const dist::RowParallelLinear rows(8, 5, {}, false);
  expect_close(columns(x), first(x));
  expect_close(rows(own_part(x, 1)), second(x));
  if (rank_count() == 1) return;
  expect_error([] { const dist::ColumnParallelLinear layer(8, 7); }, "out_features 7 does not split among");
  expect_error([] { const dist::RowParallelLinear layer(7, 8); }, "in_features 7 does not split among");
}

TEST(TensorParallel, PeersFuseEveryFormOfTheFeedForwardBlock) {
  const Tensors whole{randn({48, 8}), randn({32, 8}) * 0.3, randn({32}), randn({8, 32}) * 0.3,
                      randn({8}),     randn({8}),           randn({8})};
  const auto leaves_for = [&](const ProcessGroup& group) {
    Tensors leaves = whole;
    for (const int i : {1, 2, 3}) leaves[i] = own_part(whole[i], i == 3 ? 1 : 0, group);
    for (Tensor& leaf : leaves) leaf = leaf.clone().requires_grad_();
    return leaves;
  };
  const Tensor seed = randn({48, 8});
  for (int form = 0; form < 16; ++form) {
    SCOPED_TRACE(form);
    const bool pre_norm = (form & 1) != 0;
    const bool residual = (form & 2) != 0;
    const double inner_rate = (form & 4) != 0 ? 0.5 : 0;
    const double outer_rate = (form & 8) != 0 ? 0.5 : 0;
    const auto block = [&](const Tensors& t, const ProcessGroup& group) {
      const auto norm = [&](const Tensor& h) { return layer_norm(h, {8}, t[5], t[6]); };
      const Tensor a = dropout(gelu(linear(replicate(pre_norm ? norm(t[0]) : t[0], group), t[1], t[2])), inner_rate);
      Tensor r = dropout(all_reduce(linear(a, t[3]), group) + t[4], outer_rate);
      if (residual) r = r + t[0];
      return pre_norm ? r : norm(r);
    };
    const auto with_gradients = [&](const ProcessGroup& group, const JitOptions& options) {
      manual_seed(7);
      const Tensors leaves = leaves_for(group);
      const auto both = [&] {
        const Tensor y = block(leaves, group);
        Tensors results = grad({y}, leaves, {.grad_outputs = {seed}});
        results.push_back(y.detach());
        return results;
      };
      return jit(both, options)();
    };
    const Tensors fused = with_gradients({}, {});
    expect_close(fused, with_gradients({}, {.disable_passes = {"fuse_feedforward", "fuse_gemm_epilogues",
                                                               "rematerialise", "chain_rows"}}));
    if (inner_rate != 0) continue;  // Each shard draws its mask by its own positions.
    Tensors expected = with_gradients(ProcessGroup::self(), {});
    for (const int i : {1, 2, 3}) expected[i] = own_part(expected[i], i == 3 ? 1 : 0);
    expect_close(fused, expected);
  }
}

TEST(TensorParallel, AFusedBlockSavesOneHiddenTensor) {
  const dist::ColumnParallelLinear up(4, 128 * rank_count());
  const dist::RowParallelLinear down(128 * rank_count(), 4);
  const auto forward = jit([&](const Tensor& x) { return down(dropout(gelu(up(x)), 0.5)); });
  const Tensor y = forward(randn({48, 4}));
  EXPECT_EQ(forward.stats().saved_bytes / (48 * 128 * 4), 1);
  const Tensor x = randn({48, 4}).requires_grad_();
  const auto block = [&] { return sin(down(gelu(up(x)))); };
  // A checkpointed block keeps what it has exchanged.
  expect_close(grad(jit([&] { return checkpoint(block); })().sum(), x), grad(block().sum(), x));
}

std::string jobs_as_text(dist::Schedule schedule, int stage, int chunks = 1) {
  std::string text;
  for (const auto [backward, micro_batch, chunk] : dist::schedule_jobs(schedule, 2, stage, 4, chunks)) {
    text += (text.empty() ? "" : " ") + std::string(backward ? "B" : "F") + std::to_string(micro_batch);
    if (chunks > 1) text += "c" + std::to_string(chunk);
  }
  return text;
}

TEST(PipelineAlone, SchedulesFollowTheirRules) {
  using enum dist::Schedule;
  EXPECT_EQ(jobs_as_text(FThenB, 0), "F0 F1 F2 F3 B0 B1 B2 B3");
  EXPECT_EQ(jobs_as_text(OneFOneB, 0), "F0 F1 B0 F2 B1 F3 B2 B3");
  EXPECT_EQ(jobs_as_text(OneFOneB, 1), "F0 B0 F1 B1 F2 B2 F3 B3");
  EXPECT_EQ(jobs_as_text(Interleaved, 0, 2),
            "F0c0 F1c0 F0c1 F1c1 F2c0 B0c1 F3c0 B1c1 F2c1 B0c0 F3c1 B1c0 B2c1 B3c1 B2c0 B3c0");
  expect_error([] { dist::schedule_jobs(Interleaved, 2, 0, 3, 2); }, "needs a multiple of 2 micro-batches, got 3");
  expect_error([] { dist::schedule_jobs(OneFOneB, 2, 0, 4, 2); }, "1F1B has one chunk per stage");
  expect_error([] { dist::schedule_jobs(FThenB, 2, 0, 0); }, "micro_batches 0 is not in");
}

/// A GPT in `chunks` chunks, with dropout, a head that is tied to the embedding, and a connection from the first chunk
/// to the last. The embedding and the head are outside any scope.
Tensor chunked_loss(const examples::Gpt& model, const std::deque<examples::Block>& blocks, int chunks,
                    const Tensor& rows) {
  Tensor h = model.token(rows.slice(1, 0, 6)) + model.position(arange(6));
  Tensor early;
  for (int i = 0; i < std::ssize(blocks); ++i) {
    const dist::ChunkScope chunk(i * chunks / static_cast<int>(blocks.size()));
    h = dropout(blocks[i](h), 0.1);
    if (i == 0) early = tanh(h);
  }
  return cross_entropy(linear(model.norm(h * early), model.token.weight).flatten(0, 1), rows.slice(1, 1).flatten());
}

struct ChunkedGpt : nn::Module {
  explicit ChunkedGpt(int layers) {
    register_module("ends", ends);
    for (int i = 0; i < layers; ++i) register_module(std::to_string(i), blocks.emplace_back(8, 2));
  }
  examples::Gpt ends{{.vocab = 11, .length = 6, .width = 8, .heads = 2, .layers = 0}};
  std::deque<examples::Block> blocks;
};

TEST(Pipeline, EveryScheduleEqualsPlainAccumulation) {
  using enum dist::Schedule;
  constexpr int micro_batches = 8;
  const int stages = rank_count();
  const Tensor tokens = randint(11, {steps, 8 * micro_batches, 7});  // Rows enough for chains.
  const auto run = [&](const std::optional<dist::PipelineOptions>& options) {
    manual_seed(8);
    const ChunkedGpt model(2 * stages);
    optim::SGD optimizer(model.parameters(), {.lr = 0.02, .momentum = 0.9});
    const int chunks = options ? stages * options->chunks_per_stage : 1;
    const auto loss_of = [&](const Tensors& batch) { return chunked_loss(model.ends, model.blocks, chunks, batch[0]); };
    dist::Pipeline pipeline(loss_of, options.value_or(dist::PipelineOptions()));
    const auto accumulate = jit([&](const Tensor& rows) {
      const Tensor loss = loss_of({rows}) / micro_batches;
      loss.backward();
      return loss.detach();
    });
    Tensors results = train(model, [&](int i) {
      Tensor loss = options ? pipeline.step(optimizer, {tokens[i]}) : zeros({});
      if (options && i == steps - 1) pipeline.share_parameters();
      if (options) return loss;
      optimizer.zero_grad();
      for (const Tensor& rows : tokens[i].chunk(micro_batches)) loss = loss + accumulate(rows);
      optimizer.step();
      return loss;
    });
    if (!options) return results;
    const Stats stats = pipeline.stats();
    EXPECT_EQ(stats.leases_live, 0);
    EXPECT_LE(stats.backward_misses, 2 * options->chunks_per_stage);
    if (options->schedule != Interleaved) {
      EXPECT_EQ(stats.leases_peak, options->schedule == FThenB ? micro_batches : stages - own_rank());
    }
    return results;
  };
  const Tensors expected = run({});
  const std::vector<std::string> unfused{"fuse_attention", "fuse_feedforward", "fuse_gemm_epilogues", "fuse_loops",
                                         "rematerialise"};
  for (const dist::Schedule schedule : {FThenB, OneFOneB, Interleaved}) {
    SCOPED_TRACE(static_cast<int>(schedule));
    dist::PipelineOptions options{
        .schedule = schedule, .micro_batches = micro_batches, .chunks_per_stage = schedule == Interleaved ? 2 : 1};
    expect_close(run(options), expected);
    options.disable_passes = unfused;
    expect_close(run(options), expected);
  }
}

TEST(Pipeline, EachStageComputesOnlyItsOwnOnAnyDevice) {
  const Tensor x = tensor({1.0F, 2.0F, 3.0F, 6.0F}, {4, 1});
  Tensors weights;
  for (int i = 0; i < rank_count(); ++i) weights.push_back(full({1, 1}, 2.0).requires_grad_());
  dist::Pipeline pipeline(
      [&](const Tensors& batch) {
        Tensor h = batch[0];
        for (int i = 0; i < rank_count(); ++i) {
          const dist::ChunkScope chunk(i);
          h = matmul(h, weights[i]);
        }
        return h.sum();
      },
      {.micro_batches = 4});
  const double loss = 3 * std::pow(2, rank_count());
  expect_values(pipeline.run({x}), {loss});
  EXPECT_EQ(pipeline.stats().matmul_launches, 4 * (own_rank() == 0 ? 2 : 3));
  {
    const auto guard = no_grad();
    expect_values(pipeline.run({x}), {loss});
  }
  for (int i = 0; i < rank_count(); ++i) EXPECT_EQ(weights[i].grad().defined(), i == own_rank());
  expect_values(weights[own_rank()].grad(), {loss / 2});
}

TEST(Pipeline, KeepsASparseGradientSparse) {
  const nn::Embedding table(4, 1, {}, true);
  const Tensor start = table.weight.detach().clone();
  optim::SGD optimizer(table.parameters(), {.lr = 1, .weight_decay = 1});
  dist::Pipeline pipeline([&](const Tensors& batch) { return table(batch[0]).sum(); }, {.micro_batches = 2});
  pipeline.step(optimizer, {tensor({1, 1, 3, 1})});
  pipeline.share_parameters();
  expect_values(table.weight, {start[0].item<double>(), -1.5, start[2].item<double>(), -0.5});
}

TEST(Pipeline, RefusesWhatItCannotCut) {
  const Tensor weight = ones({2}).requires_grad_();
  const Tensor counter = zeros({});
  const auto expect_refusal = [&](const dist::Pipeline::Loss& loss, std::string_view text, std::int64_t rows = 2) {
    expect_error([&] { dist::Pipeline(loss, {.micro_batches = 2}).run({ones({rows, 2})}); }, text);
  };
  const auto plain = [&](const Tensors& batch) { return (batch[0] * weight).sum(); };
  expect_refusal(plain, "cannot cut [3, 2] into 2 equal micro-batches", 3);
  expect_refusal([&](const Tensors& batch) { return batch[0] * weight; }, "must be a single real number");
  expect_refusal([&](const Tensors& batch) { return full({}, plain(batch).item<double>()); },
                 "it reads a tensor's value");
  expect_refusal([&](const Tensors& batch) { return plain(batch) * counter.add_(1); }, "it changes a tensor in place");
  expect_values(counter, {0});
  const Tensor doubled = weight * 2;
  expect_refusal([&](const Tensors&) { return doubled.sum(); }, "a history from before the call");

  int chunk = rank_count();
  dist::Pipeline moving([&](const Tensors& batch) {
    const dist::ChunkScope scope(chunk);
    return plain(batch);
  });
  expect_error([&] { moving.run({ones({2})}); }, "the model has a chunk");
  expect_error([&] { jit([&] { return moving.run({ones({2})}); })(); }, "call it outside wf::jit");
  chunk = 0;
  expect_values(moving.run({ones({2})}), {2});
  chunk = rank_count() - 1;
  if (chunk > 0) expect_error([&] { moving.run({ones({2})}); }, "a stage that has not been updating it");
}

TEST(TensorParallel, PeersShardsAreNotTakenForReplicas) {
  const dist::ColumnParallelLinear layer(1, 4, ProcessGroup());
  expect_error([&] { const dist::DataParallel parallel(layer); }, "different parts of \"weight\"");
}

TEST(Pipeline, PeersShareOnlyWhatTheyHaveTrainedAndLeaveNoMarks) {
  const Tensors weights = {ones({}).requires_grad_(), ones({}).requires_grad_()};
  {
    dist::Pipeline pipeline([&](const Tensors& batch) {
      const Tensor hidden = batch[0] * weights[0];
      const dist::ChunkScope last(rank_count() - 1);
      return (hidden * weights[1]).sum();
    });
    expect_error([&] { pipeline.share_parameters(); }, "needs a run with gradients first");
    pipeline.run({ones({1, 2})});
  }
  for (const Tensor& weight : weights) weight.set_grad({});
  ((3 * weights[0] + 4 * weights[1]) * (own_rank() + 1)).backward();
  expect_values(optim::clip_grad_norm_(weights, 1e6), {5.0 * (own_rank() + 1)});
}

}  // namespace
}  // namespace warmfuse::test
