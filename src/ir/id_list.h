#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <utility>
#include <vector>

namespace warmfuse::ir {

/// A node's index in its program, and so the value that it computes.
using Id = std::int32_t;
inline constexpr Id no_id = -1;

/// A node's operands. Nearly all nodes have three at most, which take no allocation: one for each node was a fifth of
/// the time to record.
class IdList {
 public:
  IdList() = default;
  IdList(std::initializer_list<Id> ids) : IdList(std::span(ids.begin(), ids.size())) {}
  IdList(const std::vector<Id>& ids) : IdList(std::span(ids)) {}
  explicit IdList(std::span<const Id> ids) {
    for (const Id id : ids) push_back(id);
  }
  IdList(const IdList& other) : IdList(std::span(other.begin(), other.end())) {}
  IdList(IdList&& other) noexcept : many_(std::exchange(other.many_, nullptr)), size_(std::exchange(other.size_, 0)) {
    // One at a time, as they have mostly just been stored so: a wider load would wait for those stores.
    if (size_ > 0) few_[0] = other.few_[0];
    if (size_ > 1) few_[1] = other.few_[1];
    if (size_ > 2) few_[2] = other.few_[2];
  }
  IdList& operator=(IdList other) noexcept {
    std::swap(many_, other.many_);
    few_ = other.few_;
    size_ = other.size_;
    return *this;
  }
  ~IdList() { delete many_; }

  std::size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  Id* begin() { return many_ != nullptr ? many_->data() : few_.data(); }
  Id* end() { return begin() + size_; }
  const Id* begin() const { return many_ != nullptr ? many_->data() : few_.data(); }
  const Id* end() const { return begin() + size_; }
  Id& operator[](std::size_t index) { return begin()[index]; }
  const Id& operator[](std::size_t index) const { return begin()[index]; }
  Id front() const { return *begin(); }
  Id back() const { return begin()[size_ - 1]; }

  void push_back(Id id) {
    if (size_ == few_.size() && many_ == nullptr) many_ = new std::vector<Id>(few_.begin(), few_.end());
    if (many_ != nullptr) {
      many_->push_back(id);
    } else {
      few_[size_] = id;
    }
    ++size_;
  }

  friend bool operator==(const IdList& a, const IdList& b) { return std::ranges::equal(a, b); }

 private:
  std::vector<Id>* many_ = nullptr;
  std::array<Id, 3> few_ = {};
  std::uint32_t size_ = 0;
};

}  // namespace warmfuse::ir
