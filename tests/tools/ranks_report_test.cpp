// `warmfuse profile` on the traces of several ranks, whose figures can be worked out by hand.

#include <fmt/format.h>
#include <gmock/gmock.h>

#include <algorithm>

#include "command.h"
#include "tools/profile/trace.h"

namespace warmfuse::test {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

/// A rank's clock, which shows `start + rate * time`. All is in microseconds.
struct HostClock {
  double start = 0;
  double rate = 1;
};

class RanksProfile : public Command {
 protected:
  RanksProfile() : Command("warmfuse") {}

  /// Each step takes 10 ms. A rank asks for the all-reduce after 2 ms of kernels, or after 6 if it is the slow one, and
  /// computes for 1 ms more. The ranks meet at 6 ms, and the exchange ends at 9.
  void write_rank(int rank, HostClock clock, int steps, int slow_rank, const char* name = "all_reduce") const {
    std::string events = fmt::format(R"({{"ph":"M","name":"process_name","pid":7,"args":{{"name":"rank {}"}}}})", rank);
    for (int step = 0; step < steps; ++step) {
      const auto add = [&](int thread, const char* category, const char* title, int from, int to, std::string args) {
        events += fmt::format(
            R"(,{{"ph":"X","pid":7,"tid":{},"cat":"{}","name":"{}","ts":{:.3f},"dur":{:.3f},"args":{{{}}}}})", thread,
            category, title, clock.start + clock.rate * (10'000.0 * step + from), clock.rate * (to - from), args);
      };
      const int asked = rank == (slow_rank >= 0 ? slow_rank : step % 3) ? 6000 : 2000;
      add(1, "call", "step", 0, 10'000, "");
      add(1, "instruction", "matmul", 0, asked + 1000, "");
      add(2, "transfer", name, asked, 9000,
          fmt::format(R"("asked":0,"met":{},"awaited":1000000,"group":"0.1","ranks":3,"number":{})",
                      (6000 - asked) * 1000, step));
    }
    write_bytes(folder / fmt::format("{}.json", rank), "[" + events + "]");
  }

  void write_job(const std::array<HostClock, 3>& clocks, int steps = 6, int slow_rank = 1) const {
    for (int rank = 0; rank < 3; ++rank) write_rank(rank, clocks[rank], steps, slow_rank);
  }

  /// With single spaces between cells.
  std::string report(const std::string& arguments = "0.json 1.json 2.json") const {
    std::string text = run("profile " + arguments);
    text.erase(std::ranges::unique(text, [](char a, char b) { return a == ' ' && b == ' '; }).begin(), text.end());
    return text;
  }

  /// The most by which the ranks' starts of a step differ, in nanoseconds.
  tools::Time worst_skew() const {
    const std::array paths = {folder / "0.json", folder / "1.json", folder / "2.json"};
    const tools::Trace trace = tools::read_traces(paths);
    tools::Time worst = 0;
    for (const std::size_t track : {2, 4}) {
      for (std::size_t i = 0; i < trace.tracks[0].slices.size(); ++i)
        worst = std::max(worst, std::abs(trace.tracks[track].slices[i].start - trace.tracks[0].slices[i].start));
    }
    return worst;
  }
};

TEST_F(RanksProfile, NamesTheStragglerAndWhatComputeDidNotHide) {
  write_job({});
  const std::string text = report();
  for (const char* line :
       {"The straggler is rank 1: it came last to 6 of 6 collectives, and kept the others waiting 18.0 ms each, or "
        "30.0%",
        "Compute hid 11.1% of the exchanges' time. The rest cost the mean rank 16.0 ms, or 26.7% of all.",
        " 42.0 ms - 12.0 ms 6.00 ms 6 36.0 ms rank 1\n 18.0 ms 18.0 ms 18.0 ms - 0 - rank 0\n",
        " 48.0 ms 6.00 ms 18 all_reduce\n"}) {
    EXPECT_THAT(text, HasSubstr(line));
  }
  EXPECT_THAT(report("0.json 1.json 2.json --from 0.03"), HasSubstr("it came last to 3 of 3 collectives"));
}

TEST_F(RanksProfile, RanksThatTakeTurnsToBeLateAreNoStragglers) {
  write_job({}, 6, -1);
  EXPECT_THAT(report(), HasSubstr("No rank straggles."));
}

TEST_F(RanksProfile, TheHostsClocksChangeNothing) {
  write_job({});
  const std::string on_one_host = report();
  write_job({{{.start = 5e9}, {.start = 17}, {.start = 8e11}}});
  EXPECT_EQ(report(), on_one_host);
  EXPECT_EQ(worst_skew(), 0);
}

TEST_F(RanksProfile, FollowsAClockThatDrifts) {
  // It gains 3 ms over the 6 s, and a quarter of one in each stretch from which an offset is found.
  write_job({{{}, {.start = 1e6, .rate = 1.0005}, {}}}, 600);
  EXPECT_LT(worst_skew(), 300'000);
}

TEST_F(RanksProfile, BlamesNobodyUnlessItHasAllRanksOfOneJob) {
  write_job({});
  EXPECT_THAT(report("0.json 2.json"), HasSubstr("to find a straggler, give the traces of all ranks"));
  EXPECT_THAT(report("0.json"), HasSubstr(" 18.0 ms 18.0 ms 18.0 ms - 0 - rank 0\n"));
  EXPECT_THAT(report("0.json 0.json 1.json"), HasSubstr("not those of one job's ranks"));
  write_rank(2, {}, 6, 1, "broadcast");
  EXPECT_THAT(report(), HasSubstr("not those of one job's ranks"));
  EXPECT_THAT(report(), Not(HasSubstr("straggler")));
}

}  // namespace
}  // namespace warmfuse::test
