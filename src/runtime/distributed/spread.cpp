#include "runtime/distributed/spread.h"

#include <algorithm>
#include <exception>
#include <map>
#include <utility>

#include "jit/ranks/group.h"
#include "jit/ranks/news.h"
#include "runtime/autograd/gradient.h"
#include "runtime/capture/watcher.h"
#include "runtime/record/recorder.h"
#include "support/error.h"
#include "support/process_mutex.h"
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

std::multiset<int>& stage_counts() {
  static auto* const instance = new std::multiset<int>{1};
  return *instance;
}

}  // namespace

Lockstep::Lockstep(int group) : Lockstep(group, exec::ranks::new_bit(group)) {}

Lockstep::~Lockstep() { exec::ranks::note_held(group_, bit_, false); }

const Lockstep& Lockstep::of_shards(int group) {
  static auto* const all = new std::map<int, std::shared_ptr<Lockstep>>;
  const std::scoped_lock lock(process_mutex(Lock::Functions));
  std::shared_ptr<Lockstep>& found = (*all)[group];
  if (!found) found = std::shared_ptr<Lockstep>(new Lockstep(group, exec::ranks::shards_bit));
  return *found;
}

void Lockstep::add(const Tensor& parameter) const {
  std::vector<std::weak_ptr<const Lockstep>>& known = spread_of(parameter).locksteps;
  if (std::ranges::any_of(known, [&](const auto& each) { return each.lock().get() == this; })) return;
  std::erase_if(known, [](const auto& each) { return each.expired(); });
  known.push_back(weak_from_this());
  exec::ranks::note_held(group_, bit_, true);
}

void Lockstep::note_update() const { exec::ranks::note_written(group_, bit_); }

bool Spread::is_elsewhere() const { return division && !stages.contains(exec::ranks::group(division->group).rank); }

Spread& spread_of(const Tensor& parameter) {
  std::shared_ptr<Spread>& spread = parts_of(parameter).spread;
  if (!spread) spread = parameter.impl()->storage->spreads.emplace_back(std::make_shared<Spread>());
  return *spread;
}

Spread* find_spread(const TensorImpl& tensor) { return tensor.parts ? tensor.parts->spread.get() : nullptr; }

LiveStages::LiveStages(int stages) {
  const std::scoped_lock lock(process_mutex(Lock::Functions));
  entry_ = stage_counts().insert(stages);
}

LiveStages::~LiveStages() {
  const std::scoped_lock lock(process_mutex(Lock::Functions));
  stage_counts().erase(entry_);
}

int LiveStages::most() {
  const std::scoped_lock lock(process_mutex(Lock::Functions));
  return *stage_counts().rbegin();
}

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
  const Spread* const own = find_spread(tensor);
  const auto stale = std::ranges::find_if(tensor.storage->spreads, [&](const std::shared_ptr<Spread>& spread) {
    return spread->currency == Currency::Stale && (own == nullptr || spread.get() == own);
  });
  if (stale == tensor.storage->spreads.end()) return;
  // A pipeline sees to it that only the parameter's own stages read it, and pinning only moves the elements.
  if (const Watcher* const watcher = recording().watcher; (watcher != nullptr && watcher->for_pipeline) || op == "pin")
    return;
  fail(
      "{}: stage {} of a pipeline trains this parameter, and this rank's copy is out of date; use the "
      "pipeline's run(), or call its share_parameters() on every rank first",
      op, *(*stale)->stages.begin());
}

RunScope::RunScope(const Segment& segment) {
  if (settings().ranks == 1) return;
  segment_ = &segment;
  exceptions_ = std::uncaught_exceptions();
}

void RunScope::finish() const {
  exec::ranks::note_end_of_run();
  if (std::uncaught_exceptions() > exceptions_) return;
  for (std::size_t i = 0; i < segment_->splits.size(); ++i) {
    if (const StoragePtr& storage = segment_->outputs[i].storage) storage->array.split = segment_->splits[i];
  }

  std::set<Division*> updated_divisions;
  std::set<std::shared_ptr<const Lockstep>> updated_locksteps;
  const auto note = [&](const Storage& written) {
    for (const std::shared_ptr<Spread>& spread : written.spreads) {
      for (const auto& lockstep : spread->locksteps) updated_locksteps.insert(lockstep.lock());
      if (spread->is_elsewhere()) {
        spread->currency = Currency::Current;  // Had it been stale, it could only have been overwritten whole.
      } else if (spread->division) {
        updated_divisions.insert(spread->division.get());
      }
    }
  };
  for (const Storage* const storage : segment_->updated) note(*storage);
  for (const Segment::Output& output : segment_->outputs) {
    if (output.storage) note(*output.storage);
  }
  for (const auto& lockstep : updated_locksteps) {
    if (lockstep) lockstep->note_update();
  }
  for (Division* const division : updated_divisions) outdate_awaited(*division);
}

}  // namespace warmfuse::runtime
