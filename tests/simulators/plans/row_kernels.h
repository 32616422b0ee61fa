// The row norms' real kernels, compiled for the host in row_kernels.cpp.
#pragma once

#include "emulator.h"
#include "row_norm/stages.h"

namespace syncnorm::kernels::row_norm {

Emulation forward_emulation(Threads threads);
Emulation backward_emulation(Threads threads);

// Requires that the tables and the ring's stages each fill their own part of shared memory.
void check_staging(const Problem& problem, const Plan& plan);

}  // namespace syncnorm::kernels::row_norm
