#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <future>
#include <map>
#include <mutex>
#include <optional>
#include <thread>
#include <tuple>
#include <utility>

#include "jit/cpu/float_mode.h"
#include "jit/ranks/last_words.h"
#include "jit/ranks/mpi_operation.h"
#include "jit/ranks/roll_call.h"
#include "support/error.h"
#include "support/settings.h"

namespace warmfuse::exec::ranks::network {
namespace {

using ir::Op;
using namespace std::chrono_literals;
using NetworkClock = std::chrono::steady_clock;

// MPI moves data only while it is called. A waiter yields between calls, as ranks may share a core, and sleeps once
// nothing has happened for so long.
constexpr auto waiter_patience = 2ms;
constexpr int naps_per_wait = 50;
constexpr auto longest_nap = 5ms;
// The thread that calls it while the rank computes takes the rank's time, so it sleeps whenever it is stuck.
constexpr auto mover_nap = 500us;
// A waiter asks where the others are once it has been stuck so long, and again so long before the time limit.
constexpr auto first_roll_call = 1s;
constexpr auto longest_roll_call = 5s;

std::chrono::seconds timeout() { return std::chrono::seconds(settings().timeout_seconds); }

/// Sets the time limit on a call of MPI that blocks: the job ends if this lives as long.
class Alarm {
 public:
  explicit Alarm(const char* waiting_for)
      : watcher_([waiting_for, over = over_.get_future()] {
          if (over.wait_for(timeout()) == std::future_status::timeout)
            end_job(fmt::format("it has waited {} s (WARMFUSE_TIMEOUT_S) for {}", timeout().count(), waiting_for));
        }) {}
  ~Alarm() { over_.set_value(); }

 private:
  std::promise<void> over_;
  std::jthread watcher_;
};

/// Starts MPI unless the program has, and returns whether a thread of ours may call it.
bool start_mpi(bool started) {
  int level = 0;
  if (started) return mpi().MPI_Query_thread(&level) == 0 && level == mpi_thread_multiple;
  // Open MPI aborts a rank whose peer's socket closes. Unless that waits, the launcher blames it and not the peer.
  if (!mpi().is_mpich) setenv("OMPI_MCA_opal_abort_delay", "2", /*replace=*/0);
  if (mpi().MPI_Init_thread(nullptr, nullptr, mpi_thread_serialized, &level) != 0) end_job("MPI could not start");
  return level >= mpi_thread_serialized;
}

/// This process's exchanges. Each waits in a lane, where only the first is under way: one lane for a group's
/// collectives, and one for each direction and channel between two ranks.
class Network {
 public:
  std::atomic<bool> allows_threads = false;
  /// Open MPI's launcher ends the job when a rank exits with an error. MPICH's leaves the other hosts' ranks running.
  std::atomic<bool> must_abort = false;

  Group join(int id) {
    int started = 0;
    mpi().MPI_Initialized(&started);
    const Alarm alarm("all ranks to start");
    const bool may_use_thread = start_mpi(started != 0);
    const std::scoped_lock lock(mutex_);
    int size = 0;
    mpi().MPI_Comm_size(mpi().world, &size);
    if (size != settings().ranks)
      refuse_library(mpi().name,
                     fmt::format("that has started {} ranks, and the library finds {}", settings().ranks, size));
    must_abort = mpi().is_mpich;
    Handle all = 0;
    check_mpi(mpi().MPI_Comm_dup(mpi().world, &all), "joining the job");
    mpi().MPI_Comm_rank(all, &own_rank_);
    roll_call_.emplace(all, own_rank_, size, communicators_);
    only_caller_ = std::this_thread::get_id();
    world_ = adopt(all, id);  // It also keeps every rank in MPI until all greetings have arrived.
    owns_mpi_ = started == 0;
    allows_threads = may_use_thread;
    if (may_use_thread) mover_ = std::thread([this] { move_in_background(); });
    speak_last_words();
    on_exit([](int status, void* network) { static_cast<Network*>(network)->leave(status); }, this);
    return world_;
  }

  Group split(const Group& parent, int color, int key, int id) {
    agree({.group = &parent, .signature = "split"});  // The call itself blocks.
    const std::scoped_lock lock(mutex_);
    const Alarm alarm("the other ranks to split a group");
    Handle part = 0;
    check_mpi(mpi().MPI_Comm_split(communicators_.at(parent.id).handle, color, key, &part), "split");
    return adopt(part, id);
  }

  void start(const Pending& operation) {
    const Message& message = operation->message;
    if (getpid() != process_) fail("{}: a forked process is no rank of the job", describe(message));
    const Lane lane = message.is_transfer() ? Lane(message.group->id, message.op, message.peer, message.channel)
                                            : Lane(message.group->id, Op::AllReduce, 0, 0);
    const std::scoped_lock lock(mutex_);
    if (!message.is_transfer() && only_caller_ != std::this_thread::get_id()) only_caller_ = {};
    operation->enter_lane(communicators_.at(message.group->id));
    lanes_[lane].push_back(operation);
    advance();
    if (!lanes_.empty()) has_work_.notify_one();
  }

  /// The time limit counts from the latest progress, so a long transfer on a slow network is no stall.
  void wait(Operation& operation, bool limited = true) {
    note_position(operation.message, true);
    operation.note_waiter();
    ++waiters_;
    const NetworkClock::duration limit = timeout();
    const auto last_call = std::max(limit / 2, limit - longest_roll_call);
    const auto first_call = std::min<NetworkClock::duration>(first_roll_call, last_call);
    int calls = 0;
    for (auto progress = NetworkClock::now(); !operation.is_done();) {
      std::unique_lock lock(mutex_);
      if (advance()) {
        progress = NetworkClock::now();
        calls = 0;
        continue;
      }
      const auto stuck = NetworkClock::now() - progress;
      const Wait place{.message = operation.message,
                       .blocked_in = only_caller_ == std::this_thread::get_id() ? operation.id() : CollectiveId()};
      if (stuck >= waiter_patience) roll_call_->listen(place);
      const int calls_due = limited && stuck >= last_call ? 2 : stuck >= first_call ? 1 : 0;
      if (std::exchange(calls, calls_due) < calls_due) roll_call_->ask(place);
      if (limited && stuck >= limit && !operation.is_done()) {
        end_job(fmt::format("it has waited {} s (WARMFUSE_TIMEOUT_S) in {}. {}", timeout().count(),
                            describe(operation.message), roll_call_->verdict(operation.message)));
      }
      lock.unlock();
      if (stuck < waiter_patience) {
        sched_yield();
      } else {
        std::this_thread::sleep_for(std::min<NetworkClock::duration>(stuck / naps_per_wait, longest_nap));
      }
    }
    --waiters_;
    note_position(operation.message, false);
  }

 private:
  using Lane = std::tuple<int, Op, int, int>;

  Group adopt(Handle communicator, int id) {
    mpi().MPI_Comm_set_errhandler(communicator, mpi().errors_return);
    Group made{.id = id, .rank = 0, .members = {}};
    mpi().MPI_Comm_rank(communicator, &made.rank);
    int size = 0;
    mpi().MPI_Comm_size(communicator, &size);
    const std::array own = {own_rank_, id};
    std::vector ranks_and_ids(static_cast<std::size_t>(size), own);
    check_mpi(mpi().MPI_Allgather(own.data(), 2, mpi().int32, ranks_and_ids.data(), 2, mpi().int32, communicator),
              "making a group");
    for (const auto& member : ranks_and_ids) made.members.push_back(member[0]);
    const auto is_remote = [&](int rank) { return roll_call_->host_of(rank) != roll_call_->host_of(own_rank_); };
    Handle twin = 0;
    check_mpi(mpi().MPI_Comm_dup(communicator, &twin), "making a group");
    communicators_[id] = {.handle = communicator,
                          .for_signatures = twin,
                          .name = ranks_and_ids[0],
                          .spans_hosts = std::ranges::any_of(made.members, is_remote)};
    return made;
  }

  bool advance() {
    // A core that flushes subnormals may be the caller, or may not; a sum must not depend on that.
    const cpu::FloatModeScope mode(cpu::FloatMode::current().flushing(false));
    bool moved = false;
    for (auto lane = lanes_.begin(); lane != lanes_.end();) {
      std::deque<Pending>& queue = lane->second;
      for (; !queue.empty(); queue.pop_front()) {
        moved = queue.front()->advance(communicators_.at(std::get<0>(lane->first))) || moved;
        if (!queue.front()->is_done()) break;
      }
      lane = queue.empty() ? lanes_.erase(lane) : std::next(lane);
    }
    return moved;
  }

  void move_in_background() {
    pthread_setname_np(pthread_self(), "warmfuse mpi");
    std::unique_lock lock(mutex_);
    while (true) {
      has_work_.wait(lock, [&] { return leaving_ || !lanes_.empty(); });
      if (leaving_) return;
      lock.unlock();
      std::this_thread::sleep_for(mover_nap);
      lock.lock();
      while (waiters_ == 0 && !leaving_ && advance()) {
      }
    }
  }

  /// A rank that fails just goes, so that the launcher ends the job. One that has finished meets the others first,
  /// which shows if they are in a collective instead. They may take as long as they like to get there.
  void leave(int status) {
    if (getpid() != process_) return;
    std::unique_lock lock(mutex_);
    leaving_ = true;
    has_work_.notify_one();
    std::vector<Pending> unfinished;
    unfinished.reserve(lanes_.size());
    for (const auto& [lane, queue] : lanes_) unfinished.push_back(queue.back());
    lock.unlock();
    if (mover_.joinable()) mover_.join();
    int finalized = 0;
    mpi().MPI_Finalized(&finalized);
    if (finalized != 0) return;
    std::fflush(nullptr);
    if (status != 0) {
      fmt::print(stderr, "warmfuse: rank {} ends the job: it exits with status {}\n", own_rank_, status);
      return end_others(status);
    }

    for (const Pending& operation : unfinished) wait(*operation);
    const auto meeting =
        std::make_shared<Operation>(Message{.group = &world_, .signature = exit_signature}, nullptr, nullptr);
    start(meeting);
    wait(*meeting, false);
    const Alarm alarm("MPI to shut down");
    lock.lock();
    roll_call_->close();
    if (!owns_mpi_) return;
    for (auto& [id, communicator] : communicators_) {
      mpi().MPI_Comm_free(&communicator.for_signatures);
      mpi().MPI_Comm_free(&communicator.handle);
    }
    if (mpi().is_mpich) {
      // Over TCP, its ranks hang if one begins to shut down while another is still in an earlier call.
      mpi().MPI_Barrier(mpi().world);
      std::this_thread::sleep_for(100ms);
    }
    mpi().MPI_Finalize();
  }

  const pid_t process_ = getpid();
  Group world_;
  int own_rank_ = 0;
  bool owns_mpi_ = false;
  std::thread mover_;
  std::atomic<int> waiters_ = 0;

  /// Guards what follows, and every call of MPI.
  std::mutex mutex_;
  std::condition_variable has_work_;
  std::map<int, Communicator> communicators_;
  std::optional<RollCall> roll_call_;
  /// The thread that has entered all collectives. With several, a rank that waits in one may still come to another.
  std::thread::id only_caller_;
  std::map<Lane, std::deque<Pending>> lanes_;
  bool leaving_ = false;
};

Network& the_network() {
  static auto* const instance = new Network;
  return *instance;
}

}  // namespace

Group join(int id) { return the_network().join(id); }
Group split(const Group& parent, int color, int key, int id) { return the_network().split(parent, color, key, id); }

void end_others(int status) {
  if (!the_network().must_abort.exchange(false)) return;
  // MPI_Abort calls exit, whose handlers might wait for a lock that this thread holds.
  on_exit([](int code, void* /*unused*/) { std::_Exit(code); }, nullptr);
  // It also waits for the launcher, from which this host may be cut off.
  std::thread([status] {
    std::this_thread::sleep_for(2s);
    std::_Exit(status);
  }).detach();
  std::this_thread::sleep_for(300ms);  // The launcher drops what output it has not yet passed on.
  mpi().MPI_Abort(mpi().world, status);
}

bool allows_threads() { return the_network().allows_threads; }

Pending start(Message message, const std::byte* from, std::byte* to) {
  Pending operation = std::make_shared<Operation>(std::move(message), from, to);
  the_network().start(operation);
  return operation->message.op == Op::Send ? nullptr : operation;
}

void wait(const Pending& pending) { the_network().wait(*pending); }

}  // namespace warmfuse::exec::ranks::network
