// Large exchanges, straight through the network, at the sizes where the ring cuts them differently.

#include "jit/ranks/network.h"
#include "ranks.h"

namespace warmfuse::test {
namespace {

using Numbers = std::vector<std::int32_t>;

/// Elements `first` onwards of the sum over the ranks from `low` to `high`. No two places or ranks have the same.
Numbers ring_numbers(std::int64_t first, std::int64_t count, int low, int high) {
  const int ranks = high - low + 1;
  const int rank_sum = (low + high) * ranks / 2;
  Numbers numbers(static_cast<std::size_t>(count));
  std::int32_t* const data = numbers.data();
  for (std::int64_t i = 0; i < count; ++i) data[i] = static_cast<std::int32_t>((first + i) * 8 * ranks + rank_sum);
  return numbers;
}

void exchange_numbers(const exec::ranks::Group& group, ir::Op op, const Numbers& from, Numbers& to) {
  namespace network = exec::ranks::network;
  network::wait(
      network::start({.group = &group, .op = op, .dtype = DType::Int32, .count = std::ssize(from), .signature = "ring"},
                     reinterpret_cast<const std::byte*>(from.data()), reinterpret_cast<std::byte*>(to.data())));
}

TEST(Ring, PeersSumAndGatherPartsOfAnySize) {
  // Of four ranks, three: an odd ring.
  const exec::ranks::Group& group = exec::ranks::split(exec::ranks::world(), own_rank() / 3, 0);
  const int ranks = group.size();
  if (ranks == 1) return;
  constexpr std::int64_t least = 1 << 13;
  constexpr std::int64_t segment = 1 << 17;
  // Just too small for the ring, the least, a whole segment, and more laps than run at once.
  for (const std::int64_t part : {least - 1, least, segment, 8 * segment + 5}) {
    SCOPED_TRACE(part);
    const Numbers own = ring_numbers(0, part * ranks, group.rank, group.rank);
    Numbers share(static_cast<std::size_t>(part));
    exchange_numbers(group, ir::Op::ReduceScatter, own, share);
    EXPECT_TRUE(share == ring_numbers(part * group.rank, part, 0, ranks - 1));
    Numbers whole(own.size());
    exchange_numbers(group, ir::Op::AllGather, share, whole);
    EXPECT_TRUE(whole == ring_numbers(0, part * ranks, 0, ranks - 1));

    // Parts that differ in size, so that only one may have a last segment.
    Numbers uneven = ring_numbers(0, part * ranks + 1, group.rank, group.rank);
    Numbers sum(uneven.size());
    exchange_numbers(group, ir::Op::AllReduce, uneven, sum);
    EXPECT_TRUE(sum == ring_numbers(0, part * ranks + 1, 0, ranks - 1));
    exchange_numbers(group, ir::Op::AllReduce, uneven, uneven);
    EXPECT_TRUE(uneven == sum);
  }
}

TEST(Ring, PeersBroadcastInSeveralPieces) {
  constexpr std::int64_t count = (1 << 21) + 3;
  Numbers numbers = ring_numbers(0, count, own_rank(), own_rank());
  exchange_numbers(exec::ranks::world(), ir::Op::FromRoot, numbers, numbers);
  EXPECT_TRUE(numbers == ring_numbers(0, count, 0, 0));
}

}  // namespace
}  // namespace warmfuse::test
