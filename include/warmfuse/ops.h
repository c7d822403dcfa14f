#pragma once

// Every op on tensors. Names, argument order, defaults and type promotion are PyTorch's; where PyTorch has many
// keyword arguments, an options struct takes them: `cross_entropy(logits, labels, {.label_smoothing = 0.1})`.
// A negative dimension counts from the end. Numbers are run-time values, so changing one compiles nothing.

#include "warmfuse/ops/activation.h"
#include "warmfuse/ops/arrangement.h"
#include "warmfuse/ops/collective.h"
#include "warmfuse/ops/convolution.h"
#include "warmfuse/ops/creation.h"
#include "warmfuse/ops/elementwise.h"
#include "warmfuse/ops/functional.h"
#include "warmfuse/ops/indexing.h"
#include "warmfuse/ops/layout.h"
#include "warmfuse/ops/losses.h"
#include "warmfuse/ops/pooling.h"
#include "warmfuse/ops/products.h"
#include "warmfuse/ops/reduction.h"
#include "warmfuse/ops/special.h"
#include "warmfuse/ops/statistics.h"
#include "warmfuse/ops/vectors.h"
