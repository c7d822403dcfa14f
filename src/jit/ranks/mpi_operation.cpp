#include "jit/ranks/mpi_operation.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "support/error.h"

namespace warmfuse::exec::ranks::network {
namespace {

using ir::Op;

// Of a broadcast or a send. Each piece costs a handshake, and shows a waiter that the transfer is getting on.
constexpr std::int64_t piece_bytes = std::int64_t{1} << 23;

}  // namespace

Operation::Operation(Message what, const std::byte* from, std::byte* to)
    : message(std::move(what)), from_(from), to_(to) {
  // A rank that has finished is not waiting for a straggler.
  if (trace::enabled() && message.signature != exit_signature) asked_at_ = trace::now();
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

void Operation::note_waiter() {
  if (asked_at_ != 0) awaited_at_ = trace::now();
}

bool Operation::advance(const Communicator& communicator) {
  bool moved = !std::exchange(begun_, true);
  if (moved) begin(communicator);
  for (;; moved = true) {
    if (!request_.is_finished()) return moved;
    if (!std::exchange(met_, true)) {
      if (asked_at_ != 0) met_at_ = trace::now();
      compare_signatures();
      if (!message.is_transfer()) take_news();
      if (Ring::suits(message)) ring_.emplace(message, communicator, from_, to_);
    }
    if (ring_ || posted_ == message.bytes()) break;
    post_piece(communicator.handle);
  }
  if (ring_) {
    moved = ring_->advance() || moved;
    if (!ring_->is_done()) return moved;
    ring_.reset();  // Its scratch memory serves the next.
  }
  if (asked_at_ != 0) add_to_trace(communicator);
  done_.store(true, std::memory_order_release);
  return true;
}

void Operation::enter_lane(Communicator& communicator) {
  if (message.is_transfer()) return;
  id_ = {.group = communicator.name, .number = ++communicator.collectives};
  constexpr int size = sizeof(Signature);
  others_.resize(message.group->members.size());
  request_.post(mpi().MPI_Iallgather, &own_, size, mpi().byte, others_.data(), size, mpi().byte,
                communicator.for_signatures);
}

void Operation::begin(const Communicator& communicator) {
  if (asked_at_ != 0) begun_at_ = trace::now();
  if (message.op == Op::Send) {
    request_.send(std::as_bytes(std::span(&own_, 1)), message.peer, message.channel, communicator.handle);
  } else if (message.op == Op::Receive) {
    others_.resize(1);
    request_.receive(std::as_writable_bytes(std::span(others_)), message.peer, message.channel, communicator.handle);
  }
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

/// What is too large for one piece of a sum or a gather goes round the ring.
void Operation::post_piece(Handle communicator) {
  const Mpi& library = mpi();
  const auto [type, sum] = mpi_sum(message.dtype);
  const bool is_cut = message.is_transfer() || message.op == Op::FromRoot;
  const std::int64_t bytes = is_cut ? std::min(message.bytes() - posted_, piece_bytes) : message.bytes();
  const std::int64_t offset = std::exchange(posted_, posted_ + bytes);
  const auto size = static_cast<std::size_t>(bytes);
  const auto count = static_cast<int>(bytes / size_of(message.dtype));
  switch (message.op) {
    case Op::AllReduce:
      return request_.post(library.MPI_Iallreduce, from_ == to_ ? library.in_place : from_, to_, count, type, sum,
                           communicator);
    case Op::AllGather: {
      const bool in_place = from_ == to_ + message.group->rank * bytes;
      return request_.post(library.MPI_Iallgather, in_place ? library.in_place : from_, count, type, to_, count, type,
                           communicator);
    }
    case Op::ReduceScatter:
      return request_.post(library.MPI_Ireduce_scatter_block, from_, to_, count / message.group->size(), type, sum,
                           communicator);
    case Op::FromRoot: return request_.post(library.MPI_Ibcast, to_ + offset, count, type, message.peer, communicator);
    case Op::Send: return request_.send({from_ + offset, size}, message.peer, message.channel, communicator);
    case Op::Receive: return request_.receive({to_ + offset, size}, message.peer, message.channel, communicator);
    default: internal_error("{} is no exchange", info(message.op).name);
  }
}

/// On a track for each series of exchanges that follow one another. `warmfuse profile` matches the ranks' collectives
/// by group and number. The moments are in nanoseconds from the span's start.
void Operation::add_to_trace(const Communicator& communicator) const {
  const trace::Time end = trace::now();
  trace::Args args;
  args.add("bytes", message.bytes()).add("asked", asked_at_ - begun_at_).add("met", met_at_ - begun_at_);
  if (const trace::Time awaited = awaited_at_; awaited != 0) args.add("awaited", awaited - begun_at_);
  const std::string group = fmt::to_string(fmt::join(communicator.name, "."));
  std::string track = "exchanges of group " + group;
  if (message.is_transfer()) {
    const char* const direction = message.op == Op::Send ? "to" : "from";
    const int peer = message.group->members[message.peer];
    track += fmt::format(" {} rank {}, channel {}", direction, peer, message.channel);
    args.add(direction, peer);
  } else {
    args.add("group", group).add("ranks", message.group->size()).add("number", id_.number);
  }
  trace::complete(trace::track(track), trace::Category::Transfer, message.signature, begun_at_, end - begun_at_, args);
}

}  // namespace warmfuse::exec::ranks::network
