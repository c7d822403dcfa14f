#pragma once

#include <memory>
#include <span>
#include <unordered_set>
#include <vector>

#include "jit/ranks/group.h"
#include "runtime/autograd/backward.h"
#include "runtime/gradient/gradient.h"
#include "runtime/ranks/spread.h"
#include "runtime/record/record.h"
#include "warmfuse/distributed/data_parallel.h"

namespace warmfuse::runtime {

/// Averages a model's gradients over ranks. Every rank records the same all-reduces in the same order, whichever
/// gradients it has.
class Reducer final : public BackwardListener {
 public:
  Reducer(const nn::Module& model, const distributed::DataParallelOptions& options);
  Reducer(const Reducer&) = delete;
  Reducer& operator=(const Reducer&) = delete;
  ~Reducer() override;

  bool joins(const BackwardOptions& options) const override;
  bool takes(const Tensor& leaf, const Tensor& grad) override;
  /// Records the exchange.
  void after_pass(std::span<const GradNode* const> finished) override;

  const std::vector<distributed::GradientGroup>& groups() const { return groups_; }
  const exec::ranks::Group& ranks() const { return exec::ranks::group(group_); }

  /// Opens (1) or closes (-1) a scope of `no_sync`.
  void pause(int change) {
    watched_pauses_.watch();  // Within a captured body, this notes the count that the call began with.
    pauses_ += change;
  }

 private:
  struct Flat {
    TensorPtr buffer;
    std::vector<std::size_t> members;  ///< Positions in `parameters_`, as are those below.
    ir::Label label;
  };

  std::vector<std::int64_t> order_of(std::span<const GradNode* const> finished) const;
  std::vector<std::int64_t> agreed_order(std::span<const GradNode* const> finished) const;
  void find_device();
  bool are_groups_outdated() const;
  void fix_groups(std::span<const GradNode* const> finished);
  void exchange_group(const Flat& flat, const distributed::GradientGroup& group, const Tensor& marker) const;
  void exchange_rows() const;
  void exchange_buffers() const;

  NamedTensors parameters_;
  /// Those that each exchange copies.
  NamedTensors buffers_;
  distributed::CoalesceOptions options_;
  /// A twin of the user's, so that these all-reduces can start before that one's collectives.
  int group_ = 0;
  Device device_;
  /// The parameters whose gradients are sharded.
  std::unordered_set<const TensorImpl*> scattered_;
  std::shared_ptr<Lockstep> lockstep_;

  int pauses_ = 0;
  Tracked watched_pauses_{"whether gradients are exchanged", [this] { return static_cast<double>(pauses_); }};

  bool fixed_ = false;
  std::vector<distributed::GradientGroup> groups_;
  std::vector<Flat> flats_;
  std::vector<std::size_t> tables_;
  std::vector<std::size_t> frozen_;
  /// Those that other stages of a pipeline train.
  std::vector<std::size_t> elsewhere_;
};

}  // namespace warmfuse::runtime
