#include "jit/cuda/nccl.h"

#include "support/error.h"

#if defined(WARMFUSE_TOOLKIT_HEADERS) && __has_include(<nccl.h>)
#include <dlfcn.h>
#include <nccl.h>
#include <unistd.h>

#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <map>
#include <thread>
#include <tuple>

#include "jit/ranks/network.h"
#include "support/settings.h"

namespace warmfuse::exec::cuda {
namespace {

// clang-format off
#define WARMFUSE_NCCL_FUNCTIONS(X) \
  X(ncclGetErrorString) X(ncclGetUniqueId) X(ncclCommInitRank) X(ncclCommGetAsyncError) \
  X(ncclAllReduce) X(ncclAllGather) X(ncclReduceScatter) X(ncclBroadcast) X(ncclSend) X(ncclRecv)
// clang-format on

struct Nccl {
  WARMFUSE_NCCL_FUNCTIONS(WARMFUSE_MEMBER)
};

const Nccl& nccl() {
  static const Nccl functions = [] {
    Nccl table;
    Library::search({.title = "NCCL",
                     .names = {"libnccl.so.2"},
                     .examine = [&](const Library& library) { WARMFUSE_NCCL_FUNCTIONS(WARMFUSE_FIND) },
                     .packages = fmt::format("nvidia-nccl-cu{}", newest_major_version())});
    return table;
  }();
  return functions;
}

ncclDataType_t nccl_type(DType dtype) {
  switch (dtype) {
    case DType::Bool:
    case DType::UInt8: return ncclUint8;
    case DType::Int32: return ncclInt32;
    case DType::Int64: return ncclInt64;
    case DType::Float16: return ncclFloat16;
    case DType::BFloat16: return ncclBfloat16;
    case DType::Float32: return ncclFloat32;
    case DType::Float64: break;
  }
  return ncclFloat64;
}

void check_nccl(ncclResult_t result, const ranks::Message& message) {
  if (result == ncclSuccess) return;
  const std::string reason = fmt::format("NCCL failed in {}: {}", describe(message), nccl().ncclGetErrorString(result));
  if (message.group->size() == 1) fail("{}", reason);
  ranks::end_job(reason);
}

ExchangeEvent record_event(Gpu& gpu, CUstream stream) {
  CUevent made = nullptr;
  check(driver().cuEventCreate(&made, CU_EVENT_DISABLE_TIMING), "making an event");
  ExchangeEvent event(made, [context = gpu.context()](CUevent handle) {
    const CurrentContext current(context);
    driver().cuEventDestroy(handle);
  });
  check(driver().cuEventRecord(made, stream), "recording an event");
  return event;
}

/// A communicator and its stream. A group's collectives have one, and so has each direction between two ranks: on one
/// stream, two ranks that both send first would wait for each other.
struct Link {
  ncclComm_t communicator = nullptr;
  CUstream stream = nullptr;

  /// Waits for the other ranks, which must have the same id.
  void open(const ranks::Message& message, const ncclUniqueId& id) {
    const int size = message.is_transfer() ? 2 : message.group->size();
    const int rank = message.is_transfer() ? static_cast<int>(message.op == ir::Op::Receive) : message.group->rank;
    check_nccl(nccl().ncclCommInitRank(&communicator, size, id, rank), message);
    check(driver().cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING), "making a stream");
  }
  void wait_for(const ExchangeEvent& event) const {
    check(driver().cuStreamWaitEvent(stream, event.get(), 0), "ordering streams");
  }
};

std::span<std::byte> bytes_of(ncclUniqueId& id) { return std::as_writable_bytes(std::span(&id, 1)); }

// The two ends of a transfer tell each other that the receiver is ready, with an id if their link is not open yet, and
// then that the send has been queued.
ranks::Message readiness_for(const ranks::Message& transfer) {
  return {.group = transfer.group,
          .op = transfer.op == ir::Op::Send ? ir::Op::Receive : ir::Op::Send,
          .peer = transfer.peer,
          .signature = "readiness for " + transfer.signature,
          .channel = 1};
}
ranks::Message start_of(ranks::Message transfer) {
  transfer.channel = 2;
  return transfer;
}

ncclResult_t call_nccl(const Link& link, const ranks::Message& message, const void* from, void* to) {
  auto [communicator, stream] = link;
  const ncclDataType_t type = nccl_type(message.dtype);
  const auto count = static_cast<std::size_t>(message.count);
  switch (message.op) {
    case ir::Op::AllReduce: return nccl().ncclAllReduce(from, to, count, type, ncclSum, communicator, stream);
    case ir::Op::AllGather: return nccl().ncclAllGather(from, to, count, type, communicator, stream);
    case ir::Op::ReduceScatter:
      return nccl().ncclReduceScatter(from, to, count / message.group->members.size(), type, ncclSum, communicator,
                                      stream);
    case ir::Op::FromRoot: return nccl().ncclBroadcast(from, to, count, type, message.peer, communicator, stream);
    case ir::Op::Send: return nccl().ncclSend(from, count, type, 1, communicator, stream);
    case ir::Op::Receive: return nccl().ncclRecv(to, count, type, 0, communicator, stream);
    default: internal_error("{} is no exchange", info(message.op).name);
  }
}

/// The exchanges that have been queued. A thread ends the job if one of them fails or stalls.
class Watchdog {
 public:
  struct Entry {
    CUcontext context;
    ncclComm_t communicator;
    ranks::Message message;
    ExchangeEvent end;
    Buffer copy;
    std::chrono::steady_clock::time_point start = std::chrono::steady_clock::now();
  };

  Watchdog() {
    std::thread([this] {
      for (;; has_unfinished()) std::this_thread::sleep_for(std::chrono::milliseconds(100));
    }).detach();
    // A send may still be queued when the program ends. This runs before the driver's own handlers.
    on_exit([](int status, void* watchdog) { static_cast<Watchdog*>(watchdog)->leave(status); }, this);
  }

  static Watchdog& get() {
    static auto* const watchdog = new Watchdog;
    return *watchdog;
  }

  /// Comes before each `add`. It frees the entries that have finished, which takes the lock of a GPU, and so is only
  /// for the program's own threads to do.
  void expect_one() {
    std::vector<Entry> finished;
    const std::scoped_lock lock(mutex_);
    for (; !entries_.empty() && has_finished(entries_.front()); entries_.pop_front())
      finished.push_back(std::move(entries_.front()));
    ++expected_;
  }

  void add(Entry entry) {
    const std::scoped_lock lock(mutex_);
    entries_.push_back(std::move(entry));
    --expected_;
  }

 private:
  static bool has_finished(const Entry& entry) {
    const CurrentContext current(entry.context);
    return driver().cuEventQuery(entry.end.get()) != CUDA_ERROR_NOT_READY;
  }

  bool has_unfinished() {
    const std::scoped_lock lock(mutex_);
    bool found = expected_ > 0;
    for (const Entry& entry : entries_) {
      if (gone_ || has_finished(entry)) continue;
      found = true;
      ncclResult_t error = ncclSuccess;
      check_nccl(nccl().ncclCommGetAsyncError(entry.communicator, &error), entry.message);
      check_nccl(error, entry.message);
      if (std::chrono::steady_clock::now() - entry.start < std::chrono::seconds(settings().timeout_seconds)) continue;
      ranks::end_job(fmt::format("its GPU has not finished {} in {} s (WARMFUSE_TIMEOUT_S)", describe(entry.message),
                                 settings().timeout_seconds));
    }
    return found;
  }

  void leave(int status) {
    if (getpid() != process_) return;
    while (status == 0 && has_unfinished()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    const std::scoped_lock lock(mutex_);
    gone_ = true;
  }

  const pid_t process_ = getpid();
  std::mutex mutex_;
  std::deque<Entry> entries_;
  int expected_ = 0;
  bool gone_ = false;
};

/// A thread that makes this rank's sends to one other, each once its receiver is ready.
///
/// NCCL's send keeps a kernel running until it is received, and the driver may wait for every kernel when it allocates
/// or loads. So two ranks that each queued a send, and then built a core, would wait for each other for ever.
class Courier {
 public:
  struct Parcel {
    ranks::Message message;
    Buffer copy;
    ExchangeEvent copied;
  };

  explicit Courier(Gpu& gpu) : gpu_(gpu) {
    std::thread([this] {
      try {
        const CurrentContext current(gpu_.context());
        while (true) deliver(next());
      } catch (const std::exception& error) {
        ranks::end_job(error.what());
      }
    }).detach();
  }

  void post(Parcel parcel) {
    const std::scoped_lock lock(mutex_);
    parcels_.push_back(std::move(parcel));
    has_parcel_.notify_one();
  }

 private:
  Parcel next() {
    std::unique_lock lock(mutex_);
    has_parcel_.wait(lock, [&] { return !parcels_.empty(); });
    Parcel parcel = std::move(parcels_.front());
    parcels_.pop_front();
    return parcel;
  }

  /// It must not take the GPU's lock, under which this rank may be waiting for the peer.
  void deliver(Parcel parcel) {
    const ranks::Message& message = parcel.message;
    ncclUniqueId id{};
    exchange_bytes(readiness_for(message), bytes_of(id));
    if (link_.stream == nullptr) link_.open(message, id);
    link_.wait_for(parcel.copied);
    check_nccl(call_nccl(link_, message, parcel.copy.data(), nullptr), message);
    agree(start_of(message));
    Watchdog::get().add({.context = gpu_.context(),
                         .communicator = link_.communicator,
                         .message = message,
                         .end = record_event(gpu_, link_.stream),
                         .copy = std::move(parcel.copy)});
  }

  Gpu& gpu_;
  Link link_;
  std::mutex mutex_;
  std::condition_variable has_parcel_;
  std::deque<Parcel> parcels_;
};

constinit std::atomic<bool> any_exchange = false;

/// The one `T` for a message's group on a GPU, or for its peer there. The GPU's own lock guards it.
template <class T, class... Arguments>
T& kept_for(const Gpu& gpu, const ranks::Message& message, Arguments&... arguments) {
  static auto* const mutex = new std::mutex;
  static auto* const all = new std::map<std::tuple<int, int, int>, T>;
  const std::scoped_lock lock(*mutex);
  return all
      ->try_emplace({gpu.device.index(), message.group->id, message.is_transfer() ? message.peer : -1}, arguments...)
      .first->second;
}

void post_send(Gpu& gpu, CUstream stream, const ranks::Message& message, Address from, Address to) {
  if (!ranks::network::allows_threads())
    fail("{}: a program that starts MPI itself must ask for MPI_THREAD_MULTIPLE to send from a GPU", describe(message));
  Buffer copy(message.bytes(), gpu.device);
  copy_on(stream, address_of(copy.data()), from, message.bytes());
  zero_on(stream, to, size_of(message.dtype));
  ExchangeEvent copied = record_event(gpu, stream);
  agree(message);
  Watchdog::get().expect_one();
  kept_for<Courier>(gpu, message, gpu).post({.message = message, .copy = std::move(copy), .copied = std::move(copied)});
}

/// Returns when every other rank is about to queue its part, or has done so.
const Link& meet(const Gpu& gpu, const ranks::Message& message) {
  agree(message);  // NCCL itself would hang, or mix up the elements.
  Link& link = kept_for<Link>(gpu, message);
  const bool is_new = link.stream == nullptr;
  ncclUniqueId id{};
  if (is_new && (message.is_transfer() || message.group->rank == 0)) check_nccl(nccl().ncclGetUniqueId(&id), message);
  if (message.is_transfer()) {
    exchange_bytes(readiness_for(message), bytes_of(id));
  } else if (is_new) {
    ranks::exchange_bytes({.group = message.group, .op = ir::Op::FromRoot, .signature = "the start of NCCL"},
                          bytes_of(id));
  }
  if (is_new) link.open(message, id);
  if (message.is_transfer()) agree(start_of(message));
  return link;
}

}  // namespace

ExchangeEvent queue_exchange(Gpu& gpu, CUstream stream, const ranks::Message& message, Address from, Address to) {
  nccl();  // Before the other ranks count on this one.
  if (message.group->size() > 1) any_exchange = true;
  if (message.op == ir::Op::Send) {
    post_send(gpu, stream, message, from, to);
    return nullptr;
  }
  const ExchangeEvent ready = record_event(gpu, stream);
  const Link& link = meet(gpu, message);
  link.wait_for(ready);
  check_nccl(call_nccl(link, message, pointer_to<void>(from), pointer_to<void>(to)), message);
  ExchangeEvent end = record_event(gpu, link.stream);
  if (message.group->size() > 1) {
    Watchdog::get().expect_one();
    Watchdog::get().add(
        {.context = gpu.context(), .communicator = link.communicator, .message = message, .end = end, .copy = {}});
  }
  return end;
}

bool has_exchanged() { return any_exchange; }

}  // namespace warmfuse::exec::cuda

#else

namespace warmfuse::exec::cuda {

ExchangeEvent queue_exchange(Gpu& /*gpu*/, CUstream /*stream*/, const ranks::Message& message, Address /*from*/,
                             Address /*to*/) {
  fail("{}: this warmfuse was built without the header of NCCL", describe(message));
}

bool has_exchanged() { return false; }

}  // namespace warmfuse::exec::cuda

#endif
