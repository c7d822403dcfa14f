#include "cache/key.h"

#include <gtest/gtest.h>

namespace warmfuse::cache {
namespace {

// Keys name files on disk, so they must be the same in every process and release.
TEST(Key, IsXxh3) { EXPECT_EQ(to_string(hash_bytes("")), "99aa06d3014798d86001c324468d497f"); }

TEST(Key, PrintsLeadingZeros) { EXPECT_EQ(to_string({.low = 1, .high = 2}), "00000000000000020000000000000001"); }

TEST(Hasher, DependsOnContentAndOrder) {
  EXPECT_EQ(Hasher().add(1).add("text").finish(), Hasher().add(1).add(std::string("text")).finish());
  EXPECT_NE(Hasher().add(1).add(2).finish(), Hasher().add(2).add(1).finish());
  EXPECT_NE(Hasher().add(0).finish(), Hasher().finish());
  EXPECT_NE(Hasher().add(std::int64_t{1} << 40).finish(), Hasher().add(0).finish());
}

TEST(Hasher, NeighboursCannotTradeItems) {
  EXPECT_NE(Hasher().add("ab").add("c").finish(), Hasher().add("a").add("bc").finish());
  EXPECT_NE(Hasher().add_all(std::vector{1, 2}).add_all(std::vector{3}).finish(),
            Hasher().add_all(std::vector{1}).add_all(std::vector{2, 3}).finish());
}

}  // namespace
}  // namespace warmfuse::cache
