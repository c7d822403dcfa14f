// Pointing a handle at another tensor, which a capture must know of.

#include <utility>

#include "runtime/record/recorder.h"

namespace warmfuse {

void Tensor::note_reassigned() {
  if (runtime::CaptureListener* const watcher = runtime::recording().watcher) {
    watcher->note_assignment(*this);
  } else if (impl_) {
    impl_->touch();  // A capture may have reached the tensor through this handle.
  }
}

void Tensor::end_watch() {
  if (runtime::CaptureListener* const watcher = runtime::recording().watcher) watcher->forget(*this);
}

Tensor& Tensor::operator=(const Tensor& other) & {
  if (this == &other || impl_ == other.impl_) return *this;
  note_reassigned();
  impl_ = other.impl_;
  return *this;
}

Tensor& Tensor::operator=(Tensor&& other) & noexcept {
  if (impl_ == other.impl_) return *this;
  note_reassigned();
  other.note_reassigned();  // As in std::swap, where each handle is empty by the time it is assigned.
  impl_ = std::move(other.impl_);
  return *this;
}

}  // namespace warmfuse
