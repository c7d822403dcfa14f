#include "warmfuse/distributed/data_parallel.h"

#include <algorithm>

#include "runtime/distributed/reducer.h"
#include "runtime/record/generator.h"
#include "support/process_mutex.h"
#include "support/settings.h"
#include "warmfuse/distributed.h"

namespace warmfuse {
namespace {

using runtime::Reducer;

std::vector<std::shared_ptr<Reducer>>& all_reducers() {
  static auto* const instance = new std::vector<std::shared_ptr<Reducer>>;
  return *instance;
}

/// Under the lock, when the list has changed. The largest group tells most ranks apart.
void note_reducers() {
  const auto largest =
      std::ranges::max_element(all_reducers(), {}, [](const auto& reducer) { return reducer->ranks().size(); });
  runtime::set_replica(largest != all_reducers().end() ? (*largest)->ranks().rank : 0);
}

}  // namespace

namespace distributed {

int local_rank() { return settings().local_rank; }

DataParallel::DataParallel(const nn::Module& model, const DataParallelOptions& options)
    : reducer_(std::make_shared<Reducer>(model, options)) {
  {
    const std::scoped_lock lock(process_mutex(Lock::Functions));
    all_reducers().push_back(reducer_);
    note_reducers();
  }
  runtime::add_listener(reducer_);
  options.group.barrier();  // The ranks hear of each other's new seeds, which a checkpoint needs.
}

DataParallel::~DataParallel() {
  runtime::remove_listener(reducer_);
  const std::scoped_lock lock(process_mutex(Lock::Functions));
  std::erase(all_reducers(), reducer_);
  note_reducers();
}

const std::vector<GradientGroup>& DataParallel::groups() const { return reducer_->groups(); }

DataParallel::NoSync::NoSync(const DataParallel& parallel) : reducer_(parallel.reducer_) { reducer_->pause(1); }

DataParallel::NoSync::~NoSync() { reducer_->pause(-1); }

}  // namespace distributed
}  // namespace warmfuse
