// Writes what the C++ layers hold and compute to a safetensors file, for test_layers.py. Each tensor's name is the
// Python expression for its layer, a bar, and "input.N", "output.N" or "state.NAME".

#include <iostream>
#include <string>

#include "warmfuse/warmfuse.h"

namespace wf = warmfuse;
namespace nn = wf::nn;

int main(int argc, char** argv) {
  if (argc != 2) {
    std::cerr << "usage: layer_samples FILE\n";
    return 2;
  }
  wf::TensorFile file;
  const auto add = [&](const std::string& expression, const auto& layer, const auto&... inputs) {
    int number = 0;
    (file.tensors.emplace_back(expression + "|input." + std::to_string(number++), inputs), ...);
    for (const auto& [name, value] : layer.state_dict())
      file.tensors.emplace_back(std::string(expression).append("|state.").append(name), value);
    number = 0;
    for (const wf::Tensor& output : wf::detail::tensors_in(layer(inputs...)))
      file.tensors.emplace_back(expression + "|output." + std::to_string(number++), output.detach());
    wf::manual_seed(0);  // For the next layer.
  };

  wf::manual_seed(1);
  const wf::Tensor x = wf::randn({4, 2, 3});
  const wf::Tensor tiny = x * 1e-3;  // So that a norm's eps shows.
  const wf::Tensor logits = wf::randn({4, 3});
  const wf::Tensor rows = wf::tensor<std::int64_t>({0, 2, 1, 2});
  const wf::Tensor classes = wf::tensor<std::int64_t>({0, -100, 1, 2});
  const wf::Tensor y = wf::randn({4, 2, 3});
  const wf::Tensor others = wf::randn({4, 3});
  const wf::Tensor shares = wf::rand({4, 3});
  const wf::Tensor signs = wf::sign(others);
  const wf::Tensor volume = wf::randn({4, 3, 1, 2, 2});
  const wf::Tensor wide = wf::randn({3, 2, 4});
  const wf::Tensor weight = wf::tensor({1.0F, 2.0F, 3.0F});
  const wf::Tensor labels = wf::tensor<std::int64_t>({1, 2, 2, 0}, {2, 2});
  wf::manual_seed(0);

  add("Linear(3, 5)", nn::Linear(3, 5), x);
  add("Linear(3, 5, False)", nn::Linear(3, 5, false), x);
  add("Embedding(3, 5)", nn::Embedding(3, 5), rows);
  add("Embedding(3, 5, -1, sparse=True)", nn::Embedding(3, 5, -1, true), rows);
  add("LayerNorm(3)", nn::LayerNorm(3), tiny);
  add("LayerNorm((2, 3), 0.5, True, False)", nn::LayerNorm({2, 3}, 0.5, true, false), x);
  add("LayerNorm(3, elementwise_affine=False)", nn::LayerNorm(3, 1e-5, false), x);
  add("RMSNorm(3)", nn::RMSNorm(3), tiny);
  add("RMSNorm((2, 3), 0.5, False)", nn::RMSNorm({2, 3}, 0.5, false), x);
  add("Dropout()", nn::Dropout(), x);
  add("Dropout(0.25)", nn::Dropout(0.25), x);
  add("GELU()", nn::GELU(), x);
  add("GELU('tanh')", nn::GELU(wf::Approximate::Tanh), x);
  add("ReLU()", nn::ReLU(), x);
  add("Sigmoid()", nn::Sigmoid(), x);
  add("SiLU()", nn::SiLU(), x);
  add("Tanh()", nn::Tanh(), x);
  add("Identity()", nn::Identity(), x);
  add("CrossEntropyLoss()", nn::CrossEntropyLoss(), logits, classes);
  add("CrossEntropyLoss(arange(1.0, 4.0), ignore_index=1, reduction='sum', label_smoothing=0.1)",
      nn::CrossEntropyLoss({.weight = wf::tensor({1.0F, 2.0F, 3.0F}),
                            .ignore_index = 1,
                            .reduction = wf::Reduction::Sum,
                            .label_smoothing = 0.1}),
      logits, rows);
  add("MSELoss()", nn::MSELoss(), x, tiny);
  add("MSELoss(reduction='none')", nn::MSELoss(wf::Reduction::None), x, tiny);
  add("CELU()", nn::CELU(), x);
  add("ELU()", nn::ELU(), x);
  add("Hardshrink()", nn::Hardshrink(), x);
  add("Hardsigmoid()", nn::Hardsigmoid(), x);
  add("Hardswish()", nn::Hardswish(), x);
  add("Hardtanh()", nn::Hardtanh(), x);
  add("LeakyReLU()", nn::LeakyReLU(), x);
  add("LogSigmoid()", nn::LogSigmoid(), x);
  add("Mish()", nn::Mish(), x);
  add("PReLU()", nn::PReLU(), x);
  add("RReLU()", nn::RReLU(), x);
  add("ReLU6()", nn::ReLU6(), x);
  add("SELU()", nn::SELU(), x);
  add("Softmax2d()", nn::Softmax2d(), x);
  add("Softplus()", nn::Softplus(), x);
  add("Softshrink()", nn::Softshrink(), x);
  add("Softsign()", nn::Softsign(), x);
  add("Tanhshrink()", nn::Tanhshrink(), x);
  add("Flatten()", nn::Flatten(), x);
  add("Dropout1d()", nn::Dropout1d(), x);
  add("AlphaDropout()", nn::AlphaDropout(), x);
  add("FeatureAlphaDropout()", nn::FeatureAlphaDropout(), x);
  add("GLU(1)", nn::GLU(1), x);
  add("Softmax(1)", nn::Softmax(1), x);
  add("Softmin(0)", nn::Softmin(0), x);
  add("LogSoftmax(-1)", nn::LogSoftmax(-1), x);
  add("Threshold(0.1, 3)", nn::Threshold(0.1, 3), x);
  add("PReLU(2, 0.5)", nn::PReLU(2, 0.5), x);
  add("Dropout2d()", nn::Dropout2d(), x.unsqueeze(3));
  add("Dropout3d()", nn::Dropout3d(), volume);
  add("Unflatten(0, (2, 2))", nn::Unflatten(0, {2, 2}), x);
  add("Bilinear(3, 3, 2)", nn::Bilinear(3, 3, 2), x, y);
  add("CosineSimilarity()", nn::CosineSimilarity(), x, y);
  add("PairwiseDistance()", nn::PairwiseDistance(), x, y);
  add("EmbeddingBag(3, 5)", nn::EmbeddingBag(3, 5), labels);
  add("EmbeddingBag(3, 5, mode='max', padding_idx=2)",
      nn::EmbeddingBag(3, 5, {.mode = wf::BagMode::Max, .padding_idx = 2}), labels);
  add("L1Loss()", nn::L1Loss(), logits, shares);
  add("SmoothL1Loss()", nn::SmoothL1Loss(), logits, shares);
  add("HuberLoss()", nn::HuberLoss(), logits, shares);
  add("BCELoss()", nn::BCELoss(), shares, 1 - shares);
  add("KLDivLoss()", nn::KLDivLoss(), logits, shares);
  add("PoissonNLLLoss()", nn::PoissonNLLLoss(), logits, shares);
  add("MultiLabelSoftMarginLoss()", nn::MultiLabelSoftMarginLoss(), logits, shares);
  add("BCEWithLogitsLoss(pos_weight=arange(1.0, 4.0))", nn::BCEWithLogitsLoss({.pos_weight = weight}), logits, shares);
  add("NLLLoss(arange(1.0, 4.0))", nn::NLLLoss({.weight = weight}), logits, classes);
  add("MultiMarginLoss()", nn::MultiMarginLoss(), logits, rows);
  add("MultiLabelMarginLoss()", nn::MultiLabelMarginLoss(), logits, (shares * 4).to(wf::DType::Int64) - 1);
  add("GaussianNLLLoss()", nn::GaussianNLLLoss(), logits, others, shares);
  add("SoftMarginLoss()", nn::SoftMarginLoss(), logits, signs);
  add("HingeEmbeddingLoss()", nn::HingeEmbeddingLoss(), logits, signs);
  add("MarginRankingLoss()", nn::MarginRankingLoss(), logits, shares, signs);
  add("CosineEmbeddingLoss()", nn::CosineEmbeddingLoss(), logits, shares, signs.select(1, 0).clone());
  add("TripletMarginLoss()", nn::TripletMarginLoss(), logits, others, shares);
  add("CTCLoss()", nn::CTCLoss(), wf::log_softmax(x, 2), labels, wf::tensor<std::int64_t>({4, 3}),
      wf::tensor<std::int64_t>({2, 1}));
  add("RNNCell(3, 2)", nn::RNNCell(3, 2), logits);
  add("GRUCell(3, 2)", nn::GRUCell(3, 2), logits);
  add("LSTMCell(3, 2)", nn::LSTMCell(3, 2), logits);
  add("RNN(3, 2, 2, 'relu')", nn::RNN(3, 2, {.num_layers = 2}, nn::Nonlinearity::ReLU), x);
  add("GRU(3, 2, batch_first=True)", nn::GRU(3, 2, {.batch_first = true}), x);
  add("LSTM(3, 4, 2, dropout=0.5, bidirectional=True, proj_size=2)",
      nn::LSTM(3, 4, {.num_layers = 2, .dropout = 0.5, .bidirectional = true}, 2), x);
  add("MultiheadAttention(3, 3, add_bias_kv=True, vdim=3)",
      nn::MultiheadAttention(3, 3, {.add_bias_kv = true, .vdim = 3}), x, y, tiny);
  add("TransformerEncoderLayer(4, 2, 8, norm_first=True)",
      nn::TransformerEncoderLayer(4, 2, {.dim_feedforward = 8, .norm_first = true}), wide);
  add("TransformerDecoderLayer(4, 2, 8)", nn::TransformerDecoderLayer(4, 2, {.dim_feedforward = 8}), wide, wide * 2);
  add("TransformerEncoder(TransformerEncoderLayer(4, 2, 8), 2)",
      nn::TransformerEncoder(4, 2, 2, {.dim_feedforward = 8}), wide);
  add("TransformerDecoder(TransformerDecoderLayer(4, 2, 8), 2, LayerNorm(4))",
      nn::TransformerDecoder(4, 2, 2, {.dim_feedforward = 8}, true), wide, wide * 2);
  add("Transformer(4, 2, 2, 1, 8)", nn::Transformer(4, 2, 2, 1, {.dim_feedforward = 8}), wide, wide * 2);
  wf::save_safetensors(argv[1], file);
}
