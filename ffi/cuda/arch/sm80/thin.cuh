#pragma once

#include "cuda/arch/mma_thin.cuh"
