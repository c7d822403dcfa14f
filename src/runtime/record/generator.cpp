#include "runtime/record/generator.h"

#include <pthread.h>

#include <atomic>
#include <random>

#include "jit/ranks/news.h"
#include "runtime/record/recorder.h"
#include "support/launch.h"
#include "support/process_mutex.h"
#include "warmfuse/random.h"

namespace warmfuse {
namespace {

/// The SplitMix64 finaliser: a bijection in which every bit affects every other. It leaves 0 alone.
std::uint64_t mix(std::uint64_t x) {
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
  return x ^ (x >> 31);
}

std::uint64_t key_of(std::uint64_t seed, std::uint64_t count) { return mix(mix(seed) + count * 0x9E3779B97F4A7C15); }

/// The ranks of a job must make one model, perhaps before they have met. So theirs comes from the job's name.
std::uint64_t seed_by_chance() {
  if (const std::string job = job_name(); !job.empty()) return cache::hash_bytes(job).low;
  std::random_device device;
  return std::uniform_int_distribution<std::uint64_t>()(device);
}

struct Generator {
  const std::uint64_t chance = seed_by_chance();
  RandomState state = {.seed = chance, .counter = 0};
  std::atomic<int> replica = 0;
  std::atomic<std::uint64_t> forks = 0;
  runtime::Tracked watched_replica{"which replica this is", [this] { return static_cast<double>(replica); }};
};

Generator& generator() {
  static auto* const instance = new Generator;
  return *instance;
}

constinit thread_local std::uint64_t fork_number = 0;

void number_fork() { fork_number = ++generator().forks; }

/// The parent's own numbers stay as they would have been, so a rank that forks keeps in step with the others.
void reseed_child() {
  Generator& own = generator();
  const std::uint64_t parent = key_of(own.state.seed, own.state.counter) ^ mix(own.replica);
  own.state = {.seed = key_of(parent, fork_number), .counter = 0};
  own.forks = 0;
}

exec::ranks::Draws present_draws() {
  const std::scoped_lock lock(process_mutex(Lock::Random));
  return {.seed = generator().state.seed, .counter = generator().state.counter};
}

[[maybe_unused]] const int generator_handlers =
    (exec::ranks::tell_draws_from(present_draws), pthread_atfork(number_fork, nullptr, reseed_child));

}  // namespace

void manual_seed(std::uint64_t seed) {
  set_rng_state({.seed = seed, .counter = 0});
  runtime::set_fork_count(0);
}

RandomState get_rng_state() {
  runtime::forbid_replay("it reads the random generator's state");
  const std::scoped_lock lock(process_mutex(Lock::Random));
  return generator().state;
}

void set_rng_state(const RandomState& state) {
  runtime::forbid_replay("it sets the random generator's state");
  const std::scoped_lock lock(process_mutex(Lock::Random));
  generator().state = state;
}

std::uint64_t runtime::next_random_key() {
  const std::scoped_lock lock(process_mutex(Lock::Random));
  RandomState& state = generator().state;
  return key_of(state.seed, ++state.counter);
}

void runtime::set_replica(int index) {
  const std::scoped_lock lock(process_mutex(Lock::Random));
  Generator& own = generator();
  if (own.state.seed == replica_seed(own.chance, 0, own.replica)) own.state.seed = replica_seed(own.chance, 0, index);
  own.replica = index;
}

int runtime::replica_index() { return generator().replica; }

std::uint64_t runtime::replica_seed(std::uint64_t seed, int from, int to) { return seed - mix(from) + mix(to); }

std::uint64_t runtime::mask_salt(int shard) {
  return mix(static_cast<std::uint64_t>(generator().watched_replica.get()) << 32 | static_cast<std::uint64_t>(shard));
}

std::uint64_t runtime::fork_count() { return generator().forks; }

void runtime::set_fork_count(std::uint64_t count) { generator().forks = count; }

}  // namespace warmfuse
