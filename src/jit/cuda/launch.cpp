#include "jit/cuda/launch.h"

#include <algorithm>
#include <limits>

#include "support/arithmetic.h"
#include "support/error.h"

namespace warmfuse::exec::cuda {

KernelLaunch::KernelLaunch(KernelHandle code, const Geometry& geometry, Words words)
    : code_(std::move(code)), geometry_(geometry), words_(std::move(words)) {
  if (geometry.blocks > std::numeric_limits<std::int32_t>::max()) {
    fail("{} needs {} blocks, which is more than a GPU can launch", name(), geometry.blocks);
  }
}

void KernelLaunch::enqueue(Frame frame, const RunContext& context) const {
  thread_local std::vector<std::int64_t> resolved;
  words_.resolve(frame, context, resolved);
  void* argument = resolved.data();
  check(driver().cuLaunchKernel(code_->as<CUfunction>(), static_cast<unsigned>(geometry_.blocks),
                                static_cast<unsigned>(geometry_.block_rows), 1,
                                static_cast<unsigned>(geometry_.threads), 1, 1,
                                static_cast<unsigned>(geometry_.shared_bytes), stream_of(context), &argument, nullptr),
        "launching a kernel");
}

Launches relay_launches(const KernelHandle& relay, std::span<const Move> moves, Place gate) {
  using codegen::cuda::relay_capacity;
  constexpr std::int64_t block_bytes = 4 * 16 * codegen::cuda::fixed_threads;
  Launches launches;
  for (std::size_t first = 0; first < moves.size(); first += relay_capacity) {
    Words words;
    words.add(gate);
    Geometry geometry{.block_rows = 0};
    for (const Move& move : moves.subspan(first, std::min<std::size_t>(relay_capacity, moves.size() - first))) {
      words.add(move.to).add(move.from).add(move.bytes);
      geometry.blocks = std::clamp<std::int64_t>(divide_up(move.bytes, block_bytes), geometry.blocks, 1024);
      ++geometry.block_rows;
    }
    words.resize(1 + 3 * relay_capacity);
    launches.push_back(std::make_unique<KernelLaunch>(relay, geometry, std::move(words)));
  }
  return launches;
}

}  // namespace warmfuse::exec::cuda
