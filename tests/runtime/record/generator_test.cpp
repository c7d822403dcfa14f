#include <gtest/gtest.h>

#include <set>

#include "child_process.h"
#include "temporary_folder.h"
#include "testing.h"
#include "warmfuse/warmfuse.h"

namespace warmfuse {
namespace {

std::string next_draw() { return std::to_string(randint(std::int64_t{1} << 60, {}).item<std::int64_t>()); }

/// The first draw of each of three children in turn, and then the parent's.
std::vector<std::string> draws_of_a_family() {
  const TemporaryFolder folder;
  std::vector<std::string> draws;
  for (int i = 0; i < 3; ++i) {
    EXPECT_TRUE(passes_in_child([&] { write_bytes(folder / "draw", next_draw()); }));
    draws.push_back(read_bytes(folder / "draw"));
  }
  draws.push_back(next_draw());
  return draws;
}

TEST(Generator, ForkedChildrenDrawTheirOwnNumbersWhichTheSeedRepeatsOnCpu) {
  manual_seed(3);
  const std::string alone = next_draw();
  manual_seed(3);
  const std::vector<std::string> draws = draws_of_a_family();
  EXPECT_EQ(std::set(draws.begin(), draws.end()).size(), draws.size());
  EXPECT_EQ(draws.back(), alone);
  manual_seed(3);
  EXPECT_EQ(draws_of_a_family(), draws);
  manual_seed(4);
  EXPECT_NE(draws_of_a_family().front(), draws.front());
}

TEST(Generator, TheChildrenOfAResumedRunDrawAsThoseOfAnUnbrokenOneOnCpu) {
  const TemporaryFolder folder;
  nn::Linear model(1, 1);
  optim::SGD optimizer(model.parameters());
  draws_of_a_family();
  save_checkpoint(folder / "run", model, optimizer);
  const std::vector<std::string> draws = draws_of_a_family();
  manual_seed(1);
  load_checkpoint(folder / "run", model, optimizer);
  EXPECT_EQ(draws_of_a_family(), draws);
}

}  // namespace
}  // namespace warmfuse
