#include "jit/cuda/nccl.h"

#include "support/error.h"

#if defined(WARMFUSE_TOOLKIT_HEADERS) && __has_include(<nccl.h>)
#include <dlfcn.h>
#include <nccl.h>
#include <unistd.h>

#include <chrono>
#include <cstdlib>
#include <deque>
#include <map>
#include <thread>
#include <tuple>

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
};

Link make_link(const ranks::Message& message) {
  const bool sends = message.op == ir::Op::Send;
  const bool makes_id = message.is_transfer() ? !sends : message.group->rank == 0;
  ncclUniqueId id{};
  if (makes_id) check_nccl(nccl().ncclGetUniqueId(&id), message);
  ranks::Message sharing{.group = message.group, .op = ir::Op::FromRoot, .signature = "the start of NCCL"};
  if (message.is_transfer()) {
    sharing.op = sends ? ir::Op::Receive : ir::Op::Send;
    sharing.peer = message.peer;
    sharing.channel = 1;
  }
  exchange_bytes(std::move(sharing), std::as_writable_bytes(std::span(&id, 1)));

  Link link;
  const int size = message.is_transfer() ? 2 : message.group->size();
  const int rank = message.is_transfer() ? (sends ? 0 : 1) : message.group->rank;
  check_nccl(nccl().ncclCommInitRank(&link.communicator, size, id, rank), message);
  check(driver().cuStreamCreate(&link.stream, CU_STREAM_NON_BLOCKING), "making a stream");
  return link;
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

  /// Also frees the entries that have finished, which takes the lock of a GPU, and so is not for the thread to do.
  void add(Entry entry) {
    std::vector<Entry> finished;
    const std::scoped_lock lock(mutex_);
    for (; !entries_.empty() && has_finished(entries_.front()); entries_.pop_front())
      finished.push_back(std::move(entries_.front()));
    entries_.push_back(std::move(entry));
  }

 private:
  static bool has_finished(const Entry& entry) {
    const CurrentContext current(entry.context);
    return driver().cuEventQuery(entry.end.get()) != CUDA_ERROR_NOT_READY;
  }

  bool has_unfinished() {
    const std::scoped_lock lock(mutex_);
    bool found = false;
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
  bool gone_ = false;
};

constinit std::atomic<bool> any_exchange = false;

const Link& link_for(Gpu& gpu, const ranks::Message& message) {
  static auto* const mutex = new std::mutex;
  static auto* const links = new std::map<std::tuple<int, int, ir::Op, int>, Link>;
  std::unique_lock lock(*mutex);
  Link& link = (*links)[{gpu.device.index(), message.group->id, message.is_transfer() ? message.op : ir::Op::AllReduce,
                         message.is_transfer() ? message.peer : 0}];
  lock.unlock();  // The GPU's own lock guards the link.
  if (link.stream == nullptr) link = make_link(message);
  return link;
}

}  // namespace

ExchangeEvent queue_exchange(Gpu& gpu, CUstream stream, const ranks::Message& message, Address from, Address to) {
  const bool sends = message.op == ir::Op::Send;
  Buffer copy;
  if (sends) {
    copy = Buffer(message.bytes(), gpu.device);
    copy_on(stream, address_of(copy.data()), from, message.bytes());
    from = address_of(copy.data());
    zero_on(stream, to, size_of(message.dtype));
  }
  nccl();          // Before the other ranks count on this one.
  agree(message);  // NCCL itself would hang, or mix up the elements.
  const Link& link = link_for(gpu, message);
  check(driver().cuStreamWaitEvent(link.stream, record_event(gpu, stream).get(), 0), "ordering streams");
  check_nccl(call_nccl(link, message, pointer_to<void>(from), pointer_to<void>(to)), message);
  const ExchangeEvent end = record_event(gpu, link.stream);
  if (message.group->size() > 1) {
    static auto* const watchdog = new Watchdog;
    any_exchange = true;
    watchdog->add({.context = gpu.context(),
                   .communicator = link.communicator,
                   .message = message,
                   .end = end,
                   .copy = std::move(copy)});
  }
  return sends ? nullptr : end;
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
