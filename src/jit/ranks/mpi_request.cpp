#include "jit/ranks/mpi_request.h"

#include <fmt/format.h>

namespace warmfuse::exec::ranks::network {

void check_mpi(int result, std::string_view doing) {
  if (result == 0) return;
  std::array<char, 1024> text{};  // More than either library's limit.
  int length = 0;
  mpi().MPI_Error_string(result, text.data(), &length);
  end_job(fmt::format("MPI failed in {}: {}", doing, text.data()));
}

void Request::send(std::span<const std::byte> bytes, int peer, int tag, Handle communicator) {
  peer_ = peer;
  post(mpi().MPI_Isend, bytes.data(), static_cast<int>(bytes.size()), mpi().byte, peer, tag, communicator);
}

void Request::receive(std::span<std::byte> bytes, int peer, int tag, Handle communicator) {
  peer_ = peer;
  post(mpi().MPI_Irecv, bytes.data(), static_cast<int>(bytes.size()), mpi().byte, peer, tag, communicator);
}

bool Request::is_finished() {
  if (!is_active_) return true;
  int finished = 0;
  check(mpi().MPI_Test(&handle_, &finished, mpi().status_ignore));
  is_active_ = finished == 0;
  return !is_active_;
}

void Request::check(int result) const {
  if (result == 0) return;
  const bool adds_peer = peer_ >= 0 && !message_->is_transfer();
  check_mpi(result, describe(*message_) +
                        (adds_peer ? fmt::format(", on the link to rank {}", message_->group->members[peer_]) : ""));
}

}  // namespace warmfuse::exec::ranks::network
