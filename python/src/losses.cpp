// The losses. PyTorch has deprecated arguments before `reduction`, so from there on most take only keywords.

#include "warmfuse/nn/losses.h"

#include "binding.h"
#include "lengths.h"
#include "spelling.h"

namespace warmfuse::python {

template <>
struct Spelling<KlReduction> {
  static constexpr std::string_view option = "reduction";
  static constexpr std::array names = {std::pair("none", KlReduction::None), std::pair("mean", KlReduction::Mean),
                                       std::pair("sum", KlReduction::Sum),
                                       std::pair("batchmean", KlReduction::BatchMean)};
};

namespace {

using std::int64_t;
using std::string_view;

void bind_common_losses(nb::module_& m) {
  m.def(
      "cross_entropy",
      [](const Tensor& input, const Tensor& target, const MaybeTensor& weight, int64_t ignore_index,
         string_view reduction, double label_smoothing) {
        return cross_entropy(input, target,
                             {.weight = or_undefined(weight),
                              .ignore_index = ignore_index,
                              .reduction = named<Reduction>("cross_entropy", reduction),
                              .label_smoothing = label_smoothing});
      },
      "input"_a, "target"_a, "weight"_a = nb::none(), nb::kw_only(), "ignore_index"_a = -100, "reduction"_a = "mean",
      "label_smoothing"_a = 0.0, records);
  m.def(
      "linear_cross_entropy",
      [](const Tensor& input, const Tensor& linear_weight, const Tensor& target, const MaybeTensor& linear_bias,
         const MaybeTensor& weight, string_view reduction, std::optional<int64_t> ignore_index, double label_smoothing,
         nb::handle /*options*/) {
        return linear_cross_entropy(input, linear_weight, target,
                                    {.linear_bias = or_undefined(linear_bias),
                                     .weight = or_undefined(weight),
                                     .reduction = named<Reduction>("linear_cross_entropy", reduction),
                                     .ignore_index = ignore_index,
                                     .label_smoothing = label_smoothing});
      },
      "input"_a, "linear_weight"_a, "target"_a, nb::kw_only(), "linear_bias"_a = nb::none(), "weight"_a = nb::none(),
      "reduction"_a = "mean", "ignore_index"_a = nb::none(), "label_smoothing"_a = 0.0, "options"_a = nb::none(),
      records,
      "The cross entropy of a linear layer's logits. It chooses its chunks itself, so `options` changes nothing.");
  m.def(
      "nll_loss",
      [](const Tensor& input, const Tensor& target, const MaybeTensor& weight, int64_t ignore_index,
         string_view reduction) {
        return nll_loss(input, target,
                        {.weight = or_undefined(weight),
                         .ignore_index = ignore_index,
                         .reduction = named<Reduction>("nll_loss", reduction)});
      },
      "input"_a, "target"_a, "weight"_a = nb::none(), nb::kw_only(), "ignore_index"_a = -100, "reduction"_a = "mean",
      records);
  m.def(
      "binary_cross_entropy_with_logits",
      [](const Tensor& input, const Tensor& target, const MaybeTensor& weight, string_view reduction,
         const MaybeTensor& pos_weight) {
        return binary_cross_entropy_with_logits(
            input, target,
            {.weight = or_undefined(weight),
             .reduction = named<Reduction>("binary_cross_entropy_with_logits", reduction),
             .pos_weight = or_undefined(pos_weight)});
      },
      "input"_a, "target"_a, "weight"_a = nb::none(), nb::kw_only(), "reduction"_a = "mean",
      "pos_weight"_a = nb::none(), records);
  for (const auto& [name, loss] : {std::pair("mse_loss", &mse_loss), std::pair("l1_loss", &l1_loss),
                                   std::pair("soft_margin_loss", &soft_margin_loss),
                                   std::pair("multilabel_margin_loss", &multilabel_margin_loss)}) {
    m.def(
        name,
        [name, loss](const Tensor& input, const Tensor& target, string_view reduction) {
          return loss(input, target, named<Reduction>(name, reduction));
        },
        "input"_a, "target"_a, nb::kw_only(), "reduction"_a = "mean", records);
  }
  const auto with_threshold = [](const char* name, decltype(&huber_loss) loss) {
    return [=](const Tensor& input, const Tensor& target, string_view reduction, double threshold) {
      return loss(input, target, named<Reduction>(name, reduction), threshold);
    };
  };
  m.def("smooth_l1_loss", with_threshold("smooth_l1_loss", smooth_l1_loss), "input"_a, "target"_a, nb::kw_only(),
        "reduction"_a = "mean", "beta"_a = 1.0, records);
  m.def("huber_loss", with_threshold("huber_loss", huber_loss), "input"_a, "target"_a, "reduction"_a = "mean",
        "delta"_a = 1.0, records);
}

void bind_margin_losses(nb::module_& m) {
  m.def(
      "hinge_embedding_loss",
      [](const Tensor& input, const Tensor& target, double margin, string_view reduction) {
        return hinge_embedding_loss(input, target, margin, named<Reduction>("hinge_embedding_loss", reduction));
      },
      "input"_a, "target"_a, "margin"_a = 1.0, nb::kw_only(), "reduction"_a = "mean", records);
  for (const auto& [name, loss] : {std::pair("margin_ranking_loss", &margin_ranking_loss),
                                   std::pair("cosine_embedding_loss", &cosine_embedding_loss)}) {
    m.def(
        name,
        [name, loss](const Tensor& a, const Tensor& b, const Tensor& target, double margin, string_view reduction) {
          return loss(a, b, target, margin, named<Reduction>(name, reduction));
        },
        "input1"_a, "input2"_a, "target"_a, "margin"_a = 0.0, nb::kw_only(), "reduction"_a = "mean", records);
  }
  m.def(
      "multi_margin_loss",
      [](const Tensor& input, const Tensor& target, int64_t p, double margin, const MaybeTensor& weight,
         string_view reduction) {
        return multi_margin_loss(input, target,
                                 {.p = p,
                                  .margin = margin,
                                  .weight = or_undefined(weight),
                                  .reduction = named<Reduction>("multi_margin_loss", reduction)});
      },
      "input"_a, "target"_a, "p"_a = 1, "margin"_a = 1.0, "weight"_a = nb::none(), nb::kw_only(),
      "reduction"_a = "mean", records);
  m.def(
      "triplet_margin_loss",
      [](const Tensor& anchor, const Tensor& positive, const Tensor& negative, double margin, double p, double eps,
         bool swap, string_view reduction) {
        return triplet_margin_loss(anchor, positive, negative,
                                   {.margin = margin,
                                    .p = p,
                                    .eps = eps,
                                    .swap = swap,
                                    .reduction = named<Reduction>("triplet_margin_loss", reduction)});
      },
      "anchor"_a, "positive"_a, "negative"_a, "margin"_a = 1.0, "p"_a = 2.0, "eps"_a = 1e-6, "swap"_a = false,
      nb::kw_only(), "reduction"_a = "mean", records);
}

void bind_likelihoods(nb::module_& m) {
  for (const auto& [name, loss] : {std::pair("binary_cross_entropy", &binary_cross_entropy),
                                   std::pair("multilabel_soft_margin_loss", &multilabel_soft_margin_loss)}) {
    m.def(
        name,
        [name, loss](const Tensor& input, const Tensor& target, const MaybeTensor& weight, string_view reduction) {
          return loss(input, target, or_undefined(weight), named<Reduction>(name, reduction));
        },
        "input"_a, "target"_a, "weight"_a = nb::none(), nb::kw_only(), "reduction"_a = "mean", records);
  }
  m.def(
      "kl_div",
      [](const Tensor& input, const Tensor& target, string_view reduction, bool log_target) {
        return kl_div(input, target, named<KlReduction>("kl_div", reduction), log_target);
      },
      "input"_a, "target"_a, nb::kw_only(), "reduction"_a = "mean", "log_target"_a = false, records);
  m.def(
      "poisson_nll_loss",
      [](const Tensor& input, const Tensor& target, bool log_input, bool full, double eps, string_view reduction) {
        return poisson_nll_loss(input, target,
                                {.log_input = log_input,
                                 .full = full,
                                 .eps = eps,
                                 .reduction = named<Reduction>("poisson_nll_loss", reduction)});
      },
      "input"_a, "target"_a, "log_input"_a = true, "full"_a = false, nb::kw_only(), "eps"_a = 1e-8,
      "reduction"_a = "mean", records);
  m.def(
      "gaussian_nll_loss",
      [](const Tensor& input, const Tensor& target, const Operand& variance, bool full, double eps,
         string_view reduction) {
        return gaussian_nll_loss(
            input, target, variance,
            {.full = full, .eps = eps, .reduction = named<Reduction>("gaussian_nll_loss", reduction)});
      },
      "input"_a, "target"_a, "var"_a, "full"_a = false, "eps"_a = 1e-6, "reduction"_a = "mean", records);
  m.def(
      "ctc_loss",
      [](const Tensor& log_probs, const Tensor& targets, const Lengths& input_lengths, const Lengths& target_lengths,
         int64_t blank, string_view reduction, bool zero_infinity) {
        return ctc_loss(
            log_probs, targets, lengths_tensor(input_lengths), lengths_tensor(target_lengths),
            {.blank = blank, .reduction = named<Reduction>("ctc_loss", reduction), .zero_infinity = zero_infinity});
      },
      "log_probs"_a, "targets"_a, "input_lengths"_a, "target_lengths"_a, "blank"_a = 0, "reduction"_a = "mean",
      "zero_infinity"_a = false, waits);
}

}  // namespace

void bind_losses(nb::module_& functional) {
  bind_common_losses(functional);
  bind_margin_losses(functional);
  bind_likelihoods(functional);
}

}  // namespace warmfuse::python
