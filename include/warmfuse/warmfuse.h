#pragma once

// The whole public API.

#include "warmfuse/autocast.h"
#include "warmfuse/autograd.h"
#include "warmfuse/checkpoint.h"
#include "warmfuse/distributed.h"
#include "warmfuse/func.h"
#include "warmfuse/grad_mode.h"
#include "warmfuse/grad_scaler.h"
#include "warmfuse/jit.h"
#include "warmfuse/nn.h"
#include "warmfuse/ops.h"
#include "warmfuse/optim.h"
#include "warmfuse/placement.h"
#include "warmfuse/precision.h"
#include "warmfuse/profiler.h"
#include "warmfuse/random.h"
#include "warmfuse/scan.h"
#include "warmfuse/shared_memory.h"
#include "warmfuse/stats.h"
#include "warmfuse/tensor.h"
#include "warmfuse/version.h"
