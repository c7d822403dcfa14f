#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "warmfuse/nn/module.h"
#include "warmfuse/ops/collective.h"

namespace warmfuse::runtime {
class Reducer;
}

namespace warmfuse::distributed {

/// How gradients of one dtype are grouped. Those of a layer, which is a name up to its last dot, stay together.
enum class Grouping : std::uint8_t {
  PerLayer,
  Single,
  BySize,  ///< A group takes layers until it reaches a limit.
};

struct CoalesceOptions {
  Grouping mode = Grouping::BySize;
  std::int64_t size_limit = std::int64_t{25} << 20;  ///< In bytes.
  std::optional<std::int64_t> count_limit = {};
};

/// Gradients that share a flat buffer, and so one all-reduce.
struct GradientGroup {
  DType dtype = DType::Float32;
  std::vector<std::string> names = {};
  /// In bytes, each a multiple of 256. What lies between the members is zero.
  std::vector<std::int64_t> offsets = {};
  std::int64_t bytes = 0;
};

/// Groups the gradients of `parameters`, which come in the order in which the backward finishes them.
std::vector<GradientGroup> coalesce_gradients(const NamedTensors& parameters, const CoalesceOptions& options = {});

struct DataParallelOptions {
  ProcessGroup group = {};
  CoalesceOptions coalesce = {};
};

/// While it lives, every `backward()` ends with the model's gradients averaged over the ranks. So all ranks must call
/// `backward()` equally often, but each may use other shapes, branches and parameters.
class DataParallel {
 public:
  /// Copies rank 0's parameters and buffers to the others. Every rank must call it.
  explicit DataParallel(const nn::Module& model, const DataParallelOptions& options = {});
  DataParallel(const DataParallel&) = delete;
  DataParallel& operator=(const DataParallel&) = delete;
  ~DataParallel();

  /// Until the end of the scope, gradients only accumulate on each rank. The next exchange takes their sum.
  class [[nodiscard]] NoSync {
   public:
    explicit NoSync(const DataParallel& parallel);
    NoSync(const NoSync&) = delete;
    NoSync& operator=(const NoSync&) = delete;
    ~NoSync();

   private:
    std::shared_ptr<runtime::Reducer> reducer_;
  };
  NoSync no_sync() const { return NoSync(*this); }

  /// Rank 0 fixes them in the first exchange; before that there are none.
  const std::vector<GradientGroup>& groups() const;

 private:
  std::shared_ptr<runtime::Reducer> reducer_;
};

}  // namespace warmfuse::distributed
