#include "support/pointer_map.h"

#include <gtest/gtest.h>

namespace warmfuse {
namespace {

TEST(PointerMap, KeepsItsEntriesAsItGrowsAndNoneOnceCleared) {
  const std::vector<char> keys(1000);
  PointerMap<int> map;
  for (const int count : {1000, 3, 1000}) {
    for (int i = 0; i < count; ++i) {
      const auto [value, is_new] = map.try_emplace(&keys[i]);
      ASSERT_TRUE(is_new);
      value = count + i;
    }
    for (int i = 0; i < count; ++i) {
      ASSERT_FALSE(map.try_emplace(&keys[i]).second);
      ASSERT_EQ(map.at(&keys[i]), count + i);
    }
    map.clear();
    EXPECT_THROW(map.at(keys.data()), std::out_of_range);
  }
}

}  // namespace
}  // namespace warmfuse
