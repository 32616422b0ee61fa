// Batch norm in float64.
#pragma once

#include "activations.h"
#include "step.h"

// dz and dz * (x - mean)
double2 gradient_terms(const Step& step, int64_t element);

// Requires that every rank's results are those of the whole batch, and that the ranks agree.
void require_correct(const std::deque<Step>& steps);
