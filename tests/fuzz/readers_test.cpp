// A short, fixed round of what scripts/fuzz does at length.

#include "fuzz/readers.h"

#include <gtest/gtest.h>

#include <array>
#include <random>

#include "support/text.h"

namespace warmfuse::fuzz {
namespace {

/// `input` cut short, or with a bit flipped, or with a part replaced by something awkward.
std::string damaged(std::string input, std::mt19937& random) {
  static const std::array<std::string, 12> awkward = {
      "",  "-", "99999999999999999999", "e308", "999", "\\u0000", "\\u001b", "\xff", "\r",
      "[", "{", std::string(3000, 'a')};
  const std::size_t at = random() % input.size();
  switch (random() % 4) {
    case 0: return input.substr(0, at);
    case 1: input[at] = static_cast<char>(input[at] ^ (1 << random() % 8)); return input;
    default: return input.replace(at, random() % 3, awkward[random() % awkward.size()]);
  }
}

class Readers : public ::testing::TestWithParam<std::size_t> {};

TEST_P(Readers, AcceptSoundInputAndRefuseDamageCleanly) {
  const Reader& reader = readers()[GetParam()];
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): each run does the same.
  for (const std::string& seed : reader.seeds()) {
    ASSERT_TRUE(reader.read(seed)) << printable(seed);
    int refusals = 0;
    for (int i = 0; i < 1000; ++i) {
      const std::string input = damaged(seed, random);
      ASSERT_NO_THROW(refusals += reader.read(input) ? 0 : 1) << printable(input);
    }
    EXPECT_GT(refusals, 0);
  }
}

INSTANTIATE_TEST_SUITE_P(Each, Readers, ::testing::Range(std::size_t{0}, readers().size()),
                         [](const auto& test) { return std::string(readers()[test.param].name); });

}  // namespace
}  // namespace warmfuse::fuzz
