#include "jit/ranks/roll_call.h"

#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>

namespace warmfuse::exec::ranks::network {

RollCall::RollCall(Handle world, int rank, int ranks)
    : world_(world), rank_(rank), hosts_(static_cast<std::size_t>(ranks)) {
  Note& greeting = sent_.emplace_back(Note{.call = 0, .text = {}});
  gethostname(greeting.text.data(), greeting.text.size() - 1);
  hosts_[rank] = greeting.text.data();
  for (int distance = 1; distance < ranks; ++distance) send(greeting, (rank + distance) % ranks);
  for (int distance = 1; distance < ranks; ++distance) {
    const int other = (rank + ranks - distance) % ranks;
    Note note{};
    if (!receive(note, other)) end_job(fmt::format("it cannot reach rank {}", other));
    hosts_[other] = note.text.data();
  }
}

void RollCall::ask() {
  answers_.clear();
  const Note& question = sent_.emplace_back(Note{.call = ++call_, .text = {}});
  for (int rank = 0; rank < std::ssize(hosts_); ++rank) {
    if (rank != rank_) send(question, rank);
  }
}

// Here a failure of MPI is only an answer that does not come.

void RollCall::send(const Note& note, int rank) const {
  Handle request = 0;
  if (mpi().MPI_Isend(&note, sizeof note, mpi().byte, rank, roll_call_tag, world_, &request) == 0)
    mpi().MPI_Request_free(&request);
}

bool RollCall::receive(Note& note, int rank) const {
  return mpi().MPI_Recv(&note, sizeof note, mpi().byte, rank, roll_call_tag, world_, mpi().status_ignore) == 0;
}

/// Each rank in turn: a receive from any rank can hang in MPICH 5, even after a probe has found its message.
void RollCall::listen(const Message& waiting_in) {
  constexpr std::chrono::milliseconds interval(50);
  const auto now = std::chrono::steady_clock::now();
  if (now < listened_at_ + interval) return;
  listened_at_ = now;
  for (int rank = 0; rank < std::ssize(hosts_); ++rank) {
    Note note{};
    int found = 0;
    while (mpi().MPI_Iprobe(rank, roll_call_tag, world_, &found, mpi().status_ignore) == 0 && found != 0 &&
           receive(note, rank)) {
      if (note.text[0] == '\0') {
        Note& reply = sent_.emplace_back(Note{.call = note.call, .text = {}});
        describe(waiting_in).copy(reply.text.data(), reply.text.size() - 1);
        send(reply, rank);
      } else if (note.call == call_) {
        answers_[rank] = note.text.data();
      }
    }
  }
}

std::string RollCall::who(int rank) const { return fmt::format("rank {} on {}", rank, hosts_[rank]); }

std::string RollCall::verdict(const Message& waiting_in) const {
  constexpr std::size_t most_named = 8;
  std::vector<std::string> silent;
  for (int rank = 0; rank < std::ssize(hosts_); ++rank) {
    if (rank != rank_ && !answers_.contains(rank)) silent.push_back(who(rank));
  }
  if (silent.size() > 1 && answers_.empty())
    return fmt::format("No other rank answers: all are busy, or else {} is cut off from them", who(rank_));
  if (!silent.empty()) {
    const std::size_t count = silent.size();
    silent.resize(std::min(count, most_named));
    if (count > most_named) silent.push_back(fmt::format("{} more", count - most_named));
    return fmt::format("There is no answer from {}: {} busy, stopped or cut off", fmt::join(silent, ", "),
                       count == 1 ? "it is" : "they are");
  }
  const std::string own = describe(waiting_in);
  const auto other =
      std::ranges::find_if(answers_, [&](const auto& answer) { return !own.starts_with(answer.second); });
  if (other == answers_.end()) return "All ranks are waiting in the same";
  return fmt::format("All ranks are waiting: {} in {}", who(other->first), other->second);
}

}  // namespace warmfuse::exec::ranks::network
