// Plans and launches one case of the row norms, and checks what the chosen threads did.
#pragma once

#include "row_cases.h"

namespace syncnorm::kernels::row_norm {

void check_forward(const Case& of, Threads threads);
void check_backward(const Case& of, Threads threads);

}  // namespace syncnorm::kernels::row_norm
