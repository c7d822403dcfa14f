#pragma once

#include <cstdint>
#include <optional>

#include "warmfuse/tensor.h"

#pragma GCC visibility push(default)

// The ops that networks are made of. An undefined tensor stands for an argument that is left out.
namespace warmfuse {

/// The matrix product over the last two dimensions; the others broadcast. A vector acts as a row or a column.
Tensor matmul(const Tensor& a, const Tensor& b);
/// A matrix product for each of G groups, whose sizes are data. `offs`, a vector of i32 or i64, has the end of each.
/// - [M, K] by [G, K, N] gives [M, N]: group g's rows of `a`, times b[g].
/// - [G, M, K] by [K, N] gives [M, N]: a[g], times group g's columns of `b`.
/// - [M, K] by [K, N] gives [G, M, N]: the inner dimension is cut.
/// - [G, M, K] by [G, K, N] gives [G, M, N], and takes no `offs`.
///
/// Rows or columns past the last offset give zeros. `out_dtype` may be float32 for 16-bit operands.
Tensor grouped_mm(const Tensor& a, const Tensor& b, const Tensor& offs = {}, std::optional<DType> out_dtype = {});
/// x * transpose(weight) + bias, with a weight of [out, in].
Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias = {});

// Activations.

/// The form of `gelu`: exact, or by tanh.
enum class Approximate : std::uint8_t { None, Tanh };

/// max(x, 0). NaN comes through, and the derivative at 0 is 0.
Tensor relu(const Tensor& x);
/// x if positive, else `negative_slope` * x.
Tensor leaky_relu(const Tensor& x, double negative_slope = 0.01);
/// x if positive, else `alpha` * (exp(x) - 1).
Tensor elu(const Tensor& x, double alpha = 1);
/// x times the normal distribution function of x, or its tanh approximation.
Tensor gelu(const Tensor& x, Approximate approximate = Approximate::None);
/// x * sigmoid(x).
Tensor silu(const Tensor& x);
/// log(1 + exp(beta * x)) / beta, and x once beta * x passes `threshold`.
Tensor softplus(const Tensor& x, double beta = 1, double threshold = 20);
/// log(sigmoid(x)), without underflow.
Tensor logsigmoid(const Tensor& x);
/// exp(x) / sum(exp(x)) along `dim`.
Tensor softmax(const Tensor& x, std::int64_t dim);
/// Its logarithm, without underflow.
Tensor log_softmax(const Tensor& x, std::int64_t dim);

// Normalisation and dropout.

/// Gives the trailing dimensions, which have `normalized_shape`, mean 0 and variance 1; then scales and shifts.
Tensor layer_norm(const Tensor& x, const Shape& normalized_shape, const Tensor& weight = {}, const Tensor& bias = {},
                  double eps = 1e-5);
/// Divides by the root mean square of the trailing dimensions. `eps` defaults to that of float32 or float64.
Tensor rms_norm(const Tensor& x, const Shape& normalized_shape, const Tensor& weight = {},
                std::optional<double> eps = {});

/// Where dropout makes up for what it drops.
enum class DropoutMode : std::uint8_t {
  UpscaleInTrain,    ///< Training gives x * mask / (1 - p), and evaluation x.
  DownscaleInInfer,  ///< Training gives x * mask, and evaluation x * (1 - p).
};

/// In training, zeroes each element with probability `p`.
Tensor dropout(const Tensor& x, double p = 0.5, bool training = true, DropoutMode mode = DropoutMode::UpscaleInTrain);

// Attention.

/// The options of `scaled_dot_product_attention`.
struct AttentionOptions {
  /// Bool (true takes part), or floating (added to the scores). A query with no key left gives zeros.
  Tensor attn_mask = {};
  /// The probability of dropping each weight.
  double dropout_p = 0;
  /// Query i attends to keys 0 to i.
  bool is_causal = false;
  /// Defaults to 1 / sqrt(E).
  std::optional<double> scale = {};
  /// Lets each head (dimension -3) of key and value serve several neighbouring heads of the query.
  bool enable_gqa = false;
};

/// softmax(query * transpose(key) * scale) * value, for [..., L, E], [..., S, E] and [..., S, V].
Tensor scaled_dot_product_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                    const AttentionOptions& options = {});

// Losses.

/// What a loss returns: one value per target, their mean or their sum.
enum class Reduction : std::uint8_t { None, Mean, Sum };

/// The options of `nll_loss`.
struct NllLossOptions {
  /// One weight per class; the mean then divides by the targets' total weight.
  Tensor weight = {};
  /// A target that adds no loss and does not count towards the mean.
  std::int64_t ignore_index = -100;
  /// What the loss returns.
  Reduction reduction = Reduction::Mean;
};

/// The options of `cross_entropy`.
struct CrossEntropyOptions {
  /// One weight per class; the mean over classes as targets then divides by their total weight.
  Tensor weight = {};
  /// A target that adds no loss and does not count towards the mean.
  std::int64_t ignore_index = -100;
  /// What the loss returns.
  Reduction reduction = Reduction::Mean;
  /// The share of each target that is spread evenly over all classes.
  double label_smoothing = 0;
};

/// The options of `linear_cross_entropy`.
struct LinearCrossEntropyOptions {
  /// Added to the logits. It has the shape of the linear weight, less the last dimension.
  Tensor linear_bias = {};
  /// One weight per class; the mean over classes as targets then divides by their total weight.
  Tensor weight = {};
  /// What the loss returns.
  Reduction reduction = Reduction::Mean;
  /// A target that adds no loss and does not count towards the mean; by default -100. Only for classes as targets.
  std::optional<std::int64_t> ignore_index = {};
  /// The share of each target that is spread evenly over all classes.
  double label_smoothing = 0;
};

/// The options of `binary_cross_entropy_with_logits`.
struct BceWithLogitsOptions {
  /// Scales each element's loss.
  Tensor weight = {};
  /// What the loss returns.
  Reduction reduction = Reduction::Mean;
  /// Scales the loss of positive targets.
  Tensor pos_weight = {};
};

/// For logits of [C], [N, C] or [N, C, ...]. `target` holds classes, without the dimension C, or probabilities.
Tensor cross_entropy(const Tensor& logits, const Tensor& target, const CrossEntropyOptions& options = {});
/// `cross_entropy` of a linear layer's logits, for an input of [F] or [N, F] and a weight of [C, F] or [C, ..., F].
/// Many logits are computed a few rows at a time, and are never all in memory.
Tensor linear_cross_entropy(const Tensor& input, const Tensor& linear_weight, const Tensor& target,
                            const LinearCrossEntropyOptions& options = {});
/// The negated log-probability of each target class; shapes as in `cross_entropy`.
Tensor nll_loss(const Tensor& log_probabilities, const Tensor& target, const NllLossOptions& options = {});
/// The cross entropy of sigmoid(logits) against targets in [0, 1].
Tensor binary_cross_entropy_with_logits(const Tensor& logits, const Tensor& target,
                                        const BceWithLogitsOptions& options = {});
/// The squared difference.
Tensor mse_loss(const Tensor& input, const Tensor& target, Reduction reduction = Reduction::Mean);
/// The absolute difference.
Tensor l1_loss(const Tensor& input, const Tensor& target, Reduction reduction = Reduction::Mean);
/// Quadratic for a difference under `beta`, and beyond it linear with slope 1.
Tensor smooth_l1_loss(const Tensor& input, const Tensor& target, Reduction reduction = Reduction::Mean,
                      double beta = 1);
/// Quadratic for a difference under `delta`, and beyond it linear with slope `delta`.
Tensor huber_loss(const Tensor& input, const Tensor& target, Reduction reduction = Reduction::Mean, double delta = 1);

}  // namespace warmfuse

#pragma GCC visibility pop
