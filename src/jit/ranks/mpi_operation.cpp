#include "jit/ranks/mpi_operation.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <utility>

#include "support/error.h"

namespace warmfuse::exec::ranks::network {
namespace {

using ir::Op;

/// MPI counts in 32 bits, and a sum takes a temporary of its own size, which should stay in cache. But a ring cuts a
/// piece into one message per rank, and those should not be small.
std::int64_t piece_bytes(const Group& group) { return std::int64_t{std::min(group.size(), 1024)} << 19; }

}  // namespace

void check_mpi(int result, std::string_view doing) {
  if (result == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  mpi().MPI_Error_string(result, text.data(), &length);
  end_job(fmt::format("MPI failed in {}: {}", doing, text.data()));
}

Operation::Operation(Message what, const std::byte* from, std::byte* to)
    : message(std::move(what)), from_(from), to_(to) {
  const bool in_one_piece = message.op == Op::AllGather || message.op == Op::ReduceScatter;
  if (in_one_piece && message.count > std::numeric_limits<int>::max())
    fail("{}: MPI cannot count so many elements", describe(message));
  own_.key = cache::Hasher().add(message.signature).finish();
  message.signature.copy(own_.text.data(), own_.text.size() - 1);
  const auto bytes = static_cast<std::size_t>(message.bytes());
  if (bytes == 0) return;
  if (message.op == Op::Send) {
    copy_ = Buffer(message.bytes());
    from_ = static_cast<std::byte*>(std::memcpy(copy_.data(), from, bytes));
  } else if (message.op == Op::FromRoot && message.peer == message.group->rank && from != to) {
    std::memcpy(to, from, bytes);
  }
}

void Operation::check(int result) const {
  if (result != MPI_SUCCESS) check_mpi(result, describe(message));
}

bool Operation::advance(MPI_Comm communicator) {
  bool moved = !std::exchange(begun_, true);
  if (moved) post_signatures(communicator);
  while (true) {
    int finished = 0;
    check(mpi().MPI_Test(&request_, &finished, MPI_STATUS_IGNORE));
    if (finished == 0) return moved;
    if (!met_.exchange(true)) compare_signatures();
    if (posted_ == message.count) break;
    post_piece(communicator);
    moved = true;
  }
  done_.store(true, std::memory_order_release);
  return true;
}

void Operation::post_signatures(MPI_Comm communicator) {
  constexpr int size = sizeof(Signature);
  if (message.op == Op::Send)
    return check(mpi().MPI_Isend(&own_, size, MPI_BYTE, message.peer, message.channel, communicator, &request_));
  others_.resize(message.op == Op::Receive ? 1 : message.group->members.size());
  check(message.op == Op::Receive
            ? mpi().MPI_Irecv(others_.data(), size, MPI_BYTE, message.peer, message.channel, communicator, &request_)
            : mpi().MPI_Iallgather(&own_, size, MPI_BYTE, others_.data(), size, MPI_BYTE, communicator, &request_));
}

void Operation::compare_signatures() const {
  const auto other = std::ranges::find_if(others_, [&](const Signature& each) { return each.key != own_.key; });
  if (other == others_.end()) return;
  const auto rank = message.op == Op::Receive ? message.peer : other - others_.begin();
  end_job(fmt::format("the ranks disagree: this one is in {}, and rank {} in {}", describe(message),
                      message.group->members[rank], other->text.data()));
}

void Operation::post_piece(MPI_Comm communicator) {
  const Mpi& library = mpi();
  auto [type, sum] = mpi_sum(message.dtype);
  const bool in_one_piece = message.op == Op::AllGather || message.op == Op::ReduceScatter;
  const std::int64_t size = size_of(message.dtype);
  const auto count = static_cast<int>(
      std::min(message.count - posted_, in_one_piece ? message.count : piece_bytes(*message.group) / size));
  const std::int64_t offset = std::exchange(posted_, posted_ + count) * size;
  const int peer = message.peer;
  switch (message.op) {
    case Op::AllReduce:
      return check(library.MPI_Iallreduce(from_ == to_ ? MPI_IN_PLACE : from_ + offset, to_ + offset, count, type, sum,
                                          communicator, &request_));
    case Op::AllGather:
      return check(library.MPI_Iallgather(from_, count, type, to_, count, type, communicator, &request_));
    case Op::ReduceScatter:
      return check(library.MPI_Ireduce_scatter_block(from_, to_, count / message.group->size(), type, sum, communicator,
                                                     &request_));
    case Op::FromRoot: return check(library.MPI_Ibcast(to_ + offset, count, type, peer, communicator, &request_));
    case Op::Send:
      return check(library.MPI_Isend(from_ + offset, count, type, peer, message.channel, communicator, &request_));
    case Op::Receive:
      return check(library.MPI_Irecv(to_ + offset, count, type, peer, message.channel, communicator, &request_));
    default: internal_error("{} is no exchange", info(message.op).name);
  }
}

}  // namespace warmfuse::exec::ranks::network
