// The sweeps that run kernels.
#include <algorithm>

#include "batch_norm/on_chip/cross_block.cuh"
#include "batch_norm/preload.h"
#include "group_sweeps.h"
#include "limits_sweep.h"
#include "reference.h"

namespace {

using on_chip::kFallbackAfterNs;
using Steps = std::deque<Step>;  // one for each rank

// Lengths of a turn: one at which no wait expires, and one at which launches soon fall back.
constexpr uint64_t kShortTurnNs = 1, kLongTurnNs = kFallbackAfterNs / 20'000;
constexpr int kLargeBits = 15, kSmallBits = 12;

Steps draw_steps(const Layer& layer, const std::vector<Route>& routes, int size_bits) {
  Steps steps;
  std::string description = describe(layer);
  for (const Route route : routes) {
    const Step& step = steps.emplace_back(layer, random_approach(layer, route, size_bits));
    count_paths(layer, step.approach);
    description += describe(step.approach);
  }
  begin_case(description);
  return steps;
}

std::vector<Route> all_on_chip(int ranks) { return std::vector(ranks, Route::kOnChip); }

std::vector<Route> mixed_routes(int ranks) {
  std::vector<Route> routes = all_on_chip(ranks);
  if (one_in(2)) routes[random_below(ranks)] = one_of({Route::kStaged, Route::kEmpty});
  return routes;
}

Layer tracking_layer() {
  Layer layer = random_layer();
  layer.tracks = true;
  return layer;
}

void draw_room(Ranks& ranks) {
  for (Rank& rank : ranks) rank.gpu.room = one_of<size_t>({1, 2, 5, kRoomForAll, kRoomForAll});
}

void enqueue(Steps& steps, Ranks& ranks) {
  for (size_t rank = 0; rank < steps.size(); ++rank) steps[rank].enqueue(ranks[rank]);
}

void run_forward(Steps& steps, Ranks& ranks) {
  for (size_t rank = 0; rank < steps.size(); ++rank) steps[rank].enqueue_forward(ranks[rank]);
  run_gpus(one_of({kShortTurnNs, kLongTurnNs}));
}

std::string take_results(Steps& steps) {
  std::string bits;
  for (Step& step : steps) bits += step.result_bits(), step.reset();
  return bits;
}

void require_no_alarm(const Ranks& ranks) {
  for (const Rank& rank : ranks) {
    REQUIRE(rank.failure.kind == PeerFailure::Kind::kNone && !rank.report.pending && !rank.halted);
  }
}

void require_failed(const Step& step) {
  REQUIRE(step.tracked_nothing());
  REQUIRE(step.output.is_all_nan() || step.approach.route != Route::kOnChip);
  REQUIRE(step.grad_input.is_all_nan() || step.approach.route != Route::kOnChip);
  REQUIRE(step.moments.is_all_nan());
}

// So that a NaN has to have been written.
void zero_results(Step& step) {
  for (Tensor* result : {&step.output, &step.grad_input, &step.moments}) {
    result->fill([](int64_t) { return 0.f; });
  }
}

// Backward may launch only the kernels that preload.h has loaded.
void check_lone_rank(Route route, int rounds, int size_bits, Layer (*draw_layer)() = random_layer) {
  Ranks ranks(1);
  Gpu& gpu = ranks[0].gpu;
  if (route == Route::kStagedKernels) gpu.runs_stages = true;
  for (int round = 0; round < rounds; ++round) {
    const Layer layer = draw_layer();
    Steps steps = draw_steps(layer, {route}, size_bits);
    gpu.needs_loaded_kernels = false;
    steps[0].enqueue_forward(ranks[0]);
    loaded_kernels.clear();
    load_parameter_gradients(layer.dtype);
    load_data_gradient(layer.dtype);
    on_chip::load_backward(layer.dtype);
    gpu.needs_loaded_kernels = true;
    steps[0].enqueue_backward(ranks[0]);
    run_gpus(kShortTurnNs);
    require_correct(steps);
  }
  require_no_alarm(ranks);
}

void check_values() { check_lone_rank(Route::kOnChip, 450, kLargeBits); }

void check_stages() { check_lone_rank(Route::kStagedKernels, 300, kLargeBits - 1); }

void check_scaled_stages() {
  check_lone_rank(Route::kStagedKernels, 300, kLargeBits - 1, random_scaled_layer);
}

void check_masked_stages() {
  check_lone_rank(Route::kStagedKernels, 400, kLargeBits - 1, random_masked_layer);
}

void check_stealing() {
  Ranks ranks(1);
  for (int round = 0; round < 60; ++round) {
    Steps steps = draw_steps(random_layer(), all_on_chip(1), kLargeBits - 1);
    std::string with_room_for_all;
    for (const size_t room : {kRoomForAll, size_t{1}, one_of<size_t>({2, 3, 7})}) {
      ranks[0].gpu.room = room;
      enqueue(steps, ranks);
      run_gpus(kShortTurnNs);
      if (room == kRoomForAll) require_correct(steps);
      const std::string bits = take_results(steps);
      if (room == kRoomForAll) with_room_for_all = bits;
      REQUIRE(bits == with_room_for_all);
    }
  }
}

// Several layers are queued at once, so a rank can run ahead. With long turns, launches fall back
// at all kinds of moments.
void check_peers() {
  for (int round = 0; round < 15; ++round) {
    Ranks ranks(2 + round % 3);
    draw_room(ranks);
    std::deque<Steps> layers;
    for (int layer = 0; layer < 3; ++layer) {
      layers.push_back(draw_steps(random_layer(), mixed_routes(ranks.size()), kSmallBits));
      enqueue(layers.back(), ranks);
    }
    run_gpus(one_of({kShortTurnNs, kLongTurnNs, 10 * kLongTurnNs}));
    for (const Steps& steps : layers) require_correct(steps);
    require_no_alarm(ranks);
  }
}

void check_late_rank() {
  for (int round = 0; round < 20; ++round) {
    Ranks ranks(2);
    const int late = round % 2;
    std::vector<Route> routes = all_on_chip(2);
    routes[late] = one_of({Route::kOnChip, Route::kOnChip, Route::kStaged, Route::kEmpty});
    Steps steps = draw_steps(random_layer(), routes, kSmallBits + 1);
    enqueue(steps, ranks);
    run_gpus(kShortTurnNs);
    require_correct(steps);
    const std::string on_time = take_results(steps);

    draw_room(ranks);
    Rank& early = ranks[1 - late];
    steps[1 - late].enqueue(early);
    for (const int launch : {3, 4}) {
      // The fallback flag tells this launch's finalizer from the previous one's.
      ranks[late].gpu.hold_until([&early, raised = 2u * launch] {
        return early.workspace.memory->fallback_flag == raised &&
               early.gpu.only_last_block_is_resident();
      });
      launch == 3 ? steps[late].enqueue_forward(ranks[late])
                  : steps[late].enqueue_backward(ranks[late]);
    }
    run_gpus(kLongTurnNs);
    REQUIRE(take_results(steps) == on_time);
    require_no_alarm(ranks);
  }
}

void check_missing_rank() {
  constexpr uint64_t kTimeoutNs = 10 * kFallbackAfterNs;
  for (int round = 0; round < 10; ++round) {
    Ranks ranks(2 + round % 2, kTimeoutNs);
    draw_room(ranks);
    Steps steps = draw_steps(tracking_layer(), mixed_routes(ranks.size()), kSmallBits);
    const int missing = random_below(ranks.size());
    for (const bool has_failed : {false, true}) {
      const uint64_t start = now_ns();
      for (int rank = 0; rank < std::ssize(ranks); ++rank) {
        zero_results(steps[rank]);
        if (rank != missing) steps[rank].enqueue(ranks[rank]);
      }
      run_gpus(has_failed ? kShortTurnNs : kLongTurnNs / 2);
      REQUIRE(has_failed ? now_ns() - start < kFallbackAfterNs : now_ns() - start >= kTimeoutNs);
      for (int rank = 0; rank < std::ssize(ranks); ++rank) {
        if (rank == missing) continue;
        const PeerFailure& failure = ranks[rank].failure;
        REQUIRE(failure.kind == PeerFailure::Kind::kMissing && failure.rank == missing);
        REQUIRE(failure.tag == steps[rank].tag && failure.channels == steps[rank].layer.channels);
        require_failed(steps[rank]);
      }
    }
  }
}

// The clock is set back while a rank waits. The other then comes in time, or never.
void check_clock_step() {
  constexpr uint64_t kTimeoutNs = 40 * kFallbackAfterNs, kStepAfterNs = kTimeoutNs / 4;
  for (const Route route : {Route::kOnChip, Route::kStaged}) {
    for (const bool comes : {true, false}) {
      Ranks ranks(2, kTimeoutNs);
      Steps steps = draw_steps(tracking_layer(), {route, Route::kStaged}, kSmallBits);
      const uint64_t start = now_ns();
      steps[0].enqueue(ranks[0]);
      ranks[1].gpu.hold_until([=] { return now_ns() - start > kStepAfterNs; });
      ranks[1].gpu.then([] { set_clock_back(1000 * kTimeoutNs); });
      ranks[1].gpu.hold_until([=] { return now_ns() - start > 2 * kStepAfterNs; });
      if (comes) steps[1].enqueue(ranks[1]);
      run_gpus(kLongTurnNs);
      if (comes) {
        require_no_alarm(ranks);
        require_correct(steps);
      } else {
        REQUIRE(ranks[0].failure.kind == PeerFailure::Kind::kMissing);
        REQUIRE(now_ns() - start >= kTimeoutNs && now_ns() - start < 3 * kTimeoutNs);
      }
    }
  }
}

void check_other_width() {
  for (int round = 0; round < 10; ++round) {
    Ranks ranks(2);
    draw_room(ranks);
    Layer layer = tracking_layer();
    Steps steps = draw_steps(layer, {Route::kOnChip}, kSmallBits);
    layer.channels += layer.channels > 8 && one_in(2) ? -8 : 8;
    const Route route = one_of({Route::kOnChip, Route::kOnChip, Route::kEmpty});
    steps.emplace_back(layer, random_approach(layer, route, kSmallBits));
    for (Step& step : steps) zero_results(step);
    enqueue(steps, ranks);
    run_gpus(kShortTurnNs);
    for (const int rank : {0, 1}) {
      const PeerFailure& failure = ranks[rank].failure;
      REQUIRE(failure.kind == PeerFailure::Kind::kOtherWidth && failure.rank == 1 - rank);
      REQUIRE(failure.channels == steps[rank].layer.channels);
      REQUIRE(failure.rank_channels == steps[1 - rank].layer.channels);
      require_failed(steps[rank]);
    }
  }
}

void check_other_tag() {
  for (int round = 0; round < 8; ++round) {
    Ranks ranks(2 + round % 2);
    draw_room(ranks);
    Steps steps = draw_steps(tracking_layer(), all_on_chip(ranks.size()), kSmallBits);
    int& odd_tag = steps[random_below(steps.size())].tag;
    ++odd_tag;
    run_forward(steps, ranks);
    for (size_t rank = 0; rank < ranks.size(); ++rank) {
      const Report& report = ranks[rank].report;
      REQUIRE(ranks[rank].halted && report.pending && report.mismatch.own_tag == steps[rank].tag);
      REQUIRE(report.mismatch.sums.ranks == ranks.size() && steps[rank].tracked_nothing());
    }
    --odd_tag;
    run_forward(steps, ranks);  // still halted, since no host has taken the report
    for (const Step& step : steps) REQUIRE(step.tracked_nothing());
  }
}

void check_non_finite_value() {
  for (int round = 0; round < 30; ++round) {
    Ranks ranks(1 + round % 3);
    draw_room(ranks);
    Steps steps = draw_steps(tracking_layer(), all_on_chip(ranks.size()), kSmallBits);
    Step& spoilt = steps[random_below(steps.size())];
    const int64_t element = random_below(spoilt.input.size);
    spoilt.input.set(element, one_of({NAN, INFINITY, -INFINITY}));
    run_forward(steps, ranks);
    for (const Step& step : steps) {
      REQUIRE(step.tracked_nothing());
      for (int64_t i = 0; i < step.output.size; ++i) {
        REQUIRE(isfinite(step.output[i]) == (step.channel_of(i) != spoilt.channel_of(element)));
      }
    }
    require_no_alarm(ranks);
  }
}

void check_wide_exchange() {
  for (const int channels :
       {kWorkspaceChannels, kWorkspaceChannels + 1, 2 * kWorkspaceChannels + 700}) {
    begin_case(std::to_string(channels) + " channels");
    constexpr int kRanks = 3, kTag = 9;
    Ranks ranks(kRanks);
    std::vector<double> messages[kRanks], expected(2 * channels + 1);
    for (int rank = 0; rank < kRanks; ++rank) {
      for (double& total : expected) total += messages[rank].emplace_back(random_size(30));
      messages[rank].insert(messages[rank].end(), {1, kTag, kTag * kTag});
      exchange_with_peers(messages[rank].data(), channels, kTag, ranks[rank].workspace,
                          ranks[rank].gpu.queue());
    }
    run_gpus(kShortTurnNs);
    expected.insert(expected.end(), {kRanks, kRanks * kTag, kRanks * kTag * kTag});
    for (const std::vector<double>& message : messages) REQUIRE(message == expected);
  }
}

// The vectors that a warp's first store writes, and those of its second.
void check_contiguous_packets() {
  begin_case("one warp's channels");
  Ranks ranks(2);
  std::vector<std::vector<double>> messages(2, std::vector(2 * kWarpSize + kTrailerValues, 1.));
  for (const int rank : {0, 1}) {
    exchange_with_peers(messages[rank].data(), kWarpSize, 0, ranks[rank].workspace,
                        ranks[rank].gpu.queue());
  }
  run_gpus(kShortTurnNs);
  const Slot& from_other = ranks[0].workspace.receive_buffers[0][2 + 1];  // in epoch 1
  for (const SplitPacket* half : {from_other.channels, from_other.second_halves}) {
    REQUIRE(reinterpret_cast<uintptr_t>(half) % 128 == 0);
    const auto* const vectors = reinterpret_cast<const uint4*>(half);
    for (int i = 0; i <= kWarpSize; ++i) REQUIRE(vectors[i].y == (i < kWarpSize));
  }
}

}  // namespace

Sweeps sweeps() {
  return {{"values", check_values},
          {"stages", check_stages},
          {"scaled stages", check_scaled_stages},
          {"masked stages", check_masked_stages},
          {"activations", check_activations},
          {"stealing", check_stealing},
          {"peers", check_peers},
          {"late rank", check_late_rank},
          {"missing rank", check_missing_rank},
          {"clock step", check_clock_step},
          {"other width", check_other_width},
          {"other tag", check_other_tag},
          {"non-finite value", check_non_finite_value},
          {"wide exchange", check_wide_exchange},
          {"contiguous packets", check_contiguous_packets},
          {"limits", check_limits},
          {"group norm on chip", check_group_norm_on_chip},
          {"group norm as planned", check_group_norm_as_planned},
          {"group norm limits", check_group_norm_limits}};
}
