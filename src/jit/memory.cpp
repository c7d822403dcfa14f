#include "jit/memory.h"

#include <pthread.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <new>
#include <utility>

#include "jit/backend.h"
#include "jit/guarded_block.h"
#include "jit/page_heap.h"
#include "jit/size_class.h"
#include "support/arithmetic.h"
#include "support/error.h"

namespace warmfuse::exec {
namespace {

// AddressSanitizer sees a stray access only in a block of the exact size that came from malloc and is not reused.
#ifdef __SANITIZE_ADDRESS__
constexpr bool pooled = false;
#elif defined(__has_feature)
constexpr bool pooled = !__has_feature(address_sanitizer);
#else
constexpr bool pooled = true;
#endif

constexpr std::int64_t alignment = 64;
constexpr std::int64_t max_bytes = std::int64_t{1} << 46;
// The page heap spends a page on each block, which is too much for smaller ones.
constexpr std::int64_t min_paged_bytes = std::int64_t{64} << 10;

void check_size(std::int64_t bytes) {
  if (bytes < 0 || bytes > max_bytes) fail("out of memory: cannot allocate {} bytes", bytes);
}

std::int64_t capacity_for(std::int64_t bytes) {
  return pooled ? class_of(bytes).bytes : std::max<std::int64_t>(bytes, 1);
}

class Pool {
 public:
  /// A block for a Buffer: an idle one if its class has any.
  std::byte* acquire(std::int64_t bytes) {
    Shelf& shelf = shelves_[class_of(bytes).index];
    shelf.last_use = ++clock_;
    return shelf.top != nullptr ? pop(shelf) : allocate(bytes);
  }

  void recycle(std::byte* block, std::int64_t bytes) {
    const std::int64_t capacity = capacity_for(bytes);
    if (!pooled) {
      deallocate(block, capacity);
      return;
    }
    Shelf& shelf = shelves_[class_of(bytes).index];
    shelf = {.top = new (block) IdleBlock{shelf.top}, .capacity = capacity, .last_use = ++clock_};
    usage_.in_use -= capacity;
    usage_.idle += capacity;
  }

  /// A new block. Only this evicts, so a loop that has settled keeps all its blocks and never faults a page.
  std::byte* allocate(std::int64_t bytes) {
    const std::int64_t capacity = capacity_for(bytes);
    const std::int64_t in_use = usage_.in_use + capacity;
    evict_down_to(idle_allowance(in_use, peak_));
    std::byte* block = from_system(capacity);
    if (block == nullptr) {
      evict_down_to(0);
      block = from_system(capacity);
    }
    if (block == nullptr) fail("out of memory: cannot allocate {} bytes with {} in use", bytes, usage_.in_use);
    count_use(capacity);
    return block;
  }

  void deallocate(std::byte* block, std::int64_t capacity) {
    usage_.in_use -= capacity;
    to_system(block, capacity);
  }

  void release_idle() {
    evict_down_to(0);
    peak_ = usage_.in_use;
  }

  MemoryUsage usage() const { return usage_; }

 private:
  struct IdleBlock {
    IdleBlock* next;
  };

  /// The idle blocks of one class. The last in is the first out, being the likeliest to be in cache.
  struct Shelf {
    IdleBlock* top = nullptr;
    std::int64_t capacity = 0;
    std::uint64_t last_use = 0;
  };

  static bool is_paged(std::int64_t capacity) { return pooled && capacity >= min_paged_bytes; }

  static std::byte* unlink_top(Shelf& shelf) {
    return reinterpret_cast<std::byte*>(std::exchange(shelf.top, shelf.top->next));
  }

  std::byte* pop(Shelf& shelf) {
    usage_.idle -= shelf.capacity;
    count_use(shelf.capacity);
    return unlink_top(shelf);
  }

  void count_use(std::int64_t capacity) {
    usage_.in_use += capacity;
    peak_ = std::max(peak_, usage_.in_use);
  }

  /// Gives up blocks of the classes that have gone unused the longest.
  void evict_down_to(std::int64_t idle) {
    while (usage_.idle > idle) {
      Shelf& shelf = *std::ranges::min_element(
          shelves_, {}, [](const Shelf& each) { return std::pair(each.top == nullptr, each.last_use); });
      while (shelf.top != nullptr && usage_.idle > idle) {
        usage_.idle -= shelf.capacity;
        to_system(unlink_top(shelf), shelf.capacity);
      }
    }
  }

  std::byte* from_system(std::int64_t capacity) {
    if (is_paged(capacity)) return pages_.allocate(capacity);
    void* block = nullptr;
    return posix_memalign(&block, alignment, capacity) == 0 ? static_cast<std::byte*>(block) : nullptr;
  }

  void to_system(std::byte* block, std::int64_t capacity) {
    if (is_paged(capacity)) {
      pages_.deallocate(block, capacity);
    } else {
      std::free(block);
    }
  }

  std::array<Shelf, class_of(max_bytes).index + 1> shelves_;
  PageHeap pages_;
  MemoryUsage usage_;
  std::int64_t peak_ = 0;
  std::uint64_t clock_ = 0;
};

// Neither has a destructor, so buffers in statics and thread-locals may be freed at any time.
constinit pthread_mutex_t pool_mutex = PTHREAD_MUTEX_INITIALIZER;
constinit Pool* the_pool = nullptr;

constinit thread_local Scratch* newest_scratch = nullptr;

void lock_pool() { pthread_mutex_lock(&pool_mutex); }
void unlock_pool() { pthread_mutex_unlock(&pool_mutex); }

// Holding the lock across a fork gives the child a pool that no thread was halfway through changing. The first
// handler to be registered locks last, which is the right order: other locks are held while allocating.
[[gnu::constructor(101)]] void register_fork_handlers() { pthread_atfork(lock_pool, unlock_pool, unlock_pool); }

/// `LockedPool()->f()` calls `f` on the process's pool, under its lock.
class LockedPool {
 public:
  LockedPool() { lock_pool(); }
  LockedPool(const LockedPool&) = delete;
  LockedPool& operator=(const LockedPool&) = delete;
  ~LockedPool() { unlock_pool(); }

  Pool* operator->() const {
    if (the_pool == nullptr) the_pool = new Pool;
    return the_pool;
  }
};

}  // namespace

Buffer::Buffer(std::int64_t bytes, Device device) : size_(bytes), device_(device) {
  check_size(bytes);
  data_ = backend_of(device).allocate(bytes);
}

Buffer::Buffer(std::byte* data, std::int64_t bytes, std::shared_ptr<const void> owner, Device device)
    : data_(data), size_(bytes), device_(device), sharing_(Sharing::Borrowed), owner_(std::move(owner), data) {}

Buffer Buffer::unpooled(std::int64_t bytes) {
  Buffer buffer(bytes);
  buffer.is_pooled_ = false;
  return buffer;
}

Buffer::Buffer(Buffer&& other) noexcept
    : data_(std::exchange(other.data_, nullptr)),
      size_(std::exchange(other.size_, 0)),
      origin_(other.origin_),
      device_(other.device_),
      sharing_(other.sharing_),
      is_pooled_(other.is_pooled_),
      owner_(std::move(other.owner_)),
      is_abandoned_(std::move(other.is_abandoned_)),
      packed_copies_(std::move(other.packed_copies_)) {}

Buffer& Buffer::operator=(Buffer&& other) noexcept {
  Buffer taken(std::move(other));
  std::swap(data_, taken.data_);
  std::swap(size_, taken.size_);
  std::swap(origin_, taken.origin_);
  std::swap(device_, taken.device_);
  std::swap(sharing_, taken.sharing_);
  std::swap(is_pooled_, taken.is_pooled_);
  std::swap(owner_, taken.owner_);
  std::swap(is_abandoned_, taken.is_abandoned_);
  std::swap(packed_copies_, taken.packed_copies_);
  return *this;
}

Buffer::~Buffer() {
  if (data_ == nullptr || owner_) return;
  if (is_pooled_) {
    backend_of(device_).deallocate(data_, size_);
  } else {
    LockedPool()->deallocate(data_, capacity_for(size_));
  }
}

void Buffer::copy_from(const Buffer& source, std::int64_t from, std::int64_t to, std::int64_t bytes) {
  if (bytes == 0) return;
  note_write();
  if (source.device_ == device_) {
    backend_of(device_).copy(data_ + to, source.data_ + from, bytes);
    origin_ = source.origin_;
  } else if (device_.is_cpu()) {
    backend_of(source.device_).download(data_ + to, source.data_ + from, bytes);
  } else if (source.device_.is_cpu()) {
    backend_of(device_).upload(data_ + to, source.data_ + from, bytes);
  } else {
    Buffer on_host(bytes);
    on_host.copy_from(source, from, 0, bytes);
    copy_from(on_host, 0, to, bytes);
  }
}

std::shared_ptr<const void> Buffer::keep_alive() {
  if (!owner_) {
    auto owner = std::make_shared<Buffer>();
    owner->data_ = data_;
    owner->size_ = size_;
    owner->device_ = device_;
    owner->is_pooled_ = is_pooled_;
    owner_ = std::move(owner);
  }
  return owner_;
}

void Buffer::zero() {
  note_write();
  backend_of(device_).zero(data_, size_);
}

bool Buffer::is_void() const { return origin_ != 0 && backend_of(device_).is_void(origin_); }

Scratch::Scratch() : older_(std::exchange(newest_scratch, this)) {}

Scratch::~Scratch() {
  release();
  Scratch** link = &newest_scratch;
  while (*link != this) link = &(*link)->older_;
  *link = older_;
}

void Scratch::release_all() noexcept {
  for (Scratch* scratch = newest_scratch; scratch != nullptr; scratch = scratch->older_) scratch->release();
}

void Scratch::release() noexcept {
  if (capacity_ != 0) LockedPool()->deallocate(data_, std::exchange(capacity_, 0));
  guarded_ = nullptr;
  data_ = nullptr;
}

void Scratch::grow(std::int64_t bytes) {
  check_size(bytes);
  if (const std::optional<GuardedEnd> end = settings().guard_pages) {
    const std::int64_t size = round_up(bytes, alignment);
    if (!guarded_ || std::cmp_not_equal(guarded_->size(), size)) guarded_ = std::make_unique<GuardedBlock>(size, *end);
    data_ = guarded_->data();
    return;
  }
  release();
  data_ = LockedPool()->allocate(bytes);
  capacity_ = capacity_for(bytes);
}

std::byte* acquire_block(std::int64_t bytes) { return LockedPool()->acquire(bytes); }

void recycle_block(std::byte* block, std::int64_t bytes) { LockedPool()->recycle(block, bytes); }

MemoryUsage memory_usage() { return LockedPool()->usage(); }

void release_idle_memory() { LockedPool()->release_idle(); }

}  // namespace warmfuse::exec
