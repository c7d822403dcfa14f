// The C++ side of ONNX. python/tests/ compares the operators with ONNX Runtime, and has the damaged files.

#include <gmock/gmock.h>

#include "temporary_folder.h"
#include "testing.h"
#include "warmfuse/nn.h"
#include "warmfuse/onnx.h"
#include "warmfuse/ops.h"
#include "warmfuse/optim.h"

namespace warmfuse::test {
namespace {

struct OnnxModel : ::testing::Test {
  OnnxModel() {
    const NamedTensors state{{"head.dense.weight", native.weight}, {"bias", native.bias}};
    onnx::export_function(folder / "first.onnx", [&](const Tensors& in) { return Tensors{loss_of(in[0], in[1])}; },
                          {x, y}, {.input_names = {"x", "y"}, .output_names = {"loss"}, .state = state});
  }

  Tensor loss_of(const Tensor& input, const Tensor& target) const { return mse_loss(tanh(native(input)), target); }

  TemporaryFolder folder;
  nn::Linear native{5, 3};
  Tensor x = randn({4, 5});
  Tensor y = randn({4, 3});
};

TEST_F(OnnxModel, HasTheFilesNames) {
  const onnx::Model model = onnx::load(folder / "first.onnx");
  using ::testing::Key;
  EXPECT_THAT(model.named_parameters(), ::testing::ElementsAre(Key("bias"), Key("head.dense.weight")));
  EXPECT_THAT(model.input_names(), ::testing::ElementsAre("x", "y"));
  EXPECT_THAT(model.output_names(), ::testing::ElementsAre("loss"));
  expect_close(model(NamedTensors{{"y", y}, {"x", x}})[0], loss_of(x, y));
  expect_error([&] { model(y, x); }, "the input 'x' is [4, 3]");
  expect_error([&] { onnx::load(folder / "other.onnx"); }, "other.onnx: No such file");
}

TEST_F(OnnxModel, TrainsAsTheNativeOneAndSavesItsWeights) {
  const onnx::Model model = onnx::load(folder / "first.onnx");
  optim::SGD optimizer(model.parameters(), {.lr = 0.5});
  optim::SGD native_optimizer(native.parameters(), {.lr = 0.5});
  int recordings = 0;
  const auto step = jit(
      [&](const Tensor& input, const Tensor& target) {
        ++recordings;
        optimizer.zero_grad();
        model(input, target)[0].backward();
        optimizer.step();
      },
      {.capture = Capture::Once});
  for (int i = 0; i < 5; ++i) {
    step(x, y);
    native_optimizer.zero_grad();
    loss_of(x, y).backward();
    native_optimizer.step();
    expect_close(model(x, y)[0], loss_of(x, y));
  }
  EXPECT_LE(recordings, 2);
  model.save(folder / "trained.onnx");
  expect_close(onnx::load(folder / "trained.onnx")(x, y)[0], loss_of(x, y));
}

}  // namespace
}  // namespace warmfuse::test
