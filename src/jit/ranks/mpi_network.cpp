#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <future>
#include <map>
#include <mutex>
#include <thread>
#include <tuple>

#include "jit/cpu/float_mode.h"
#include "jit/ranks/last_words.h"
#include "jit/ranks/mpi_operation.h"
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

std::chrono::seconds timeout() { return std::chrono::seconds(settings().timeout_seconds); }

/// Starts MPI unless the program has, and returns whether a thread of ours may call it.
bool start_mpi(bool started) {
  int level = MPI_THREAD_SINGLE;
  if (started) return mpi().MPI_Query_thread(&level) == MPI_SUCCESS && level == MPI_THREAD_MULTIPLE;
  std::promise<void> joined;
  const std::jthread alarm([&] {
    if (joined.get_future().wait_for(timeout()) == std::future_status::timeout)
      end_job(fmt::format("it has waited {} s (WARMFUSE_TIMEOUT_S) for all ranks to start", timeout().count()));
  });
  const int result = mpi().MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &level);
  joined.set_value();
  if (result != MPI_SUCCESS) end_job("MPI could not start");
  return level >= MPI_THREAD_SERIALIZED;
}

/// This process's exchanges. Each waits in a lane, where only the first is under way: one lane for a group's
/// collectives, and one for each direction and channel between two ranks.
class Network {
 public:
  std::atomic<bool> allows_threads = false;

  Group join(int id) {
    int started = 0;
    mpi().MPI_Initialized(&started);
    const bool may_use_thread = start_mpi(started != 0);
    const std::scoped_lock lock(mutex_);
    MPI_Comm all = MPI_COMM_NULL;
    check_mpi(mpi().MPI_Comm_dup(MPI_COMM_WORLD, &all), "joining the job");
    mpi().MPI_Comm_rank(all, &own_rank_);
    world_ = adopt(all, id);
    if (world_.size() != settings().ranks) {
      fail("the launcher says that there are {} ranks, and MPI finds {}; start the program with Open MPI's mpirun",
           settings().ranks, world_.size());
    }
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
    MPI_Comm part = MPI_COMM_NULL;
    check_mpi(mpi().MPI_Comm_split(communicators_.at(parent.id), color, key, &part), "split");
    return adopt(part, id);
  }

  void start(const Pending& operation) {
    const Message& message = operation->message;
    if (getpid() != process_) fail("{}: a forked process is no rank of the job", describe(message));
    const Lane lane = message.is_transfer() ? Lane(message.group->id, message.op, message.peer, message.channel)
                                            : Lane(message.group->id, Op::AllReduce, 0, 0);
    const std::scoped_lock lock(mutex_);
    lanes_[lane].push_back(operation);
    advance();
    if (!lanes_.empty()) has_work_.notify_one();
  }

  /// The time limit counts from the latest progress, so a long transfer on a slow network is no stall.
  void wait(const Operation& operation, bool limited = true) {
    note_position(operation.message, true);
    ++waiters_;
    for (auto progress = NetworkClock::now(); !operation.is_done();) {
      std::unique_lock lock(mutex_);
      const bool moved = advance();
      lock.unlock();
      const auto now = NetworkClock::now();
      if (moved) {
        progress = now;
      } else if (now - progress < waiter_patience) {
        sched_yield();
      } else if (!limited || now - progress < timeout()) {
        std::this_thread::sleep_for(std::min<NetworkClock::duration>((now - progress) / naps_per_wait, longest_nap));
      } else {
        end_job(fmt::format("it has waited {} s (WARMFUSE_TIMEOUT_S) in {}, {}", timeout().count(),
                            describe(operation.message),
                            operation.has_met() ? "which does not finish" : "which another rank has not reached"));
      }
    }
    --waiters_;
    note_position(operation.message, false);
  }

 private:
  using Lane = std::tuple<int, Op, int, int>;

  Group adopt(MPI_Comm communicator, int id) {
    communicators_[id] = communicator;
    mpi().MPI_Comm_set_errhandler(communicator, MPI_ERRORS_RETURN);
    Group made{.id = id, .rank = 0, .members = {}};
    int size = 0;
    mpi().MPI_Comm_size(communicator, &size);
    mpi().MPI_Comm_rank(communicator, &made.rank);
    made.members.resize(static_cast<std::size_t>(size));
    check_mpi(mpi().MPI_Allgather(&own_rank_, 1, MPI_INT, made.members.data(), 1, MPI_INT, communicator),
              "making a group");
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
    if (status != 0 || finalized != 0) return;

    std::fflush(nullptr);
    for (const Pending& operation : unfinished) wait(*operation);
    const auto meeting = std::make_shared<Operation>(Message{.group = &world_, .signature = "exit"}, nullptr, nullptr);
    start(meeting);
    wait(*meeting, false);
    if (owns_mpi_) mpi().MPI_Finalize();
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
  std::map<int, MPI_Comm> communicators_;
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

bool allows_threads() { return the_network().allows_threads; }

Pending start(Message message, const std::byte* from, std::byte* to) {
  Pending operation = std::make_shared<Operation>(std::move(message), from, to);
  the_network().start(operation);
  return operation->message.op == Op::Send ? nullptr : operation;
}

void wait(const Pending& pending) { the_network().wait(*pending); }

}  // namespace warmfuse::exec::ranks::network
