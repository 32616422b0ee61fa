// Checks the row norms' plans by running the real kernels on arrays that record each access.
#include "row_passes.h"

namespace syncnorm::kernels::row_norm {
namespace {

void check_as_given(const Case& of, Threads threads) {
  begin_case(describe(of));
  check_forward(of, threads);
  check_backward(of, threads);
}

// Each segment takes a block of its own, so there are many only where no thread runs.
void check(const Case& of, Threads threads) {
  const int64_t segments = random_size(threads == Threads::kNone ? 16 : 3);
  check_as_given(one_in(2) ? with_extras(of, segments) : of, threads);
}

int largest_cluster() {
  int cluster = kMaxCluster;
  while (queue().limits.resident_clusters[cluster] == 0) cluster /= 2;
  return cluster;
}

// These are where a row outgrows a team, a block or a cluster.
void check_around_powers_of_two(Format format) {
  const int lanes = lanes_of(format);
  const int widest_backward = largest_cluster() * kMaxBackwardThreads * backward_chunks(format);
  for (int power = 1; power <= max(widest_backward, 4096); power *= 2) {
    const int64_t rows = power * lanes < 4096 ? 2 + random_below(4) : 1;
    for (const int chunks : {power, power + 1})
      check(in_chunks(rows, chunks, lanes), Threads::kAll);
  }
}

// The widest row that forward keeps on the chip, and the next.
void check_around_widest_forward(Format format) {
  for (const Form form : {Form::kPlain, Form::kDual}) {
    const int threads = form == Form::kDual ? kMaxGreedyThreads : kMaxForwardThreads;
    const int widest = largest_cluster() * threads * forward_chunks(format);
    for (const int chunks : {widest, widest + 1}) {
      const Case of = in_chunks(1, chunks, lanes_of(format), form);
      begin_case(describe(of));
      check_forward(of, Threads::kAll);
    }
  }
}

// Segments of rows that neither pass keeps on the chip.
void check_widest_segments() {
  const int chunks = largest_cluster() * kMaxGreedyThreads * forward_chunks(Format::kOneOfAny) + 1;
  for (const Form form : {Form::kTwoOutputs, Form::kGateFirst, Form::kGateLast}) {
    check_as_given(with_extras(in_chunks(2, chunks, 1, form), 2), Threads::kAll);
  }
}

// A scale alone must narrow the format. Few random cases have one and are otherwise aligned.
void check_odd_scales(int lanes) {
  for (const int gap : {1, 2, 4}) {
    for (const Placement placement : {Placement{gap, 0}, Placement{0, gap}}) {
      for (const auto which : {&Case::input_scale, &Case::scale, &Case::shift}) {
        Case of = with_extras(in_chunks(4, 3, lanes, Form::kAdd), 2);
        of.input_scale = of.scale = of.shift = std::nullopt;
        of.*which = Scale{.varies = true, .uniform = false, .odd = true};
        of.odd_dtype = one_of({of.dtype, random_dtype()});
        of.odd_scale_placement = placement;
        check_as_given(of, Threads::kAll);
      }
    }
  }
}

// Backward's blocks each take several rows only once the device is full.
void check_many_rows() {
  const int64_t multiprocessors = queue().limits.multiprocessors;
  check(in_chunks(multiprocessors * kMaxStages * kMaxBackwardThreads / 4 + 1, 3, 1), Threads::kAll);
  if (multiprocessors > 16) return;  // wide rows would take too long to fill it
  for (const int64_t chunks : {100, 1025, 4097, 20'001}) {
    const int64_t rows =
        2 * multiprocessors * kMaxBackwardThreads * backward_chunks(Format::kOneOfAny) / chunks + 1;
    check(in_chunks(rows, chunks, 1), Threads::kAll);
  }
}

}  // namespace
}  // namespace syncnorm::kernels::row_norm

using namespace syncnorm::kernels;
using namespace syncnorm::kernels::row_norm;

// Runs every thread of each launch.
void check_coverage() {
  for (const Format format : {Format::kOneOfAny, Format::kFourOfAny, Format::kEightFloat16}) {
    check_around_powers_of_two(format);
    check_around_widest_forward(format);
  }
  check_widest_segments();
  for (const int lanes : {4, 8}) check_odd_scales(lanes);
  check_many_rows();
  for (int cases = 0; cases < 100; ++cases) check(random_case(11, 8000), Threads::kAll);
}

// Plans and launches far more shapes, and runs no thread.
void check_limits() {
  for (const int lanes : {1, 4, 8}) {
    // Every width at first, and then both sides of each multiple of a warp.
    for (int64_t chunks = 1; chunks < 70'000;
         chunks += chunks < 1024 || chunks % 32 == 0 ? 1 : 31) {
      check(in_chunks(random_size(16), chunks, lanes), Threads::kNone);
    }
  }
  for (int cases = 0; cases < 10'000; ++cases) {
    check(random_case(32, int64_t{1} << 36), Threads::kNone);
  }
}

// Runs the threads at the ends of each grid.
void check_huge_shapes() {
  constexpr int64_t kPast32Bits = (int64_t{1} << 32) + 8;
  for (const auto& [rows, width] : {std::pair<int64_t, int64_t>{65'536, 65'536},
                                    {8200, 262'144},
                                    {2049, 1'048'584},
                                    {kPast32Bits / 4096 + 1, 4096},
                                    {kPast32Bits / 256 + 1, 256}}) {
    for (const int lanes : {1, 4, 8}) {
      // Narrow chunks on few multiprocessors leave one thread seconds of work.
      const bool quick = lanes * queue().limits.multiprocessors >= 128;
      check(in_chunks(rows, width / lanes, lanes), quick ? Threads::kAtTheEnds : Threads::kNone);
    }
  }
  const Case one_row = in_chunks(1, kPast32Bits / 8, 8, Form::kPlain);
  // In a smaller cluster, one thread's share of this row would take seconds.
  check_as_given(one_row, largest_cluster() == kMaxCluster ? Threads::kAtTheEnds : Threads::kNone);
}

Sweeps sweeps() {
  return {{"coverage", check_coverage}, {"limits", check_limits}, {"huge", check_huge_shapes}};
}
