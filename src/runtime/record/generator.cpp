#include "runtime/record/generator.h"

#include <pthread.h>

#include <atomic>
#include <random>
#include <utility>

#include "jit/ranks/news.h"
#include "runtime/record/modes.h"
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

struct ProcessGenerator {
  const std::uint64_t chance = seed_by_chance();
  RandomState state = {.seed = chance, .counter = 0};
  std::atomic<int> replica = 0;
  std::atomic<std::uint64_t> forks = 0;
  runtime::Tracked watched_replica{"which replica this is", [this] { return static_cast<double>(replica); }};
};

ProcessGenerator& generator() {
  static auto* const instance = new ProcessGenerator;
  return *instance;
}

constinit thread_local std::uint64_t fork_number = 0;

void number_fork() { fork_number = ++generator().forks; }

/// The parent's own numbers stay as they would have been, so a rank that forks keeps in step with the others.
void reseed_child() {
  ProcessGenerator& own = generator();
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

/// It owns nothing, as the process's generator is never destroyed.
std::shared_ptr<RandomState> process_state() { return {std::shared_ptr<void>(), &generator().state}; }

std::shared_ptr<RandomState> present_state() {
  const std::shared_ptr<RandomState>* const scoped = runtime::thread_modes.generator;
  return scoped != nullptr ? *scoped : process_state();
}

RandomState read_state(const RandomState& state) {
  runtime::forbid_replay("it reads the random generator's state");
  const std::scoped_lock lock(process_mutex(Lock::Random));
  return state;
}

void write_state(RandomState& state, const RandomState& wanted) {
  runtime::forbid_replay("it sets the random generator's state");
  const std::scoped_lock lock(process_mutex(Lock::Random));
  state = wanted;
}

void restart_state(RandomState& state, std::uint64_t seed) {
  write_state(state, {.seed = seed, .counter = 0});
  if (&state == &generator().state) runtime::set_fork_count(0);
}

}  // namespace

void manual_seed(std::uint64_t seed) { restart_state(*present_state(), seed); }
RandomState get_rng_state() { return read_state(*present_state()); }
void set_rng_state(const RandomState& state) { write_state(*present_state(), state); }

Generator::Generator(std::uint64_t seed) : state_(std::make_shared<RandomState>()) { manual_seed(seed); }

const Generator& Generator::manual_seed(std::uint64_t seed) const {
  restart_state(*state_, seed);
  return *this;
}

RandomState Generator::get_state() const { return read_state(*state_); }
void Generator::set_state(const RandomState& state) const { write_state(*state_, state); }

Generator default_generator() { return Generator(process_state()); }

GeneratorScope::GeneratorScope(const Generator& generator)
    : state_(generator.state_), previous_(std::exchange(runtime::thread_modes.generator, &state_)) {}

GeneratorScope::~GeneratorScope() { runtime::thread_modes.generator = previous_; }

runtime::KeySource::KeySource(std::uint64_t key_salt) : state(present_state()), salt(key_salt) {}

std::uint64_t runtime::KeySource::next() const {
  const std::scoped_lock lock(process_mutex(Lock::Random));
  return key_of(state->seed, ++state->counter) ^ salt;
}

void runtime::set_replica(int index) {
  const std::scoped_lock lock(process_mutex(Lock::Random));
  ProcessGenerator& own = generator();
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
