#include "runtime/recorder.h"
#include "support/process_mutex.h"
#include "warmfuse/random.h"

namespace warmfuse {
namespace {

constinit RandomState generator;

/// The SplitMix64 finaliser: a bijection in which every bit affects every other.
std::uint64_t mix(std::uint64_t x) {
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
  return x ^ (x >> 31);
}

}  // namespace

void manual_seed(std::uint64_t seed) { set_rng_state({.seed = seed, .counter = 0}); }

RandomState get_rng_state() {
  runtime::forbid_replay("it reads the random generator's state");
  const std::scoped_lock lock(process_mutex(Lock::Random));
  return generator;
}

void set_rng_state(const RandomState& state) {
  runtime::forbid_replay("it sets the random generator's state");
  const std::scoped_lock lock(process_mutex(Lock::Random));
  generator = state;
}

std::uint64_t runtime::next_random_key() {
  const std::scoped_lock lock(process_mutex(Lock::Random));
  return mix(mix(generator.seed) + ++generator.counter * 0x9E3779B97F4A7C15);
}

}  // namespace warmfuse
