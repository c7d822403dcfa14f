#include "models.h"

#include <map>
#include <nlohmann/json.hpp>
#include <numbers>
#include <stdexcept>
#include <string>
#include <vector>

#include "gpt.h"

namespace benchmarks {
namespace {

using Json = nlohmann::json;
using Sizes = std::vector<std::int64_t>;

/// Linear layers with an activation between each two.
struct Perceptron : wf::nn::ModuleOf<Perceptron> {
  Perceptron(const Sizes& sizes, wf::Tensor (*function)(const wf::Tensor&)) : activation(function) {
    for (std::size_t i = 1; i < sizes.size(); ++i) layers.emplace_back(sizes[i - 1], sizes[i]);
    register_module("layers", layers);
  }

  wf::Tensor forward(wf::Tensor x) const {
    for (std::size_t i = 0; i + 1 < layers.size(); ++i) x = activation(layers[i](x));
    return layers[layers.size() - 1](x);
  }

  wf::Tensor (*activation)(const wf::Tensor&);
  wf::nn::ModuleList<wf::nn::Linear> layers;
};

struct Ffn : wf::nn::ModuleOf<Ffn> {
  Ffn(std::int64_t width, std::int64_t layers, double dropout, bool as_subprograms) : nests(as_subprograms) {
    for (std::int64_t i = 0; i < layers; ++i) blocks.emplace_back(width, dropout);
    register_module("blocks", blocks);
  }

  wf::Tensor forward(wf::Tensor x) const {
    for (const examples::FeedForward& block : blocks) x = nests ? wf::subprogram(std::cref(block))(x) : block(x);
    return x;
  }

  wf::nn::ModuleList<examples::FeedForward> blocks;
  bool nests;
};

/// A layer-normalised LSTM: a custom cell, for which no library has a kernel.
struct Lstm : wf::nn::ModuleOf<Lstm> {
  /// The hidden state and the cell's.
  using State = std::pair<wf::Tensor, wf::Tensor>;

  Lstm(std::int64_t width, bool by_scan)
      : input(width, 4 * width), hidden(width, 4 * width, false), norm(4 * width), scans(by_scan) {
    register_module("input", input);
    register_module("hidden", hidden);
    register_module("norm", norm);
  }

  State step(const State& state, const wf::Tensor& projected) const {
    const wf::Tensors gates = norm(projected + hidden(state.first)).chunk(4, 1);
    const wf::Tensor c = wf::sigmoid(gates[1]) * state.second + wf::sigmoid(gates[0]) * wf::tanh(gates[2]);
    return {wf::sigmoid(gates[3]) * wf::tanh(c), c};
  }

  /// From [time, batch, width] to the last hidden state.
  wf::Tensor forward(const wf::Tensor& x) const {
    const wf::Tensor zeros = wf::zeros({x.size(1), x.size(2)});
    State state{zeros, zeros};
    if (scans) {
      const auto body = [&](const State& now, const wf::Tensor& each) {
        return std::pair(step(now, each), std::tuple());
      };
      return wf::scan(body, state, input(x)).first.first;
    }
    for (const wf::Tensor& projected : input(x).unbind(0)) state = step(state, projected);
    return state.first;
  }

  wf::nn::Linear input;
  wf::nn::Linear hidden;
  wf::nn::LayerNorm norm;
  bool scans;
};

/// The residual of Burgers' equation at points (position, time): training differentiates a second derivative.
wf::Tensor burgers_residual(const Perceptron& model, const wf::Tensor& points) {
  const wf::Tensor x = points.detach().requires_grad_();
  const wf::Tensor u = model(x).select(1, 0);
  const wf::Tensor du = wf::grad(u.sum(), x, {.create_graph = true});
  const wf::Tensor ddu = wf::grad(du.select(1, 0).sum(), x, {.create_graph = true});
  return du.select(1, 1) + u * du.select(1, 0) - 0.01 / std::numbers::pi * ddu.select(1, 0);
}

std::int64_t positive_integer(const Json& value, const std::string& key) {
  if (!value.is_number_integer() || value.get<std::int64_t>() < 1) {
    throw std::invalid_argument(key + " must be a positive integer, got " + value.dump());
  }
  return value.get<std::int64_t>();
}

std::int64_t size(const Json& config, const std::string& key) { return positive_integer(config.at(key), key); }

Sizes layer_sizes(const Json& config) {
  const Json& list = config.at("sizes");
  if (!list.is_array() || list.size() < 2)
    throw std::invalid_argument("sizes must list two or more, got " + list.dump());
  Sizes sizes;
  for (const Json& item : list) sizes.push_back(positive_integer(item, "each of sizes"));
  return sizes;
}

Workload mlp(const Json& config) {
  const Sizes sizes = layer_sizes(config);
  const auto model = std::make_shared<Perceptron>(sizes, wf::relu);
  return {.model = model,
          .loss = [model](const wf::Tensor& x, const wf::Tensor& y) { return wf::cross_entropy((*model)(x), y); },
          .x = wf::randn({size(config, "batch"), sizes.front()}),
          .y = wf::randint(sizes.back(), {size(config, "batch")})};
}

Workload ffn(const Json& config) {
  const wf::Shape shape = {size(config, "tokens"), size(config, "width")};
  const auto model = std::make_shared<Ffn>(shape[1], size(config, "layers"), config.at("dropout").get<double>(),
                                           config.value("subprograms", false));
  return {.model = model,
          .loss = [model](const wf::Tensor& x, const wf::Tensor& y) { return wf::mse_loss((*model)(x), y); },
          .x = wf::randn(shape),
          .y = wf::randn(shape)};
}

Workload gpt(const Json& config) {
  const examples::GptConfig sizes = {.vocab = size(config, "vocab"),
                                     .length = size(config, "time"),
                                     .width = size(config, "width"),
                                     .heads = size(config, "heads"),
                                     .layers = size(config, "layers")};
  const wf::Shape shape = {size(config, "batch"), sizes.length};
  const auto model = std::make_shared<examples::Gpt>(sizes);
  return {.model = model,
          .loss = [model](const wf::Tensor& x, const wf::Tensor& y) { return model->loss(x, y); },
          .x = wf::randint(sizes.vocab, shape),
          .y = wf::randint(sizes.vocab, shape)};
}

Workload lstm(const Json& config) {
  const wf::Shape shape = {size(config, "time"), size(config, "batch"), size(config, "width")};
  const auto model = std::make_shared<Lstm>(shape[2], config.value("scan", false));
  return {.model = model,
          .loss = [model](const wf::Tensor& x, const wf::Tensor& y) { return wf::mse_loss((*model)(x), y); },
          .x = wf::randn(shape),
          .y = wf::randn(shape.erased(0))};
}

Workload pinn(const Json& config) {
  const auto model = std::make_shared<Perceptron>(layer_sizes(config), wf::tanh);
  return {
      .model = model,
      .loss = [model](const wf::Tensor& x, const wf::Tensor&) { return burgers_residual(*model, x).square().mean(); },
      .x = wf::rand({size(config, "points"), 2}),
      .y = {}};
}

}  // namespace

Workload make_workload(const Json& config) {
  const std::map<std::string, Workload (*)(const Json&)> makers = {
      {"mlp", mlp}, {"ffn", ffn}, {"gpt", gpt}, {"lstm", lstm}, {"pinn", pinn}};
  const auto found = makers.find(config.at("model").get<std::string>());
  if (found == makers.end()) throw std::invalid_argument("there is no model " + config.at("model").dump());
  return found->second(config);
}

Workload load_workload(const wf::TensorFile& file) {
  if (!file.metadata.contains("config")) throw std::invalid_argument("the file's metadata has no \"config\"");
  Workload workload = make_workload(Json::parse(file.metadata.at("config")));
  const std::string prefix = "param/";
  wf::NamedTensors weights;
  for (const auto& [name, tensor] : file.tensors) {
    if (name.starts_with(prefix)) weights.emplace_back(name.substr(prefix.size()), tensor);
  }
  workload.model->load_state_dict(weights);
  workload.x = file.at("input/x");
  if (workload.y.defined()) workload.y = file.at("input/y");
  return workload;
}

Step make_training_step(const Workload& workload, Mode mode, double lr) {
  const auto optimizer =
      std::make_shared<wf::optim::AdamW>(workload.model->parameters(), wf::optim::AdamWOptions{.lr = lr});
  auto step = [optimizer, loss_of = workload.loss](const wf::Tensor& x, const wf::Tensor& y) {
    optimizer->zero_grad();
    wf::Tensor loss = loss_of(x, y);
    loss.backward();
    optimizer->step();
    return loss;
  };
  if (mode == Mode::Eager) return step;
  return wf::jit("train_step", step, {.capture = mode == Mode::Once ? wf::Capture::Once : wf::Capture::Always});
}

}  // namespace benchmarks
