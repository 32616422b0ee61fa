// The activations in float64, by their textbook formulas.
#pragma once

#include <string>

#include "common/activation.h"

syncnorm::kernels::Activation random_activation();
std::string name_of(syncnorm::kernels::Activation activation);

double activated(syncnorm::kernels::Activation activation, double z);

// `side` says which piece of the function to take. It differs from `z` by no more than a rounding.
double derivative(syncnorm::kernels::Activation activation, double z, double side);

// Holds the kernels' formulas against those, over all of float32's range.
void check_activations();
