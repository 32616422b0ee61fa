// The sweeps of group norm's kernels.
#pragma once

void check_group_norm_on_chip();
void check_group_norm_as_planned();
void check_group_norm_limits();
