#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "warmfuse/detail/layer.h"
#include "warmfuse/nn/sequences.h"

#pragma GCC visibility push(default)

// Recurrent layers, each of which is a `scan`, and their cells, which take one step.
namespace warmfuse::nn {

/// The activation of an `RNN`.
enum class Nonlinearity : std::uint8_t { Tanh, ReLU };

/// The options of `RNN`, `GRU` and `LSTM`.
struct RecurrentOptions {
  std::int64_t num_layers = 1;  ///< Each layer reads the outputs of the one below.
  bool bias = true;             ///< Whether there are biases.
  bool batch_first = false;     ///< Whether inputs and outputs are [N, T, ...]. States are not changed by it.
  double dropout = 0;           ///< The probability of dropping an output of each layer but the last.
  bool bidirectional = false;   ///< Gives each layer a second one that starts at the end, and joins their outputs.
};

/// An LSTM's hidden state and its cell state.
using LSTMState = std::pair<Tensor, Tensor>;

namespace definitions {

/// What a step computes.
enum class CellKind : std::uint8_t { Tanh, ReLU, GRU, LSTM };

/// The parameters of one step. An LSTM has 4 gates, in the order input, forget, cell and output; a GRU has 3: reset,
/// update and new.
struct CellWeights {
  Tensor weight_ih;  ///< [gates * hidden_size, input_size].
  Tensor weight_hh;  ///< [gates * hidden_size, hidden_size], or with a projection [gates * hidden_size, proj_size].
  Tensor bias_ih;    ///< [gates * hidden_size], or undefined.
  Tensor bias_hh;    ///< Likewise.
  Tensor weight_hr;  ///< [proj_size, hidden_size], or undefined.
};

/// The members of `nn::RNNCell`, `nn::GRUCell` and `nn::LSTMCell`.
class RecurrentCell : public detail::LayerDefinition, public CellWeights {
 public:
  /// Draws each parameter uniformly within 1 / sqrt(hidden_size) of 0.
  void reset_parameters() const;

 protected:
  void create(CellKind kind, std::int64_t input_size, std::int64_t hidden_size, bool has_bias);
  void members(auto& visit) {
    visit.option("_kind", kind_);
    visit.parameter("weight_ih", weight_ih);
    visit.parameter("weight_hh", weight_hh);
    visit.parameter("bias_ih", bias_ih);
    visit.parameter("bias_hh", bias_hh);
  }
  // A state that is absent or undefined is zeros.
  Tensors step(const Tensor& x, const Tensors& state) const;

 private:
  CellKind kind_ = {};
};

/// The members of `nn::RNN`, `nn::GRU` and `nn::LSTM`.
class Recurrent : public detail::LayerDefinition {
 public:
  /// Draws each parameter uniformly within 1 / sqrt(hidden_size) of 0.
  void reset_parameters() const;

  /// For each layer, and within that for each direction. Their names are "weight_ih_l0", "weight_ih_l0_reverse", ...
  std::vector<CellWeights> all_weights;

 protected:
  void create(CellKind kind, std::int64_t input_size, std::int64_t hidden_size, std::int64_t proj_size,
              const RecurrentOptions& options);
  void members(auto& visit) {
    visit.option("mode", kind_);
    visit.option("proj_size", proj_size_);
    visit.option("num_layers", options_.num_layers);
    visit.option("bias", options_.bias);
    visit.option("batch_first", options_.batch_first);
    visit.option("dropout", options_.dropout);
    visit.option("bidirectional", options_.bidirectional);
    for (const auto& [name, slot] : slots()) visit.parameter(name, *slot);
  }
  // The outputs, and the last state.
  std::pair<Tensor, Tensors> run(const Tensor& x, const Tensors& state) const;
  std::pair<utils::rnn::PackedSequence, Tensors> run(const utils::rnn::PackedSequence& x, const Tensors& state) const;

 private:
  std::vector<std::pair<std::string, Tensor*>> slots();

  CellKind kind_ = {};
  std::int64_t proj_size_ = 0;
  RecurrentOptions options_;
};

}  // namespace definitions

/// One step of an `RNN`, from an input of [N, input_size] or [input_size], and a hidden state that defaults to zeros.
class RNNCell : public detail::Layer<RNNCell, definitions::RecurrentCell> {
 public:
  RNNCell(std::int64_t input_size, std::int64_t hidden_size, bool has_bias = true,
          Nonlinearity nonlinearity = Nonlinearity::Tanh);
  Tensor forward(const Tensor& x, const Tensor& hidden = {}) const;  ///< The next hidden state.
};

/// The same for a `GRU`.
class GRUCell : public detail::Layer<GRUCell, definitions::RecurrentCell> {
 public:
  GRUCell(std::int64_t input_size, std::int64_t hidden_size, bool has_bias = true);
  Tensor forward(const Tensor& x, const Tensor& hidden = {}) const;  ///< The next hidden state.
};

/// The same for an `LSTM`.
class LSTMCell : public detail::Layer<LSTMCell, definitions::RecurrentCell> {
 public:
  LSTMCell(std::int64_t input_size, std::int64_t hidden_size, bool has_bias = true);
  LSTMState forward(const Tensor& x, const LSTMState& state = {}) const;  ///< The next state.
};

/// Layers whose next hidden state is the activation of a linear map of the input and the hidden state.
///
/// The input is [T, N, input_size], [T, input_size] or packed. A state is [layers * directions, N, hidden_size],
/// without N if the input is, and defaults to zeros.
class RNN : public detail::Layer<RNN, definitions::Recurrent> {
 public:
  RNN(std::int64_t input_size, std::int64_t hidden_size, const RecurrentOptions& options = {},
      Nonlinearity nonlinearity = Nonlinearity::Tanh);
  /// The last layer's output at each step, and the last hidden state of each layer.
  std::pair<Tensor, Tensor> forward(const Tensor& x, const Tensor& hidden = {}) const;
  std::pair<utils::rnn::PackedSequence, Tensor> forward(const utils::rnn::PackedSequence& x,
                                                        const Tensor& hidden = {}) const;
};

/// Gated recurrent units, with the shapes of `RNN`.
class GRU : public detail::Layer<GRU, definitions::Recurrent> {
 public:
  GRU(std::int64_t input_size, std::int64_t hidden_size, const RecurrentOptions& options = {});
  /// The last layer's output at each step, and the last hidden state of each layer.
  std::pair<Tensor, Tensor> forward(const Tensor& x, const Tensor& hidden = {}) const;
  std::pair<utils::rnn::PackedSequence, Tensor> forward(const utils::rnn::PackedSequence& x,
                                                        const Tensor& hidden = {}) const;
};

/// Long short-term memory, with the shapes of `RNN`. With a `proj_size`, the hidden state is projected to that size.
class LSTM : public detail::Layer<LSTM, definitions::Recurrent> {
 public:
  LSTM(std::int64_t input_size, std::int64_t hidden_size, const RecurrentOptions& options = {},
       std::int64_t proj_size = 0);
  /// The last layer's output at each step, and the last state of each layer.
  std::pair<Tensor, LSTMState> forward(const Tensor& x, const LSTMState& state = {}) const;
  std::pair<utils::rnn::PackedSequence, LSTMState> forward(const utils::rnn::PackedSequence& x,
                                                           const LSTMState& state = {}) const;
};

}  // namespace warmfuse::nn

#pragma GCC visibility pop
