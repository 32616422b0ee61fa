// What each checker provides to checker.cpp, which holds `main`, and what it gets from there.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <map>
#include <string>

#include "common/api.h"

// By their names on the command line.
using Sweeps = std::map<std::string, void (*)()>;
Sweeps sweeps();

// The device on the command line.
const syncnorm::kernels::Queue& queue();

// Names the case that a failure or a crash will be blamed on.
void begin_case(const std::string& description);
// Counts a case towards a path of the kernels, so that a test can tell if a sweep has lost one.
void reached(const std::string& path);

[[noreturn]] void fail(const char* condition, const char* file, int line);
#define REQUIRE(condition) ((condition) ? void() : fail(#condition, __FILE__, __LINE__))

// Seeded, and the same with every standard library.
int64_t random_below(int64_t end);
// From 1 to 2^bits, with each bit length equally likely.
int64_t random_size(int bits);

template <typename T>
T one_of(std::initializer_list<T> options) {
  return options.begin()[random_below(options.size())];
}

inline bool one_in(int chances) { return random_below(chances) == 0; }

inline syncnorm::kernels::DType random_dtype() {
  using syncnorm::kernels::DType;
  return one_of({DType::kFloat32, DType::kFloat16, DType::kBFloat16});
}
