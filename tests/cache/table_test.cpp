#include "cache/table.h"

#include <gtest/gtest.h>

#include <thread>
#include <vector>

namespace warmfuse::cache {
namespace {

Key table_key(int number) { return Hasher().add(number).finish(); }

std::shared_ptr<const int> insert(Table<int>& table, int number, std::int64_t bytes) {
  return table.insert(table_key(number), std::make_shared<int>(number), bytes);
}

TEST(Table, EvictsTheLeastRecentlyUsed) {
  Table<int> table(30);
  for (const int number : {1, 2, 3}) insert(table, number, 10);
  EXPECT_EQ(*table.find(table_key(1)), 1);
  insert(table, 4, 10);
  EXPECT_EQ(table.find(table_key(2)), nullptr);
  for (const int number : {1, 3, 4}) EXPECT_NE(table.find(table_key(number)), nullptr);
  EXPECT_EQ(table.usage().entries, 3);
  EXPECT_EQ(table.usage().bytes, 30);
  EXPECT_EQ(table.usage().evictions, 1);
}

TEST(Table, TheFirstValueOfAKeyWins) {
  Table<int> table(100);
  const auto first = insert(table, 1, 10);
  EXPECT_EQ(insert(table, 1, 10), first);
  EXPECT_EQ(table.usage().bytes, 10);
}

TEST(Table, AValueTooLargeToKeepIsStillReturned) {
  Table<int> table(5);
  EXPECT_EQ(*insert(table, 7, 10), 7);
  EXPECT_EQ(table.usage().entries, 0);
}

TEST(Table, ShrinkingAndClearingSpareValuesInUse) {
  Table<int> table(100);
  const auto held = insert(table, 1, 10);
  const std::weak_ptr<const int> dropped = insert(table, 2, 10);
  insert(table, 3, 0);
  table.set_limit(0);
  EXPECT_EQ(*held, 1);
  EXPECT_TRUE(dropped.expired());
  EXPECT_EQ(table.usage().entries, 1);
  table.clear();
  EXPECT_EQ(table.usage().entries, 0);
}

TEST(Table, ThreadsShareIt) {
  Table<int> table(16);
  const auto use = [&] {
    for (int i = 0; i < 2000; ++i) {
      const int number = i * 7 % 40;
      const auto found = table.find(table_key(number));
      EXPECT_EQ(*(found ? found : insert(table, number, 1)), number);
    }
  };
  {
    std::vector<std::jthread> threads(4);
    for (auto& thread : threads) thread = std::jthread(use);
  }
  EXPECT_EQ(table.usage().entries, 16);
}

}  // namespace
}  // namespace warmfuse::cache
