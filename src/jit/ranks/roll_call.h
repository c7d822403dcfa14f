#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "jit/ranks/mpi_request.h"

namespace warmfuse::exec::ranks::network {

/// Where a thread is waiting.
struct Wait {
  const Message& message;
  /// Set if the rank can enter no other collective until this one is over.
  CollectiveId blocked_in;
};

/// Finds out who is holding a job up. That need not be a rank with which this one is exchanging, since that may itself
/// be waiting. So all are asked, and those that are waiting answer. Each call needs the lock on MPI.
class RollCall {
 public:
  /// Blocks until every rank has told every other its host. Some libraries block while they make a connection, so
  /// none must be left to make when a host is lost.
  RollCall(Handle world, int rank, int ranks, const std::map<int, Communicator>& communicators);

  const std::string& host_of(int rank) const { return peers_[rank].host; }

  /// Asks all other ranks, and forgets their earlier answers.
  void ask(const Wait& wait);
  /// Answers questions, and takes in answers. Ends the job if one shows that two ranks wait for each other.
  void listen(const Wait& wait);
  /// A sentence on what the answers so far show.
  std::string verdict(const Message& waiting_in) const;
  /// Blocks until every rank has called it. It leaves no note unread, of which a library would warn as it shuts down.
  void close();

 private:
  enum class Kind : std::uint8_t { Greeting, Question, Answer, Farewell };

  struct Note {
    Kind kind = Kind::Greeting;
    /// The sender's.
    CollectiveId blocked_in = {};
    /// In an answer: that of the question, if the sender has yet to enter it.
    CollectiveId missed = {};
    /// The sender's host in a greeting, and where it is waiting in an answer.
    std::array<char, 248> text = {};
  };

  struct Peer {
    std::string host;
    // Nothing waits for a send, since one to a rank that is lost never ends. But a rank is asked again only once it
    // has answered, so each of these has arrived by the time that it is written anew.
    Note question;
    Note answer;
    bool owes_answer = false;
    bool has_left = false;
    std::optional<std::string> waiting_in;
  };

  void send(const Note& note, int rank) const;
  void send_to_all(const Note& note) const;
  bool receive(Note& note, int rank) const;
  void take(const Note& note, int rank, const Wait& wait);
  bool has_yet_to_enter(const CollectiveId& collective) const;
  std::string who(int rank) const;

  Handle world_;
  int rank_;
  const std::map<int, Communicator>& communicators_;
  std::vector<Peer> peers_;
  Note greeting_;
  const Note farewell_{.kind = Kind::Farewell};
  std::chrono::steady_clock::time_point listened_at_;
};

}  // namespace warmfuse::exec::ranks::network
