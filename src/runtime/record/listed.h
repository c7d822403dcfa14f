#pragma once

#include <memory>
#include <utility>

#include "runtime/record/recorder.h"

// A recording lists its results by weak pointers, each of which would keep the memory of a dead temporary. That is
// better used for the next while it is in cache. So these clear their own entries, if they die on the recording's
// thread. Should the list have started again since, clearing another dead entry does no harm.
namespace warmfuse::runtime {

template <class T>
void clear_if_dead(std::weak_ptr<T>& entry) {
  if (entry.expired()) entry.reset();
}

struct ListedStorage : Storage {
  ~ListedStorage() {
    if (is_pending() && recording == thread_recording && position < recording->written.size())
      clear_if_dead(recording->written[position]);
  }
  std::size_t position = 0;
};

struct ListedImpl : TensorImpl {
  ~ListedImpl() {
    if (recording != nullptr && recording == thread_recording && position < recording->histories.size())
      clear_if_dead(recording->histories[position].tensor);
  }
  std::size_t position = 0;
};

/// For the next entry of `written`.
inline StoragePtr make_listed_storage(const Recording& r) {
  auto storage = std::make_shared_for_overwrite<ListedStorage>();
  storage->position = r.written.size();
  return storage;
}

/// For the next entry of `histories`, if it gets one.
inline TensorPtr make_listed_impl(const Recording& r, StoragePtr storage, View view = {}) {
  auto impl = make_impl<ListedImpl>(std::move(storage), std::move(view));
  impl->position = r.histories.size();
  return impl;
}

}  // namespace warmfuse::runtime
