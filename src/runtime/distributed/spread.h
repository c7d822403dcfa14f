#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <set>
#include <string_view>
#include <vector>

#include "runtime/segment.h"

namespace warmfuse::optim {
class Optimizer;
}

// How a parameter lies over the ranks of a job. Groups are named by their ids.
namespace warmfuse::runtime {

/// The ranks of `group` hold consecutive parts along `axis`.
struct Shard {
  int group = 0;
  std::int64_t axis = 0;
};

/// The parameters that a pipeline has divided among its stages.
struct Division {
  int group = 0;
  /// Those of other stages for which the latest run has made a gradient there.
  std::vector<std::weak_ptr<TensorImpl>> awaited;
  /// Those that have taken a step with any of them, in the order of their first.
  std::vector<std::weak_ptr<optim::Optimizer*>> optimizers;
};

/// How this rank's copy of a pipeline's parameter compares with that of its stage.
enum class Currency : std::uint8_t {
  Current,
  Awaited,  ///< Its stage has a gradient, and is taken to update it when this one updates anything.
  Stale,
};

struct Spread {
  /// In the order in which they were cut.
  std::vector<Shard> shards;

  /// Set while only `stages` have its value or its optimizer's state.
  std::shared_ptr<Division> division;
  std::set<int> stages;
  Currency currency = Currency::Current;

  /// The group in which a DataParallel exchanges its gradient, and that model's bit there; or 0.
  int replica_group = 0;
  std::uint64_t replica_bit = 0;

  /// Whether a pipeline trains it on other ranks only.
  bool is_elsewhere() const;
};

Spread& spread_of(const Tensor& parameter);
/// Null if nothing has been said of it.
Spread* find_spread(const TensorImpl& tensor);

/// The most stages that a living pipeline has, or 1.
extern std::atomic<int> live_stages;

/// An optimizer's step, as far as it concerns parameters that a pipeline has divided.
class StagedStep {
 public:
  /// Whether this rank is to update a parameter. That of another stage needs a gradient that is known to be this
  /// rank's.
  bool updates_here(const Tensor& parameter, bool has_own_gradient);
  /// Once all have been asked about.
  void begin(const std::shared_ptr<optim::Optimizer*>& optimizer) const;

 private:
  std::set<Division*> divisions_;
};

/// Throws, naming `op`, if another stage of a pipeline has a newer value.
void check_current(std::string_view op, const TensorImpl& tensor);

/// Follows what a run writes, in a job of several ranks.
class RunScope {
 public:
  explicit RunScope(const Segment& segment);
  RunScope(const RunScope&) = delete;
  RunScope& operator=(const RunScope&) = delete;
  ~RunScope() {
    if (segment_ != nullptr) finish();
  }

 private:
  void finish() const;

  const Segment* segment_ = nullptr;
  int exceptions_ = 0;
};

}  // namespace warmfuse::runtime
