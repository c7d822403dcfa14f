#include "warmfuse/distributed/data_parallel.h"

#include <algorithm>
#include <atomic>

#include "runtime/distributed/reducer.h"
#include "runtime/record/generator.h"
#include "support/process_mutex.h"

namespace warmfuse {
namespace {

using runtime::Reducer;

/// Lets a process that has none take no lock.
constinit std::atomic<bool> any_reducer = false;

std::vector<std::shared_ptr<Reducer>>& all_reducers() {
  static auto* const instance = new std::vector<std::shared_ptr<Reducer>>;
  return *instance;
}

/// Under the lock, when the list has changed. The largest group tells most ranks apart.
void note_reducers() {
  const auto largest =
      std::ranges::max_element(all_reducers(), {}, [](const auto& reducer) { return reducer->ranks().size(); });
  any_reducer = largest != all_reducers().end();
  runtime::set_replica(any_reducer ? (*largest)->ranks().rank : 0);
}

}  // namespace

std::vector<std::shared_ptr<Reducer>> runtime::active_reducers() {
  if (!any_reducer.load(std::memory_order_relaxed)) return {};
  const std::scoped_lock lock(process_mutex(Lock::Functions));
  std::vector<std::shared_ptr<Reducer>> active = all_reducers();
  std::erase_if(active, [](const std::shared_ptr<Reducer>& reducer) { return reducer->is_paused(); });
  return active;
}

namespace distributed {

DataParallel::DataParallel(const nn::Module& model, const DataParallelOptions& options)
    : reducer_(std::make_shared<Reducer>(model, options)) {
  {
    const std::scoped_lock lock(process_mutex(Lock::Functions));
    all_reducers().push_back(reducer_);
    note_reducers();
  }
  options.group.barrier();  // The ranks hear of each other's new seeds, which a checkpoint needs.
}

DataParallel::~DataParallel() {
  const std::scoped_lock lock(process_mutex(Lock::Functions));
  std::erase(all_reducers(), reducer_);
  note_reducers();
}

const std::vector<GradientGroup>& DataParallel::groups() const { return reducer_->groups(); }

DataParallel::NoSync::NoSync(const DataParallel& parallel) : reducer_(parallel.reducer_) { reducer_->pause(1); }

DataParallel::NoSync::~NoSync() { reducer_->pause(-1); }

}  // namespace distributed
}  // namespace warmfuse
