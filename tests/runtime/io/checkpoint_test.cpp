#include "warmfuse/checkpoint.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "temporary_folder.h"
#include "testing.h"
#include "warmfuse/ops.h"

namespace warmfuse {
namespace {

using Metadata = std::map<std::string, std::string>;
using test::expect_error;

struct Network : nn::Sequential {
  explicit Network(int width) {
    emplace_back<nn::Linear>(4, width);
    emplace_back<nn::Dropout>(0.25);
    emplace_back<nn::Linear>(width, 2);
  }
};

struct Training {
  explicit Training(int width = 8, double lr = 0.01) : model(width), optimizer(model.parameters(), {.lr = lr}) {}

  /// Returns the loss of each step.
  std::vector<float> train(int steps) const {
    std::vector<float> losses(steps);
    for (float& loss : losses) loss = step().item<float>();
    return losses;
  }

  /// Everything that a checkpoint restores.
  auto state() const {
    std::vector<std::vector<double>> values;
    for (const NamedTensors& part : {model.state_dict(), optimizer.state_dict()}) {
      for (const auto& [name, value] : part) values.push_back(value.to_vector<double>());
    }
    const RandomState random = get_rng_state();
    return std::tuple(values, random.seed, random.counter);
  }

  Network model;
  optim::AdamW optimizer;
  std::function<Tensor()> step = jit([this] {
    optimizer.zero_grad();
    const Tensor x = randn({16, 4});
    Tensor loss = mse_loss(model(x), x.slice(1, 0, 2));
    loss.backward();
    optimizer.step();
    return loss;
  });
};

class CheckpointFile : public ::testing::Test {
 protected:
  void SetUp() override {
    manual_seed(~std::uint64_t{0});
    original.train(3);
    save_checkpoint(path, original.model, original.optimizer, {{"step", "3"}});
  }

  void edit(const std::function<void(TensorFile&)>& change) const {
    TensorFile file = load_safetensors(path);
    change(file);
    save_safetensors(path, file);
  }

  void expect_refused(Training& training, std::string_view cause) const {
    manual_seed(1);
    const auto before = training.state();
    const auto load = [&] { load_checkpoint(path, training.model, training.optimizer); };
    expect_error(load, path.string());
    expect_error(load, cause);
    EXPECT_EQ(training.state(), before);
  }

  TemporaryFolder folder;
  std::filesystem::path path = folder / "run.safetensors";
  Training original;
  Training fresh{8, 0.5};
};

TEST_F(CheckpointFile, AResumedRunContinuesBitForBit) {
  const std::vector<float> losses = original.train(4);
  const auto state = original.state();

  manual_seed(1);
  EXPECT_EQ(load_checkpoint(path, fresh.model, fresh.optimizer), (Metadata{{"step", "3"}}));
  EXPECT_EQ(fresh.train(4), losses);
  EXPECT_EQ(fresh.state(), state);
}

TEST_F(CheckpointFile, ARunCanBeRolledBack) {
  const std::vector<float> losses = original.train(4);
  load_checkpoint(path, original.model, original.optimizer);
  EXPECT_EQ(original.train(4), losses);
}

TEST_F(CheckpointFile, TheModelLoadsAlone) {
  Network model(8);
  const RandomState random = get_rng_state();
  EXPECT_EQ(load_checkpoint(path, model), (Metadata{{"step", "3"}}));
  test::expect_close(model.parameters(), original.model.parameters(), 0);
  EXPECT_EQ(get_rng_state(), random);
  Network wider(9);
  expect_error([&] { load_checkpoint(path, wider); }, path.string());
}

TEST_F(CheckpointFile, AnotherModelIsRefused) {
  Training wider(9);
  expect_refused(wider, "0.weight");
}

TEST_F(CheckpointFile, AnOptimizerThatDoesNotFitLeavesTheModelAlone) {
  const auto before = fresh.state();
  optim::SGD other(fresh.model.parameters());
  expect_error([&] { load_checkpoint(path, fresh.model, other); }, "load_checkpoint: " + path.string());
  EXPECT_EQ(fresh.state(), before);
}

TEST_F(CheckpointFile, DamageIsRefused) {
  const std::string whole = read_bytes(path);
  write_bytes(path, whole.substr(0, whole.size() - 1));
  expect_refused(fresh, "cut short");

  for (const std::size_t at : {whole.size() - 1, whole.find(R"("step":"3")") + 8}) {
    std::string flipped = whole;
    flipped[at] ^= 1;
    write_bytes(path, flipped);
    expect_refused(fresh, "do not match their checksum");
  }
}

TEST_F(CheckpointFile, OtherFormatsAreRefused) {
  edit([](TensorFile& file) { file.metadata["warmfuse.checkpoint_version"] = "4"; });
  expect_refused(fresh, "format version 4, and this warmfuse reads versions 1 to 3; open it with a later warmfuse");
  std::string with_new_dtype = read_bytes(path);
  write_bytes(path, with_new_dtype.replace(with_new_dtype.find("F32"), 3, "C64"));
  expect_refused(fresh, "format version 4");
  write_bytes(path, with_new_dtype.replace(with_new_dtype.find("C64"), 3, "F32"));
  edit([](TensorFile& file) { file.metadata.clear(); });
  expect_refused(fresh, "not a checkpoint");
}

TEST_F(CheckpointFile, MayBeEditedOnceItsChecksumIsRemoved) {
  edit([](TensorFile& file) {
    file.metadata.erase("warmfuse.checksum");
    file.metadata["step"] = "0";
  });
  EXPECT_EQ(load_checkpoint(path, original.model, original.optimizer).at("step"), "0");

  edit([](TensorFile& file) { file.tensors.emplace_back("stray", tensor({1})); });
  expect_refused(fresh, "'stray'");
  edit([](TensorFile& file) { file.metadata["warmfuse.random_seed"] = "-1"; });
  expect_refused(fresh, "warmfuse.random_seed is '-1'");
}

TEST_F(CheckpointFile, AnotherRuleIsRefused) {
  optim::Adam other(fresh.model.parameters());
  expect_error([&] { load_checkpoint(path, fresh.model, other); }, "the state of AdamW, and this optimizer is Adam");
}

TEST_F(CheckpointFile, AnOptimizerWithOtherParametersIsRefused) {
  const Tensors all = fresh.model.parameters();
  optim::AdamW fewer({all[0], all[1]});
  expect_error([&] { load_checkpoint(path, fresh.model, fewer); }, "no place for \"optimizer.model.2.bias");
  save_checkpoint(path, fresh.model, fewer);
  expect_refused(fresh, "did not have \"model.2.weight\"");
}

TEST_F(CheckpointFile, GroupsMayNotBeSplitNorUnlikeOnesJoined) {
  const Tensors all = fresh.model.parameters();
  optim::AdamW split({all[0], all[1]}, {.lr = 0.5});
  split.add_param_group({all[2], all[3]}, {.lr = 0.25});
  expect_error([&] { load_checkpoint(path, fresh.model, split); }, "were in one group, and are now in groups 0 and 1");
  save_checkpoint(path, fresh.model, split);
  expect_refused(fresh, "were in different groups, and are now in one");
}

/// Weights of one shape, declared in any order. "a" is also called "tied".
struct Lettered : nn::Module {
  explicit Lettered(std::string_view order) {
    for (const char letter : order) {
      weights[letter] = letter == 't' || letter == 'a' ? shared : zeros({2});
      register_parameter(letter == 't' ? "tied" : std::string(1, letter), weights[letter]);
    }
  }
  Tensor shared = zeros({2});
  std::map<char, Tensor> weights;
};

TEST(Checkpoints, StateOptionsAndKeysFollowTheNamesInEveryOrder) {
  const TemporaryFolder folder;
  const auto train = [](const Lettered& model, const Tensor& loose, optim::Optimizer& optimizer) {
    optimizer.zero_grad();
    Tensor loss = cos(loose - 1).sum();
    for (const auto& [letter, weight] : model.weights) loss = loss + sin(weight * (letter - 96)).sum();
    loss.backward();
    optimizer.step();
    Tensors values = {loose.detach().clone()};
    for (const auto& [letter, weight] : model.weights) values.push_back(weight.detach().clone());
    return values;
  };
  Lettered saved("abct");
  const Tensor temperature = zeros({}).requires_grad_();  // Only the optimizer has it.
  optim::Adam first({saved.weights['a'], saved.weights['b']}, {.lr = 0.1});
  first.add_param_group({saved.weights['c'], temperature}, {.lr = 0.01, .betas = {0.5, 0.6}});
  first.add_param_group({}, {.lr = 0.75});
  first.group_keys(1)["initial_lr"] = "0.5";
  for (int i = 0; i < 3; ++i) train(saved, temperature, first);
  save_checkpoint(folder / "run", saved, first);
  const Tensors expected = train(saved, temperature, first);

  std::string order = "abct";
  do {
    SCOPED_TRACE(order);
    Lettered model(order);
    const Tensor loose = zeros({}).requires_grad_();
    optim::Adam optimizer({loose, model.weights['c']});
    optimizer.add_param_group({model.weights['b'], model.weights['a']}, {});
    optimizer.add_param_group({}, {});
    load_checkpoint(folder / "run", model, optimizer);
    test::expect_close(train(model, loose, optimizer), expected, 0);
    EXPECT_EQ(optimizer.group_keys(0), (Metadata{{"initial_lr", "0.5"}}));
    EXPECT_TRUE(optimizer.group_keys(1).empty());
    EXPECT_EQ(optimizer.lr(2), 0.75);
  } while (std::ranges::next_permutation(order).found);
}

TEST_F(CheckpointFile, ReservedMetadataIsRefused) {
  expect_error([&] { save_checkpoint(path, fresh.model, fresh.optimizer, {{"warmfuse.step", "1"}}); }, "reserved");
}

}  // namespace
}  // namespace warmfuse
