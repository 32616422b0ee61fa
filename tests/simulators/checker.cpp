// Usage: checker SWEEP SEED MULTIPROCESSORS SHARED_BYTES CLUSTERS_OF_2 CLUSTERS_OF_4 CLUSTERS_OF_8
//
// Prints how many cases reached each path, or else the first case that failed.
#include "checker.h"

#include <cuda_runtime.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <random>

namespace {

syncnorm::kernels::Queue device_queue;
std::mt19937_64 generator;
std::string current_case;
std::map<std::string, int> cases_by_path;

[[noreturn]] void blame_current_case() {
  fprintf(stderr, "in %s\nlast thread: (%u, %u) of block %u\n", current_case.c_str(), threadIdx.x,
          threadIdx.y, blockIdx.x);
  _Exit(EXIT_FAILURE);
}

void report_crash(int signal) {
  fprintf(stderr, "%s: an overflow, a division by zero or a bad address\n", strsignal(signal));
  blame_current_case();
}

}  // namespace

const syncnorm::kernels::Queue& queue() { return device_queue; }

void begin_case(const std::string& description) {
  current_case = description;
  reached("any");
}

void reached(const std::string& path) { ++cases_by_path[path]; }

void fail(const char* condition, const char* file, int line) {
  fprintf(stderr, "%s:%d: not true: %s\n", file, line, condition);
  blame_current_case();
}

int64_t random_below(int64_t end) { return generator() % end; }

int64_t random_size(int bits) {
  const int64_t least = int64_t{1} << random_below(bits);
  return least + random_below(least + 1);
}

int main(int count, char** arguments) {
  REQUIRE(count == 8);
  const auto number = [&](int index) { return std::stoi(arguments[index]); };
  generator.seed(number(2));
  auto& limits = device_queue.limits;
  limits.multiprocessors = limits.resident_clusters[1] = number(3);
  limits.shared_bytes = number(4);
  for (int bits = 1; bits <= 3; ++bits) limits.resident_clusters[1 << bits] = number(4 + bits);

  for (int crash : {SIGILL, SIGTRAP, SIGFPE, SIGSEGV, SIGBUS, SIGABRT}) signal(crash, report_crash);
  sweeps().at(arguments[1])();
  for (const auto& [path, cases] : cases_by_path) printf("%s: %d\n", path.c_str(), cases);
}
