#pragma once

// Plans what `choose` picks for the device on the command line, and runs no thread.
#include "batch_norm/on_chip/plan.h"

constexpr int64_t kMostElements = int64_t{1} << 38;  // more than any GPU holds

// For `resident` blocks on a multiprocessor whose registers suffice for `most_threads`.
void check_tiles(const syncnorm::kernels::batch_norm::on_chip::Plan& plan, int resident,
                 int most_threads);

void check_limits();
