#pragma once

#include <utility>
#include <vector>

namespace warmfuse::runtime {

/// A vector that starts with the memory of an earlier one on its thread. An eager op needs several, and allocating
/// them would take as long as a small kernel does.
template <class T>
class ReusedList : public std::vector<T> {
 public:
  ReusedList() {
    std::vector<std::vector<T>>& all = spares();
    if (all.empty()) return;
    this->swap(all.back());
    all.pop_back();
  }
  ReusedList(const ReusedList&) = delete;
  ReusedList& operator=(const ReusedList&) = delete;
  ~ReusedList() {
    this->clear();
    if (this->capacity() > 0) spares().emplace_back().swap(*this);
  }

  using std::vector<T>::operator=;

 private:
  static std::vector<std::vector<T>>& spares() {
    thread_local std::vector<std::vector<T>> lists;
    return lists;
  }
};

}  // namespace warmfuse::runtime
