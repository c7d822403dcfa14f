#include "runtime/io/team.h"

#include <algorithm>
#include <system_error>
#include <utility>

#include "jit/ranks/message.h"
#include "support/error.h"
#include "support/settings.h"

namespace warmfuse::checkpoints {
namespace {

void transfer(ir::Op op, int peer, std::span<std::byte> bytes) {
  exec::ranks::exchange_bytes({.group = &exec::ranks::world(),
                               .op = op,
                               .peer = peer,
                               .signature = "part of save_checkpoint",
                               .channel = exec::ranks::checkpoint_channel},
                              bytes);
}

}  // namespace

Team::Team(std::vector<int> ranks)
    : ranks_(std::move(ranks)),
      own_(static_cast<int>(std::ranges::find(ranks_, settings().rank.value_or(0)) - ranks_.begin())) {}

void Team::send(int member, std::span<std::byte> bytes) const { transfer(ir::Op::Send, ranks_[member], bytes); }

void Team::receive(int member, std::span<std::byte> bytes) const { transfer(ir::Op::Receive, ranks_[member], bytes); }

void Team::send_text(int member, std::string text) const {
  std::size_t length = text.size();
  send(member, std::as_writable_bytes(std::span(&length, 1)));
  if (length > 0) send(member, std::as_writable_bytes(std::span(text)));
}

std::string Team::receive_text(int member) const {
  std::size_t length = 0;
  receive(member, std::as_writable_bytes(std::span(&length, 1)));
  std::string text(length, '\0');
  if (length > 0) receive(member, std::as_writable_bytes(std::span(text)));
  return text;
}

std::string Team::first_text(std::string own) const {
  if (own_ != 0) {
    send_text(0, std::move(own));
    return receive_text(0);
  }
  for (int member = 1; member < size(); ++member) {
    std::string theirs = receive_text(member);
    if (own.empty()) own = std::move(theirs);
  }
  for (int member = 1; member < size(); ++member) send_text(member, own);
  return own;
}

std::string Team::failure_of(FunctionRef<void()> action) const {
  std::string failure;
  try {
    action();
  } catch (const std::system_error& error) {
    failure = error.code().message();
  } catch (const std::bad_alloc&) {
    failure = "out of memory";
  } catch (const std::exception& error) {
    failure = error.what();
  }
  if (!failure.empty() && size() > 1) failure = fmt::format("on rank {}: {}", ranks_[own_], failure);
  return first_text(std::move(failure));
}

void Team::together(FunctionRef<void()> action) const {
  if (const std::string failure = failure_of(action); !failure.empty()) throw_error(failure);
}

}  // namespace warmfuse::checkpoints
