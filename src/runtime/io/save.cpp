// Saves checkpoints, at once or beside training.

#include <unistd.h>

#include <array>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <future>
#include <set>
#include <thread>
#include <utility>

#include "jit/ranks/network.h"
#include "runtime/io/format.h"
#include "runtime/io/generators.h"
#include "runtime/io/named_state.h"
#include "runtime/io/safetensors.h"
#include "runtime/io/writer.h"
#include "support/error.h"
#include "support/process_mutex.h"
#include "support/settings.h"
#include "warmfuse/autograd.h"
#include "warmfuse/checkpoint.h"

namespace warmfuse {
namespace checkpoints {
namespace {

using safetensors::Metadata;

/// Returns the team, and its `Save::writers`.
std::pair<Team, std::vector<int>> form_team(const std::filesystem::path& path, const Groups& groups) {
  std::array<char, HOST_NAME_MAX + 1> host{};
  gethostname(host.data(), host.size() - 1);
  const Entries own = {{fmt::format("{:010}", settings().rank.value_or(0)), host.data() + (':' + path.string())}};
  std::vector<int> ranks;
  std::vector<int> writers;
  std::set<std::string> places;
  for (const auto& [rank, place] : merge_entries(groups, own)) {
    if (places.insert(place).second) writers.push_back(static_cast<int>(ranks.size()));
    ranks.push_back(std::stoi(rank));
  }
  return {Team(std::move(ranks)), std::move(writers)};
}

Save prepare_save(const std::filesystem::path& path, const nn::Module& model, const optim::Optimizer& optimizer,
                  Metadata metadata, const GradScaler& scaler) {
  for (const auto& [key, value] : metadata) {
    if (key.starts_with(reserved_prefix)) fail("the key '{}' is reserved", key);
  }
  const GradMode guard = no_grad();
  const NamedTensors tensors = named_tensors(model, &optimizer);
  const Groups groups = saving_groups(tensors);
  const auto [team, writers] = form_team(absolute(path), groups);
  for (const auto& [name, value] : scaler.state_dict())
    metadata[fmt::format("{}{}", scaler_prefix, name)] = fmt::to_string(value);
  metadata.merge(describe_generators(groups, shard_groups(tensors)));
  Parts parts;
  for (const auto& [name, tensor] : tensors) parts.emplace(name, Part{.value = tensor, .parameter = tensor});
  add_optimizer(parts, tensors, optimizer, groups);
  return {.path = absolute(path),
          .metadata = std::move(metadata),
          .team = team,
          .writers = writers,
          .contents = Contents(std::move(parts), tensors, groups, team)};
}

/// The save that is under way in the background, or whose outcome nobody has heard.
struct Background {
  pid_t process = getpid();
  std::shared_future<void> over;
  /// Not in the future, where the thread might be the last to let go of it: ThreadSanitizer takes that for a race.
  std::exception_ptr error = nullptr;
};

/// Under `Lock::Functions`.
std::shared_ptr<const Background>& latest_background() {
  static auto* const instance = new std::shared_ptr<const Background>;
  return *instance;
}

void finish_at_exit() {
  try {
    wait_for_checkpoint();
  } catch (const std::exception& error) {
    std::fflush(nullptr);
    fmt::print(stderr, "warmfuse: {}\n", error.what());
    std::_Exit(EXIT_FAILURE);
  }
}

void start_background(std::string context, Save save) {
  // Handlers run last to first. A team has joined the job by now, so this one comes before the job is left.
  static std::array<std::once_flag, 2> registered;
  std::call_once(registered.at(save.team.size() > 1 ? 1 : 0), [] { std::atexit(finish_at_exit); });
  std::promise<void> done;
  const auto background = std::make_shared<Background>(Background{.over = done.get_future()});
  std::thread([context = std::move(context), save = std::move(save), done = std::move(done),
               error = &background->error]() mutable {
    try {
      safetensors::with_context(context, [&] { write_checkpoint(Save(std::move(save))); });
    } catch (...) {
      *error = std::current_exception();
    }
    done.set_value();
  }).detach();
  const std::scoped_lock lock(process_mutex(Lock::Functions));
  latest_background() = background;
}

}  // namespace
}  // namespace checkpoints

void wait_for_checkpoint() {
  using namespace checkpoints;
  std::unique_lock lock(process_mutex(Lock::Functions));
  const std::shared_ptr<const Background> background = latest_background();
  lock.unlock();
  if (!background || background->process != getpid()) return;  // A forked child has no such thread.
  background->over.wait();
  lock.lock();
  if (latest_background() == background) latest_background() = nullptr;
  lock.unlock();
  if (background->error) std::rethrow_exception(background->error);
}

void save_checkpoint(const std::filesystem::path& path, const nn::Module& model, const optim::Optimizer& optimizer,
                     const std::map<std::string, std::string>& metadata) {
  save_checkpoint(path, model, optimizer, metadata, GradScaler({.enabled = false}));
}

void save_checkpoint(const std::filesystem::path& path, const nn::Module& model, const optim::Optimizer& optimizer,
                     const std::map<std::string, std::string>& metadata, const GradScaler& scaler) {
  using namespace checkpoints;
  wait_for_checkpoint();
  safetensors::with_context("save_checkpoint: " + path.string(),
                            [&] { write_checkpoint(prepare_save(path, model, optimizer, metadata, scaler)); });
}

void save_checkpoint_in_background(const std::filesystem::path& path, const nn::Module& model,
                                   const optim::Optimizer& optimizer,
                                   const std::map<std::string, std::string>& metadata) {
  save_checkpoint_in_background(path, model, optimizer, metadata, GradScaler({.enabled = false}));
}

void save_checkpoint_in_background(const std::filesystem::path& path, const nn::Module& model,
                                   const optim::Optimizer& optimizer,
                                   const std::map<std::string, std::string>& metadata, const GradScaler& scaler) {
  using namespace checkpoints;
  // Of two threads, one would otherwise miss the other's save.
  static std::mutex starting;
  const std::scoped_lock turn(starting);
  wait_for_checkpoint();
  const std::string context = "save_checkpoint: " + path.string();
  safetensors::with_context(context, [&] {
    Save save = prepare_save(path, model, optimizer, metadata, scaler);
    if (save.team.size() > 1 && !exec::ranks::network::allows_threads()) return write_checkpoint(save);
    save.team.together([&] { save.contents.detach(); });
    start_background(context, std::move(save));
  });
}

}  // namespace warmfuse
