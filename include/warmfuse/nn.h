#pragma once

// Modules: the base classes, the usual layers, containers, and ways to initialise parameters.

#include "warmfuse/nn/activations.h"
#include "warmfuse/nn/containers.h"
#include "warmfuse/nn/convolution.h"
#include "warmfuse/nn/definitions.h"
#include "warmfuse/nn/init.h"
#include "warmfuse/nn/layers.h"
#include "warmfuse/nn/losses.h"
#include "warmfuse/nn/module.h"
#include "warmfuse/nn/pooling.h"
#include "warmfuse/nn/recurrent.h"
#include "warmfuse/nn/sequences.h"
#include "warmfuse/nn/transformer.h"
