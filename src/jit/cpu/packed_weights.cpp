#include "jit/cpu/packed_weights.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <tuple>

#include "jit/cpu/thread_pool.h"
#include "support/arithmetic.h"
#include "support/process_mutex.h"
#include "support/settings.h"

namespace warmfuse::exec {

struct PackedCopies {
  struct Copy {
    int uses = 0;
    std::shared_ptr<const Buffer> panels;
  };
  /// The kernel that packs, and the matrix's address, strides and sizes.
  using Key = std::tuple<KernelHandle, Address, std::int64_t, std::int64_t, std::int64_t, std::int64_t>;
  std::map<Key, Copy> copies;
};

namespace cpu {
namespace {

// From here on, packing is under a twentieth of the product.
constexpr std::int64_t max_rows_to_keep_packed = 128;
// A smaller weight is packed from cache.
constexpr std::int64_t min_elements_to_keep_packed = 1 << 17;
// A weight that is trained may be used by a forward and again by a checkpoint's.
constexpr int uses_before_keeping = 3;
// A cache of keys and values that grows is seen at a new size each time.
constexpr std::size_t max_matrices_per_buffer = 256;

constinit std::atomic<std::int64_t> bytes_kept_packed = 0;

/// Null if it would pass the bound. Nothing is evicted, as a model that is too large would then never find a weight.
std::shared_ptr<Buffer> allocate_within_bound(std::int64_t bytes) {
  struct Counted {
    explicit Counted(std::int64_t size) : buffer(Buffer::unpooled(size)) { bytes_kept_packed += size; }
    ~Counted() { bytes_kept_packed -= buffer.size(); }
    Buffer buffer;
  };
  if (bytes_kept_packed + bytes > settings().packed_weights_bytes) return nullptr;
  const auto counted = std::make_shared<Counted>(bytes);
  return {counted, &counted->buffer};
}

}  // namespace

bool is_worth_keeping_packed(std::int64_t rows, std::int64_t columns, std::int64_t depth) {
  return rows <= max_rows_to_keep_packed && columns * depth >= min_elements_to_keep_packed;
}

std::shared_ptr<const Buffer> packed_weight(const Packer& packer, const Matrix& weight, std::int64_t depth,
                                            std::int64_t columns) {
  Buffer* const buffer = SteadyInputs::find(weight.address);
  if (buffer == nullptr || buffer->is_shared()) return nullptr;
  const PackedCopies::Key key{packer.code(), weight.address, weight.row_stride, weight.column_stride, depth, columns};
  std::shared_ptr<Buffer> panels;
  PackedCopies::Copy* copy = nullptr;
  {
    const std::scoped_lock lock(process_mutex(Lock::Tables));
    std::shared_ptr<PackedCopies>& packed = buffer->packed_copies();
    if (!packed) packed = std::make_shared<PackedCopies>();
    if (packed->copies.size() == max_matrices_per_buffer && !packed->copies.contains(key)) return nullptr;
    copy = &packed->copies[key];
    // While one thread packs it, the others do as they would without.
    if (copy->uses == uses_before_keeping) return copy->panels;
    if (copy->uses + 1 == uses_before_keeping) panels = allocate_within_bound(packer.bytes(depth, columns));
    if (copy->uses + 1 < uses_before_keeping || panels) ++copy->uses;
    if (!panels) return nullptr;
  }
  const std::int64_t step = 8 * packer.width();
  parallel_for(divide_up(columns, step), [&](std::int64_t task) {
    packer.pack_share(weight, depth, task * step, std::min(columns, (task + 1) * step), address_of(panels->data()));
  });
  const std::scoped_lock lock(process_mutex(Lock::Tables));
  return copy->panels = std::move(panels);
}

std::int64_t packed_weight_bytes() { return bytes_kept_packed; }

}  // namespace cpu
}  // namespace warmfuse::exec
