#include "runtime/distributed/spread.h"

#include <algorithm>
#include <exception>
#include <utility>

#include "jit/ranks/group.h"
#include "jit/ranks/news.h"
#include "runtime/gradient.h"
#include "runtime/recorder.h"
#include "runtime/watcher.h"
#include "support/error.h"
#include "support/settings.h"

namespace warmfuse::runtime {
namespace {

/// This stage is updating its parameters, and so the others are updating theirs.
void outdate_awaited(Division& division) {
  for (const std::weak_ptr<TensorImpl>& awaited : std::exchange(division.awaited, {})) {
    const TensorPtr parameter = awaited.lock();
    if (!parameter || find_spread(*parameter)->currency != Currency::Awaited) continue;
    find_spread(*parameter)->currency = Currency::Stale;
    parameter->touch();  // A replay would read it unasked.
  }
}

}  // namespace

bool Spread::is_elsewhere() const { return division && !stages.contains(exec::ranks::group(division->group).rank); }

Spread& spread_of(const Tensor& parameter) {
  std::shared_ptr<Spread>& spread = parts_of(parameter).spread;
  if (!spread) spread = std::make_shared<Spread>();
  return *spread;
}

Spread* find_spread(const TensorImpl& tensor) { return tensor.parts ? tensor.parts->spread.get() : nullptr; }

constinit std::atomic<int> live_stages = 1;

bool StagedStep::updates_here(const Tensor& parameter, bool has_own_gradient) {
  Spread* const spread = find_spread(*parameter.impl());
  if (spread == nullptr || !spread->division) return true;
  divisions_.insert(spread->division.get());
  if (!spread->is_elsewhere()) return true;
  if (has_own_gradient && spread->currency == Currency::Awaited) spread->currency = Currency::Current;
  return has_own_gradient;
}

void StagedStep::begin(const std::shared_ptr<optim::Optimizer*>& optimizer) const {
  for (Division* const division : divisions_) {
    std::erase_if(division->optimizers, [](const auto& known) { return known.expired(); });
    if (std::ranges::none_of(division->optimizers, [&](const auto& known) { return known.lock() == optimizer; }))
      division->optimizers.emplace_back(optimizer);
    outdate_awaited(*division);
  }
}

void check_current(std::string_view op, const TensorImpl& tensor) {
  const Spread* const spread = find_spread(tensor);
  if (spread == nullptr || spread->currency != Currency::Stale) return;
  // A pipeline sees to it that only the parameter's own stages read it, and pinning only moves the elements.
  if (const Watcher* const watcher = recording().watcher; (watcher != nullptr && watcher->for_pipeline) || op == "pin")
    return;
  fail(
      "{}: stage {} of a pipeline trains this parameter, and this rank's copy is out of date; use the pipeline's "
      "run(), "
      "or call its share_parameters() on every rank first",
      op, *spread->stages.begin());
}

RunScope::RunScope(const Segment& segment) {
  if (settings().ranks == 1) return;
  segment_ = &segment;
  exceptions_ = std::uncaught_exceptions();
}

void RunScope::finish() const {
  exec::ranks::note_end_of_run();
  if (std::uncaught_exceptions() > exceptions_) return;
  for (std::size_t i = 0; i < segment_->splits.size(); ++i) segment_->outputs[i]->array.split = segment_->splits[i];

  std::set<Division*> updated_divisions;
  std::uint64_t noted = 0;
  for (const auto* written : {&segment_->outputs, &segment_->updated}) {
    for (const TensorPtr& tensor : *written) {
      Spread* const spread = find_spread(*tensor);
      if (spread == nullptr) continue;
      if (spread->replica_bit != 0 && std::exchange(noted, spread->replica_bit) != spread->replica_bit)
        exec::ranks::note_written(spread->replica_group, spread->replica_bit);
      if (spread->is_elsewhere()) {
        spread->currency = Currency::Current;  // Had it been stale, it could only have been overwritten whole.
      } else if (spread->division) {
        updated_divisions.insert(spread->division.get());
      }
    }
  }
  for (Division* const division : updated_divisions) outdate_awaited(*division);
}

}  // namespace warmfuse::runtime
