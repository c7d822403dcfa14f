#include <fstream>

#include "jit/cpu/thread_pool.h"
#include "ranks.h"

namespace warmfuse::test {
namespace {

/// What each rank holds: its row of `all`.
struct Collectives : ::testing::Test {
  const int rank = own_rank();
  const int ranks = rank_count();
  const Tensor all = Batches(ranks, 24).x[0].reshape({ranks, 2, 12}).clone();
  const Tensor own = all[rank].clone();
};

TEST_F(Collectives, GiveWhatOneProcessWouldOnAnyDevice) {
  const auto each = [&] {
    return Tensors{all_reduce(own), all_gather(own, 1), reduce_scatter(own, -1), broadcast(own, ranks - 1),
                   all_reduce(own.t()).t()};
  };
  const Tensor sum = all.sum(0);
  const Tensors expected{sum, cat(all.unbind(), 1), own_part(sum, 1), all[ranks - 1], sum};
  expect_close(each(), expected);
  const auto compiled = jit(each);
  // Often enough for a GPU to try a graph.
  for (int i = 0; i < 6; ++i) expect_close(compiled(), expected);
}

TEST_F(Collectives, AverageAndFindExtremesWithNaN) {
  expect_close(all_reduce(own, ReduceOp::Avg), all.mean(0));
  const Tensor x = tensor({static_cast<float>(rank), rank == ranks - 1 ? not_a_number : 0.0F});
  expect_values(all_reduce(x, ReduceOp::Max), {ranks - 1.0, not_a_number});
  expect_values(all_reduce(x, ReduceOp::Min), {0, not_a_number});
}

TEST_F(Collectives, TakeEveryDtypeAndSize) {
  for (const DType dtype : {DType::Int32, DType::Int64, DType::Float16, DType::BFloat16, DType::Float64}) {
    const Tensor sum = all_reduce(tensor({rank + 1, 2}).to(dtype));
    EXPECT_EQ(sum.dtype(), dtype);
    expect_values(sum, {ranks * (ranks + 1) / 2.0, 2.0 * ranks});
  }
  expect_values(all_reduce(full({200}, 200, DType::UInt8)), std::vector<double>(200, 200 * ranks % 256));
  expect_values(broadcast(tensor({rank == 0, rank != 0}), 0), {1, 0});
  EXPECT_EQ(all_gather(full({}, rank)).to_vector<int>(), arange(ranks).to_vector<int>());
  EXPECT_EQ(all_gather(zeros({3, 0})).shape(), (Shape{3 * ranks, 0}));
  EXPECT_EQ(reduce_scatter(zeros({ranks, 0})).shape(), (Shape{1, 0}));
  // In several pieces.
  const Tensor large = arange(600'001);
  const auto in_place = jit([&] { return all_reduce(large + rank) - large * ranks; });
  EXPECT_EQ(in_place().to_vector<int>(), std::vector<int>(600'001, ranks * (ranks - 1) / 2));
  const Tensor halves = remainder(large, 8).to(DType::BFloat16);  // Not in place, and with a sum of warmfuse's own.
  EXPECT_EQ(all_reduce(halves).to_vector<int>(), (halves * ranks).to_vector<int>());
  EXPECT_EQ(broadcast(large + rank, 0).to_vector<int>(), large.to_vector<int>());
}

TEST_F(Collectives, HaveTheDerivativesOfOneProcessToSecondOrder) {
  const Tensor shared = randn({2, 12}).requires_grad_();
  const Tensor mine = own.clone().requires_grad_();
  const Tensor every = all.clone().requires_grad_();
  const auto in_ranks = [&] {
    const Tensor h = tanh(mine * replicate(shared));
    const Tensor scattered = all_gather(sin(reduce_scatter(h, 1)), 1);
    return (all_reduce(h).square() * scattered * broadcast(h, ranks - 1)).sum() + all_gather(h).square().square().sum();
  };
  const auto in_one = [&] {
    const Tensor h = tanh(every * shared);
    return (h.sum(0).square() * sin(h.sum(0)) * h[ranks - 1]).sum() + h.square().square().sum();
  };
  const auto derivatives = [&](const Tensor& loss, const Tensor& x) {
    Tensors results = grad({loss}, {x, shared}, {.create_graph = true});
    for (const Tensor& second : grad({results[1].square().sum()}, {x, shared})) results.push_back(second);
    for (Tensor& result : results) result = result.dim() == 3 ? result.detach()[rank] : result.detach();
    return results;
  };
  const Tensors expected = derivatives(in_one(), every);
  expect_close(derivatives(in_ranks(), mine), expected);
  expect_close(derivatives(jit(in_ranks)(), mine), expected);
  expect_close(jit([&] { return derivatives(in_ranks(), mine); })(), expected);
}

TEST_F(Collectives, PeersAllSendBeforeTheyReceiveOnAnyDevice) {
  const int next = (rank + 1) % ranks;
  const int previous = (rank + ranks - 1) % ranks;
  send(own, next);
  // A new core and a new buffer make a GPU's driver wait for all its kernels, which the send's must not be one of yet.
  EXPECT_EQ(cumsum(ones({1237}), 0)[1236].item<float>(), 1237);
  expect_close(recv(own, previous), all[previous]);
  const Tensor large = own.reshape({1, 24}).expand({4000, 24});  // Far more than MPI would buffer.
  send(large, next);
  send(own * 2, next);
  expect_close(recv(large, previous)[3999], all[previous].flatten());
  expect_close(recv(own, previous), all[previous] * 2);
}

TEST_F(Collectives, PeersPassGradientsBackAlongAChain) {
  const Tensor x = all[0].clone().requires_grad_();
  const Tensor weight = own.clone().requires_grad_();
  const Tensor like = zeros({2, 12}).requires_grad_();
  const auto link = [&] {
    const Tensor h = tanh((rank == 0 ? x : recv(like, rank - 1)) * weight);
    return rank == ranks - 1 ? h.sum() : send(h, rank + 1);
  };
  const Tensor weights = all.clone().requires_grad_();
  Tensor h = x;
  for (int i = 0; i < ranks; ++i) h = tanh(h * weights[i]);
  const Tensor expected = grad(h.sum(), weights)[rank];

  const std::vector<std::function<void()>> ways{[&] { link().backward(); }, [&] { jit(link)().backward(); },
                                                jit([&] { link().backward(); })};
  for (const auto& way : ways) {
    weight.set_grad({});
    way();
    expect_close(weight.grad(), expected);
  }
}

TEST_F(Collectives, PeersNeverLoseOneThatIsUnusedOrRepeated) {
  // Were a pass to drop or merge any on the even ranks alone, the job would end.
  const Tensors results = jit([&] {
    const Tensor unused = all_reduce(own[0]);
    const Tensor first = all_reduce(own);
    const Tensor second = all_reduce(rank % 2 == 0 ? own : own * 1.0);
    return rank % 2 == 0 ? Tensors{first + second} : Tensors{first + second, unused};
  })();
  expect_close(results[0], all.sum(0) * 2);
}

TEST_F(Collectives, FinishWhenALaterCheckFails) {
  const auto f = jit([&](const Tensor& index) {
    const Tensor sum = all_reduce(own * 3);
    const Tensor picked = index_select(own, 0, index);
    return sum + picked;
  });
  expect_error([&] { f(tensor({5})); }, "index_select");
  expect_close(f(tensor({1})), all.sum(0) * 3 + own[1]);
}

TEST_F(Collectives, KeepToTheirGroup) {
  const ProcessGroup reversed = ProcessGroup().split(rank % 2, -rank);
  std::vector<int> members;
  for (int other = ranks - 1; other >= 0; --other) {
    if (other % 2 == rank % 2) members.push_back(other);
  }
  EXPECT_EQ(members.at(reversed.rank()), rank);
  EXPECT_EQ(all_gather(tensor({rank}), 0, reversed).to_vector<int>(), members);
  reversed.barrier();

  const auto alone = jit([&] { return all_reduce(replicate(own, ProcessGroup::self()), ProcessGroup::self()); });
  expect_close(alone(), own);
  EXPECT_EQ(alone.stats().launches, 0);
}

TEST_F(Collectives, RefuseBadArguments) {
  expect_error([&] { all_reduce(own > 0); }, "all_reduce: is not defined on bool");
  expect_error([&] { broadcast(own, ranks); }, "broadcast: there is no rank");
  expect_error([&] { send(own, rank); }, "is this process itself");
  expect_error([&] { recv(own, -1); }, "recv: there is no rank -1");
  expect_error([&] { all_gather(own, 2); }, "all_gather: ");
  expect_error([&] { ProcessGroup().split(-1); }, "split: the color -1 is negative");
  if (ranks > 1) expect_error([&] { reduce_scatter(zeros({7})); }, "dimension 0 of [7] does not split among");
}

TEST_F(Collectives, LoadMpiOnlyForSeveralRanks) {
  std::ifstream file("/proc/self/maps");
  const std::string maps(std::istreambuf_iterator<char>(file), {});
  EXPECT_EQ(maps.find("/libmpi") != std::string::npos, ranks > 1);
}

TEST_F(Collectives, PeersDivideTheHostsCores) {
  const auto threads = all_reduce(tensor({exec::cpu::thread_count()})).item<int>();
  EXPECT_LE(threads, std::max(ranks, static_cast<int>(sysconf(_SC_NPROCESSORS_ONLN))));
  EXPECT_EQ(dist::local_rank(), rank);
}

}  // namespace
}  // namespace warmfuse::test
