#include "jit/ranks/roll_call.h"

#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

namespace warmfuse::exec::ranks::network {

RollCall::RollCall(Handle world, int rank, int ranks, const std::map<int, Communicator>& communicators)
    : world_(world), rank_(rank), communicators_(communicators), peers_(static_cast<std::size_t>(ranks)) {
  gethostname(greeting_.text.data(), greeting_.text.size() - 1);
  peers_[rank].host = greeting_.text.data();
  send_to_all(greeting_);
  for (int distance = 1; distance < ranks; ++distance) {
    const int other = (rank + ranks - distance) % ranks;
    Note note;
    if (!receive(note, other)) end_job(fmt::format("it cannot reach rank {}", other));
    peers_[other].host = note.text.data();
  }
}

void RollCall::ask(const Wait& wait) {
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    Peer& peer = peers_[rank];
    peer.waiting_in.reset();
    if (rank == rank_ || std::exchange(peer.owes_answer, true)) continue;
    peer.question = {.kind = Kind::Question, .blocked_in = wait.blocked_in};
    send(peer.question, rank);
  }
}

void RollCall::close() {
  send_to_all(farewell_);
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    if (rank == rank_ || peers_[rank].has_left) continue;
    for (Note note; receive(note, rank) && note.kind != Kind::Farewell;) {
    }
  }
}

// Here a failure of MPI is only an answer that does not come.

void RollCall::send(const Note& note, int rank) const {
  Handle request = 0;
  if (mpi().MPI_Isend(&note, sizeof note, mpi().byte, rank, roll_call_tag, world_, &request) == 0)
    mpi().MPI_Request_free(&request);
}

void RollCall::send_to_all(const Note& note) const {
  const auto ranks = static_cast<int>(peers_.size());
  for (int distance = 1; distance < ranks; ++distance) send(note, (rank_ + distance) % ranks);
}

bool RollCall::receive(Note& note, int rank) const {
  return mpi().MPI_Recv(&note, sizeof note, mpi().byte, rank, roll_call_tag, world_, mpi().status_ignore) == 0;
}

/// Each rank in turn: a receive from any rank can hang in MPICH 5, even after a probe has found its message.
void RollCall::listen(const Wait& wait) {
  constexpr std::chrono::milliseconds interval(50);
  const auto now = std::chrono::steady_clock::now();
  if (now < listened_at_ + interval) return;
  listened_at_ = now;
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    Note note;
    int found = 0;
    while (mpi().MPI_Iprobe(rank, roll_call_tag, world_, &found, mpi().status_ignore) == 0 && found != 0 &&
           receive(note, rank)) {
      take(note, rank, wait);
    }
  }
}

void RollCall::take(const Note& note, int rank, const Wait& wait) {
  Peer& peer = peers_[rank];
  switch (note.kind) {
    case Kind::Greeting: return;
    case Kind::Farewell: peer.has_left = true; return;
    case Kind::Question:
      peer.answer = {.kind = Kind::Answer,
                     .blocked_in = wait.blocked_in,
                     .missed = has_yet_to_enter(note.blocked_in) ? note.blocked_in : CollectiveId()};
      describe(wait.message).copy(peer.answer.text.data(), peer.answer.text.size() - 1);
      return send(peer.answer, rank);
    case Kind::Answer: break;
  }
  peer.owes_answer = false;
  peer.waiting_in = note.text.data();
  // However old the answer is, neither rank can have got on since.
  if (wait.blocked_in.number != 0 && note.missed == wait.blocked_in && has_yet_to_enter(note.blocked_in)) {
    end_job(fmt::format(
        "two ranks wait for each other: this one in {}, and {} in {}. All ranks of a group must call its collectives, "
        "and read its sharded tensors, in one order",
        describe(wait.message), who(rank), *peer.waiting_in));
  }
}

bool RollCall::has_yet_to_enter(const CollectiveId& collective) const {
  return std::ranges::any_of(communicators_, [&](const auto& each) {
    return each.second.name == collective.group && each.second.collectives < collective.number;
  });
}

std::string RollCall::who(int rank) const { return fmt::format("rank {} on {}", rank, host_of(rank)); }

std::string RollCall::verdict(const Message& waiting_in) const {
  constexpr std::size_t most_named = 8;
  std::vector<std::string> silent;
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    if (rank != rank_ && !peers_[rank].waiting_in) silent.push_back(who(rank));
  }
  if (silent.size() > 1 && silent.size() + 1 == peers_.size())
    return fmt::format("No other rank answers: all are busy, or else {} is cut off from them", who(rank_));
  if (!silent.empty()) {
    const std::size_t count = silent.size();
    silent.resize(std::min(count, most_named));
    if (count > most_named) silent.push_back(fmt::format("{} more", count - most_named));
    return fmt::format("There is no answer from {}: {} busy, stopped or cut off", fmt::join(silent, ", "),
                       count == 1 ? "it is" : "they are");
  }
  const std::string own = describe(waiting_in);
  const auto other = std::ranges::find_if(
      peers_, [&](const Peer& peer) { return peer.waiting_in && !own.starts_with(*peer.waiting_in); });
  if (other == peers_.end()) return "All ranks are waiting in the same";
  return fmt::format("All ranks are waiting: {} in {}", who(static_cast<int>(other - peers_.begin())),
                     *other->waiting_in);
}

}  // namespace warmfuse::exec::ranks::network
