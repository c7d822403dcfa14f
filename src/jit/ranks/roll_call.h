#pragma once

#include <array>
#include <chrono>
#include <deque>
#include <map>
#include <string>
#include <vector>

#include "jit/ranks/mpi_request.h"

namespace warmfuse::exec::ranks::network {

/// Finds out who is holding a job up. That need not be a rank with which this one is exchanging, since that may itself
/// be waiting. So all are asked, and those that are waiting answer. Each call needs the lock on MPI.
class RollCall {
 public:
  /// Blocks until every rank has told every other its host. Some libraries block while they make a connection, so
  /// none must be left to make when a host is lost.
  RollCall(Handle world, int rank, int ranks);

  const std::string& host_of(int rank) const { return hosts_[rank]; }

  /// Asks all other ranks, and forgets their earlier answers.
  void ask();
  /// Answers questions, and takes in answers.
  void listen(const Message& waiting_in);
  /// A sentence on what the answers so far show.
  std::string verdict(const Message& waiting_in) const;

 private:
  struct Note {
    /// Counts the asking rank's calls.
    int call;
    /// The sender's host in a greeting, where it is waiting in an answer, and nothing in a question.
    std::array<char, 248> text;
  };

  void send(const Note& note, int rank) const;
  bool receive(Note& note, int rank) const;
  std::string who(int rank) const;

  Handle world_;
  int rank_;
  std::vector<std::string> hosts_;
  int call_ = 0;
  std::chrono::steady_clock::time_point listened_at_;
  std::map<int, std::string> answers_;
  /// Kept, since a send to a rank that is lost never ends.
  std::deque<Note> sent_;
};

}  // namespace warmfuse::exec::ranks::network
