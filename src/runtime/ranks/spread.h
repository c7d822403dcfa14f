#pragma once

#include <cstdint>
#include <memory>
#include <set>
#include <span>
#include <string_view>
#include <vector>

#include "runtime/record/portion.h"
#include "runtime/tensor/tensor_impl.h"

#pragma GCC visibility push(default)  // A class takes the visibility of its first declaration.
namespace warmfuse::optim {
class Optimizer;
}
#pragma GCC visibility pop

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

/// Parameters that the ranks of a group must update together, since they hold copies of the same values. If one rank
/// leaves out an update, the group's next collective ends the job.
class Lockstep : public std::enable_shared_from_this<Lockstep> {
 public:
  /// Every rank of the group makes one.
  explicit Lockstep(int group);
  Lockstep(const Lockstep&) = delete;
  Lockstep& operator=(const Lockstep&) = delete;
  ~Lockstep();

  /// The one for all tensor-parallel layers of a group.
  static const Lockstep& of_shards(int group);

  void add(const Tensor& parameter) const;
  void note_update() const;

 private:
  Lockstep(int group, std::uint64_t bit) : group_(group), bit_(bit) {}

  int group_;
  std::uint64_t bit_;
};

struct Spread final : StorageListener {
  using StorageListener::StorageListener;

  /// In the order in which they were cut.
  std::vector<Shard> shards;

  /// Whether a `ShardScope` has divided it, so that the model may be too large for one rank.
  bool is_made_sharded = false;

  /// Set while only `stages` have its value or its optimizer's state.
  std::shared_ptr<Division> division;
  std::set<int> stages;
  Currency currency = Currency::Current;

  /// Each lapses when its owner goes.
  std::vector<std::weak_ptr<const Lockstep>> locksteps;

  /// The groups whose other ranks hold other parts of the model, and whether one of those ranks counts this parameter.
  std::vector<int> groups;
  bool counted_elsewhere = false;
  /// Whether a DataParallel has it.
  bool reduced = false;

  /// Whether a pipeline trains it on other ranks only.
  bool is_elsewhere() const;

  /// Throws if another stage of a pipeline has a newer value.
  void before_read(std::string_view op, const TensorImpl& reader) const override;
  void before_set_data(std::string_view op, const Tensor& tensor, const Tensor& data) const override;
  void after_write() override;
  int split() const override { return shards.empty() ? 0 : shards.back().group; }
};

Spread& spread_of(const Tensor& parameter);
/// Null if nothing has been said of it.
Spread* find_spread(const TensorImpl& tensor);
/// Throws if its rows cannot be divided over `group`, since those ranks have other values of it.
void check_can_shard(const Tensor& parameter, int group, std::span<const int> spread_over);
/// Adds to its `groups`.
void add_spread(const Tensor& parameter, int group);
/// Takes another stage to have the parameter's present value, and frees this rank's copy.
void outdate(const Tensor& parameter);
/// Whether two groups have more ranks in common than this one.
bool groups_overlap(int first, int second);
bool is_reduced(const TensorImpl& tensor);

/// Stands for a living pipeline.
class LiveStages {
 public:
  explicit LiveStages(int stages);
  LiveStages(const LiveStages&) = delete;
  LiveStages& operator=(const LiveStages&) = delete;
  ~LiveStages();

  /// The most that any has, or 1.
  static int most();

 private:
  std::multiset<int>::iterator entry_;
};

/// An optimizer's step, as far as it concerns parameters that a pipeline has divided.
class StagedStep {
 public:
  /// Whether this rank is to update a parameter. That of another stage needs a gradient that is known to be this
  /// rank's.
  bool updates_here(const Tensor& parameter, bool has_own_gradient);
  /// Once all have been asked about. Returns whether a pipeline has any of them.
  bool begin(const std::shared_ptr<optim::Optimizer*>& optimizer) const;

 private:
  std::set<Division*> divisions_;
};

}  // namespace warmfuse::runtime
