#include "jit/ranks/mpi_operation.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <utility>

#include "support/error.h"

namespace warmfuse::exec::ranks::network {
namespace {

using ir::Op;

// A piece has a segment for each rank. One should stay in cache while it is added, and MPI counts in 32 bits.
constexpr std::int64_t segment_bytes = std::int64_t{1} << 19;
constexpr int most_segments = 1024;
// Open MPI's own non-blocking sum in place is a tree, in which ranks send all their elements, several times over. In
// a ring each sends two segments per rank. That takes more steps, so it is for large segments.
constexpr std::int64_t least_ring_segment_bytes = std::int64_t{1} << 15;
constexpr int ring_tag = channels;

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
  if (!message.is_transfer()) own_.news = news_for(message.group->id);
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
    if (finished != 0) check(mpi().MPI_Test(&ring_send_, &finished, MPI_STATUS_IGNORE));
    if (finished == 0) return moved;
    if (!met_.exchange(true)) {
      compare_signatures();
      if (!message.is_transfer()) take_news();
    }
    if (ring_steps_ > 0) finish_ring_step();
    if (ring_steps_ > 0) {
      post_ring_step(communicator);
    } else if (posted_ < message.count) {
      post_piece(communicator);
    } else {
      break;
    }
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

void Operation::take_news() const {
  const std::vector<int>& members = message.group->members;
  for (std::size_t i = 0; i < members.size(); ++i) {
    const News& news = others_[i].news;
    note_meeting(members[i], {.theirs = news.draws, .own = own_.news.draws});
    const bool is_behind = news.is_ahead_of(own_.news);
    if (!is_behind && !own_.news.is_ahead_of(news)) continue;
    const int own = members[message.group->rank];
    end_job(fmt::format(
        "the ranks' models differ: rank {} has updated its parameters since their last exchange, and rank {} has not. "
        "After a backward pass, all ranks must take the optimizer's step or none, also if one has caught an error",
        is_behind ? members[i] : own, is_behind ? own : members[i]));
  }
}

void Operation::post_piece(MPI_Comm communicator) {
  const Mpi& library = mpi();
  auto [type, sum] = mpi_sum(message.dtype);
  const bool in_one_piece = message.op == Op::AllGather || message.op == Op::ReduceScatter;
  const std::int64_t size = size_of(message.dtype);
  const int ranks = message.group->size();
  const std::int64_t piece_bytes = segment_bytes * std::min(ranks, most_segments);
  const auto count =
      static_cast<int>(std::min(message.count - posted_, in_one_piece ? message.count : piece_bytes / size));
  const std::int64_t offset = std::exchange(posted_, posted_ + count) * size;
  const int peer = message.peer;
  if (message.op == Op::AllReduce && count * size >= least_ring_segment_bytes * ranks) {
    ring_piece_ = {to_ + offset, static_cast<std::size_t>(count * size)};
    if (from_ != to_) std::memcpy(ring_piece_.data(), from_ + offset, ring_piece_.size());
    ring_steps_ = 2 * (ranks - 1);
    return post_ring_step(communicator);
  }
  switch (message.op) {
    case Op::AllReduce:
      return check(library.MPI_Iallreduce(from_ == to_ ? MPI_IN_PLACE : from_ + offset, to_ + offset, count, type, sum,
                                          communicator, &request_));
    case Op::AllGather:
      return check(library.MPI_Iallgather(from_, count, type, to_, count, type, communicator, &request_));
    case Op::ReduceScatter:
      return check(library.MPI_Ireduce_scatter_block(from_, to_, count / ranks, type, sum, communicator, &request_));
    case Op::FromRoot: return check(library.MPI_Ibcast(to_ + offset, count, type, peer, communicator, &request_));
    case Op::Send:
      return check(library.MPI_Isend(from_ + offset, count, type, peer, message.channel, communicator, &request_));
    case Op::Receive:
      return check(library.MPI_Irecv(to_ + offset, count, type, peer, message.channel, communicator, &request_));
    default: internal_error("{} is no exchange", info(message.op).name);
  }
}

/// At each step a rank passes on the segment that it last received. In the first round it adds its own to that.
std::span<std::byte> Operation::ring_segment(int steps_back) const {
  const int ranks = message.group->size();
  const std::int64_t index = (message.group->rank + ring_steps_ - steps_back) % ranks;
  const std::int64_t size = size_of(message.dtype);
  const auto start = [&](std::int64_t segment) { return std::ssize(ring_piece_) / size * segment / ranks * size; };
  return {ring_piece_.data() + start(index), ring_piece_.data() + start(index + 1)};
}

void Operation::post_ring_step(MPI_Comm communicator) {
  const int ranks = message.group->size();
  const int rank = message.group->rank;
  const std::span<std::byte> out = ring_segment(0);
  const std::span<std::byte> in = ring_segment(1);
  const bool adds = ring_steps_ >= ranks;
  if (copy_.size() == 0) copy_ = Buffer(segment_bytes);
  check(mpi().MPI_Irecv(adds ? copy_.data() : in.data(), static_cast<int>(in.size()), MPI_BYTE,
                        (rank + ranks - 1) % ranks, ring_tag, communicator, &request_));
  check(mpi().MPI_Isend(out.data(), static_cast<int>(out.size()), MPI_BYTE, (rank + 1) % ranks, ring_tag, communicator,
                        &ring_send_));
}

void Operation::finish_ring_step() {
  const std::span<std::byte> in = ring_segment(1);
  if (ring_steps_-- < message.group->size()) return;
  const MpiSum sum = mpi_sum(message.dtype);
  const auto count = static_cast<int>(std::ssize(in) / size_of(message.dtype));
  check(mpi().MPI_Reduce_local(copy_.data(), in.data(), count, sum.type, sum.op));
}

}  // namespace warmfuse::exec::ranks::network
