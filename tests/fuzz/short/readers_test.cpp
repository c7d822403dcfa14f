// A short, fixed round of what scripts/fuzz does at length.

#include "fuzz/readers.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <random>
#include <tuple>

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
  const Inputs seeds = reader.seeds();
  for (const std::string& seed : seeds) ASSERT_TRUE(reader.read(seed)) << printable(seed);
  int refusals = 0;
  for (int i = 0; i < reader.rounds; ++i) {
    const std::string& seed = seeds[i % seeds.size()];
    const auto mutated = reader.mutate != nullptr && random() % 4 != 0 ? reader.mutate(seed, random) : std::nullopt;
    const std::string input = mutated ? *mutated : damaged(seed, random);
    ASSERT_NO_THROW(refusals += reader.read(input) ? 0 : 1) << printable(input);
  }
  EXPECT_GT(refusals, 0);
}

TEST(ModelFolders, SettingsThatWouldGiveNanAreRefused) {
  const Reader& reader = *std::ranges::find(readers(), "model_folder", &Reader::name);
  const Inputs seeds = reader.seeds();
  for (const auto& [seed, right, wrong] : {std::tuple<int, std::string, std::string>(0, "1e-05", "-1.0"),
                                           {1, "1e-05", "1e308"},
                                           {1, R"("factor":8.0)", R"("factor":1e-310)"},
                                           {2, R"("rope_theta":10000.0)", R"("rope_theta":1e-300)"},
                                           {2, R"("attention_factor":1.1)", R"("attention_factor":1e300)"},
                                           {0, R"("gpt2")", '"' + std::string(3000, 'a') + "\\x"}}) {
    std::string input = seeds[seed];
    EXPECT_FALSE(reader.read(input.replace(input.find(right), right.size(), wrong))) << excerpt(wrong);
  }
}

INSTANTIATE_TEST_SUITE_P(Each, Readers, ::testing::Range(std::size_t{0}, readers().size()),
                         [](const auto& test) { return std::string(readers()[test.param].name); });

}  // namespace
}  // namespace warmfuse::fuzz
