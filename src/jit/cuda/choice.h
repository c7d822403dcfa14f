#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cache/key.h"
#include "jit/cuda/gpu.h"
#include "jit/instruction.h"

// Work that can be launched in several ways, and which way has been found fastest. tuner.h finds that out.
namespace warmfuse::exec::cuda {

class LaunchWriter;

/// The way that is taken until another has been found faster.
inline constexpr std::string_view usual_way = "the usual way";
/// Work on fewer elements takes about as long as its launch, so no further kernel is compiled for it.
inline constexpr std::int64_t least_tuned_elements = std::int64_t{1} << 14;

/// Elements that the work writes, whichever way it takes. Strides are in elements.
struct Written {
  Place place;
  DType dtype = DType::Float32;
  Shape shape;
  Shape strides;
};

/// It holds no reference to the program, which is gone by the time that a core is hot.
struct Choice {
  /// For logs.
  std::string name;
  /// Equal for all work that should take the same way.
  cache::Key bucket;
  /// The names of the other ways.
  std::function<std::vector<std::string>()> rivals;
  /// Adds the launches of a way. If it cannot be taken, adds none and returns false.
  std::function<bool(LaunchWriter&, std::string_view way)> lower;
  /// The work reads none of these, so it can be done again. If there are none, it is not tuned.
  std::vector<Written> results;
  /// The dtype whose rounding sets the ways apart, if that is coarser than a result's own.
  DType precision = DType::Float64;
};

/// Sizes up to one power of two share a bucket.
void add_to_bucket(cache::Hasher& hasher, std::initializer_list<std::int64_t> sizes);

/// Whether ways are timed, and what was found earlier is used.
bool tunes();
/// From this process, or from the disk cache. These two take the GPU's lock.
std::optional<std::string> fastest_way(Gpu& gpu, const Choice& choice);
void keep_fastest_way(Gpu& gpu, const Choice& choice, const std::string& way);

}  // namespace warmfuse::exec::cuda
