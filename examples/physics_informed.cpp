// A network learns the motion of a damped spring from its differential equation alone,
//   u'' + 2 d u' + (w^2 + d^2) u = 0,   u(0) = 1,   u'(0) = -d,
// whose solution is exp(-d t) cos(w t). Each step differentiates a second derivative.

#include <fmt/format.h>
#include <warmfuse/warmfuse.h>

namespace wf = warmfuse;

namespace {

constexpr double damping = 1;
constexpr double frequency = 6;

void train() {
  wf::nn::Sequential network;
  network.emplace_back<wf::nn::Linear>(1, 32);
  network.emplace_back<wf::nn::Tanh>();
  network.emplace_back<wf::nn::Linear>(32, 32);
  network.emplace_back<wf::nn::Tanh>();
  network.emplace_back<wf::nn::Linear>(32, 1);
  // This form meets the initial conditions whatever the network gives.
  const auto position = [&](const wf::Tensor& t) { return 1 - damping * t + t * t * 10 * network(4 * t - 2); };

  wf::optim::Adam optimizer(network.parameters());
  const auto step = wf::jit("train_step",
                            [&] {
                              const wf::Tensor t = wf::rand({128, 1}).requires_grad_();
                              const wf::Tensor u = position(t);
                              const wf::Tensor velocity = wf::grad(u.sum(), t, {.create_graph = true});
                              const wf::Tensor acceleration = wf::grad(velocity.sum(), t, {.create_graph = true});
                              const wf::Tensor residual = acceleration + 2 * damping * velocity +
                                                          (frequency * frequency + damping * damping) * u;
                              optimizer.zero_grad();
                              residual.square().mean().backward();
                              optimizer.step();
                            },
                            {.capture = wf::Capture::Once});
  constexpr int steps = 3000;
  for (int i = 0; i < steps; ++i) {
    optimizer.set_lr(5e-3 * (steps - i) / steps);
    step();
  }
  fmt::print("{} of {} steps skipped the body\n", step.stats().replays, step.stats().calls);

  const wf::Tensor t = wf::linspace(0, 1, 200).unsqueeze(1);
  const wf::Tensor exact = wf::exp(-damping * t) * wf::cos(frequency * t);
  fmt::print("max_error {:.4f}\n", wf::max(wf::abs(position(t) - exact)).item<float>());
}

}  // namespace

int main() {
  wf::manual_seed(0);
  train();
  return 0;
}
