// Gives each test the random numbers that it would have alone, whichever tests ran before it in the process.

#include <gtest/gtest.h>

#include "warmfuse/random.h"

namespace warmfuse::test {
namespace {

class Reseeder final : public ::testing::EmptyTestEventListener {
  void OnTestStart(const ::testing::TestInfo& /*test*/) override { manual_seed(0); }
};

[[maybe_unused]] const bool registered = (::testing::UnitTest::GetInstance()->listeners().Append(new Reseeder), true);

}  // namespace
}  // namespace warmfuse::test
