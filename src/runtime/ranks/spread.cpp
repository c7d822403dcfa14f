#include "runtime/ranks/spread.h"

#include <algorithm>
#include <array>
#include <map>
#include <utility>

#include "jit/ranks/group.h"
#include "jit/ranks/news.h"
#include "runtime/gradient/gradient.h"
#include "runtime/record/recorder.h"
#include "support/error.h"
#include "support/process_mutex.h"

namespace warmfuse::runtime {
namespace {

/// This stage is updating its parameters, and so the others are updating theirs.
void outdate_awaited(Division& division) {
  for (const std::weak_ptr<TensorImpl>& awaited : std::exchange(division.awaited, {})) {
    const TensorPtr parameter = awaited.lock();
    if (parameter && find_spread(*parameter)->currency == Currency::Awaited) outdate(Tensor(parameter));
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

void Spread::before_read(std::string_view op, const TensorImpl& reader) const {
  if (currency != Currency::Stale) return;
  if (const Spread* const own = find_spread(reader); own != nullptr && own != this) return;
  // A pipeline sees to it that only the parameter's own stages read it, and pinning only moves the elements.
  if (const CaptureListener* const watcher = recording().watcher;
      (watcher != nullptr && watcher->is_cut()) || op == "pin")
    return;
  fail(
      "{}: stage {} of a pipeline trains this parameter, and this rank's copy is out of date; use the "
      "pipeline's run(), or call its share_parameters() on every rank first",
      op, *stages.begin());
}

void Spread::before_set_data(std::string_view op, const Tensor& tensor, const Tensor& data) const {
  if (reduced && data.shape() != tensor.shape())
    fail("{}: a DataParallel has this {}{}, so it cannot become {}", op, tensor.dtype(), tensor.shape(), data.shape());
}

void Spread::after_write() {
  for (const std::weak_ptr<const Lockstep>& weak : locksteps) {
    if (const std::shared_ptr<const Lockstep> lockstep = weak.lock()) lockstep->note_update();
  }
  if (is_elsewhere()) {
    currency = Currency::Current;  // Had it been stale, it could only have been overwritten whole.
  } else if (division) {
    outdate_awaited(*division);
  }
}

Spread& spread_of(const Tensor& parameter) {
  if (Spread* const known = find_spread(*parameter.impl())) return *known;
  const auto made = std::make_shared<Spread>(parameter);
  parameter.impl()->storage->listeners.push_back(made);
  return *made;
}

Spread* find_spread(const TensorImpl& tensor) {
  for (const auto& listener : tensor.storage->listeners) {
    auto* const spread = listener->belongs_to(tensor) ? dynamic_cast<Spread*>(listener.get()) : nullptr;
    if (spread != nullptr) return spread;
  }
  return nullptr;
}

void check_can_shard(const Tensor& parameter, int group, std::span<const int> spread_over) {
  for (const int other : spread_over) {
    if (group == 0 || !groups_overlap(group, other)) continue;
    fail(
        "cannot shard a parameter {} over {}, as {} hold different parts of the model; shard it over ranks that hold "
        "the same",
        parameter.shape(), to_string(exec::ranks::group(group)), to_string(exec::ranks::group(other)));
  }
}

void add_spread(const Tensor& parameter, int group) {
  check_can_shard(parameter, update_portioning(parameter).group, std::array{group});
  std::vector<int>& groups = spread_of(parameter).groups;
  if (std::ranges::find(groups, group) != groups.end()) return;
  groups.push_back(group);
  parameter.impl()->touch();
}

void outdate(const Tensor& parameter) {
  spread_of(parameter).currency = Currency::Stale;
  parameter.impl()->touch();  // A replay would read it unasked.
  release_elements(parameter);
}

bool groups_overlap(int first, int second) {
  const std::vector<int>& others = exec::ranks::group(second).members;
  const auto is_in_both = [&](int member) { return std::ranges::count(others, member) != 0; };
  return std::ranges::count_if(exec::ranks::group(first).members, is_in_both) > 1;
}

bool is_reduced(const TensorImpl& tensor) {
  const Spread* const spread = find_spread(tensor);
  return spread != nullptr && spread->reduced;
}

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

bool StagedStep::begin(const std::shared_ptr<optim::Optimizer*>& optimizer) const {
  for (Division* const division : divisions_) {
    std::erase_if(division->optimizers, [](const auto& known) { return known.expired(); });
    if (std::ranges::none_of(division->optimizers, [&](const auto& known) { return known.lock() == optimizer; }))
      division->optimizers.emplace_back(optimizer);
    outdate_awaited(*division);
  }
  return !divisions_.empty();
}

}  // namespace warmfuse::runtime
