#include "block.h"

#include <algorithm>
#include <deque>

#include "checker.h"
#include "common/arithmetic.h"
#include "common/memory.cuh"
#include "common/signal.cuh"
#include "fiber.h"

using syncnorm::kernels::kWarpSize;

namespace {

constexpr size_t kSharedCapacity = 127 * 1024;

void run_current_thread();

struct Copy {
  void* target;
  const void* source;
  int bytes;
  size_t group;
};

}  // namespace

struct Thread {
  Fiber fiber{run_current_thread};
  Block* block;
  unsigned index;
  unsigned votes;        // at the last barrier
  unsigned shuffles;     // so far
  unsigned offered[2];   // in turn, since a lane can be one shuffle ahead of another
  size_t closed_groups;  // of copies
  std::deque<Copy> copies;
};

namespace {

Thread* current;
std::vector<Thread*> ready;
std::vector<Thread*> polling;   // ready too, but given fewer turns, which they would mostly waste
std::vector<Thread*> shuffled;  // a warp that goes on within the same turn
std::vector<std::unique_ptr<Thread>> spare_threads;
std::vector<std::unique_ptr<FencedMemory>> spare_memory;

template <typename T, typename... Args>
std::unique_ptr<T> reuse(std::vector<std::unique_ptr<T>>& spares, Args... args) {
  if (spares.empty()) return std::make_unique<T>(args...);
  std::unique_ptr<T> spare = std::move(spares.back());
  spares.pop_back();
  return spare;
}

void run_current_thread() {
  current->block->launch.run_thread();
  REQUIRE(current->copies.empty());  // they would land in another block's memory
  --current->block->running;
}

void resume(std::vector<Thread*>& pool, size_t chosen) {
  current = std::exchange(pool[chosen], pool.back());
  pool.pop_back();
  blockDim = current->block->launch.block_dim;
  threadIdx = {current->index % blockDim.x, current->index / blockDim.x % blockDim.y,
               current->index / blockDim.x / blockDim.y};
  blockIdx = current->block->index;
  gridDim = current->block->launch.blocks;
  current->fiber.resume();
}

// Returns how many of the threads voted.
unsigned arrive_and_wait(Barrier& barrier, unsigned threads, bool vote,
                         std::vector<Thread*>& released) {
  barrier.waiting.push_back(current);
  barrier.votes += vote;
  if (barrier.waiting.size() == threads) {
    for (Thread* thread : barrier.waiting) thread->votes = barrier.votes;
    released.insert(released.end(), barrier.waiting.begin(), barrier.waiting.end());
    barrier.waiting.clear();
    barrier.votes = 0;
  }
  current->fiber.pause();
  return current->votes;
}

unsigned sync_block(bool vote) {
  return arrive_and_wait(current->block->barrier, current->block->launch.threads(), vote, ready);
}

unsigned sync_warp(unsigned mask, bool vote) {
  REQUIRE(mask == ~0u);
  return arrive_and_wait(current->block->warps.at(current->index / kWarpSize), kWarpSize, vote,
                         shuffled);
}

unsigned shuffle(unsigned mask, unsigned word, unsigned source) {
  const unsigned turn = current->shuffles++ % 2;
  current->offered[turn] = word;
  sync_warp(mask, false);
  return current->block->threads[source]->offered[turn];
}

bool is_aligned(const void* address, int bytes) {
  return reinterpret_cast<uintptr_t>(address) % bytes == 0;
}

void copy_halves(void* target, const void* source) {
  const int first = one_of({0, 8}), second = 8 - first;
  memcpy(static_cast<char*>(target) + first, static_cast<const char*>(source) + first, 8);
  if (one_in(8)) yield_thread();
  memcpy(static_cast<char*>(target) + second, static_cast<const char*>(source) + second, 8);
}

}  // namespace

Block::Block(const Launch& launch, unsigned index)
    : launch(launch),
      index(index),
      slowness(one_of({1, 1, 1, 1, 1, 1, 2, 6})),
      running(launch.threads()),
      warps(launch.threads() / kWarpSize),
      memory(reuse(spare_memory, kSharedCapacity)),
      dynamic_shared(memory->place(launch.shared_bytes)) {
  memset(dynamic_shared, kPoison, launch.shared_bytes);
  memset(static_shared, kPoison, sizeof(static_shared));
  for (unsigned each = 0; each < launch.threads(); ++each) {
    Thread& thread = *threads.emplace_back(reuse(spare_threads));
    thread.block = this;
    thread.index = each;
    thread.shuffles = thread.closed_groups = 0;
    ready.push_back(&thread);
  }
}

Block::~Block() {
  std::ranges::move(threads, std::back_inserter(spare_threads));
  spare_memory.push_back(std::move(memory));
}

void run_one_turn() {
  auto& pool = ready.empty() || (!polling.empty() && one_in(16)) ? polling : ready;
  if (pool.empty()) return;
  size_t chosen = random_below(pool.size());
  while (pool[chosen]->block->slowness > 1 && !one_in(pool[chosen]->block->slowness)) {
    chosen = random_below(pool.size());
  }
  resume(pool, chosen);
  while (!shuffled.empty()) resume(shuffled, shuffled.size() - 1);
}

void yield_thread() {
  ready.push_back(current);
  current->fiber.pause();
}

void __syncthreads() { sync_block(false); }
int __syncthreads_and(int predicate) { return sync_block(!predicate) == 0; }
int __syncthreads_or(int predicate) { return sync_block(predicate) > 0; }

unsigned __shfl_down_sync(unsigned mask, unsigned word, int distance) {
  const bool has_source = current->index % kWarpSize + distance < kWarpSize;
  return shuffle(mask, word, current->index + has_source * distance);
}

unsigned __shfl_xor_sync(unsigned mask, unsigned word, int distance) {
  return shuffle(mask, word, current->index ^ distance);
}

int __any_sync(unsigned mask, int predicate) { return sync_warp(mask, predicate) > 0; }

void* dynamic_shared_memory() { return current->block->dynamic_shared; }

void* static_shared_memory(size_t bytes) {
  REQUIRE(bytes <= sizeof(Block::static_shared));
  return current->block->static_shared;
}

namespace syncnorm::kernels {

uint4 load_volatile(const uint4* source) {
  polling.push_back(current);
  current->fiber.pause();
  uint4 words;
  copy_halves(&words, source);
  return words;
}

void store_volatile(uint4* target, uint4 words) {
  yield_thread();
  copy_halves(target, &words);
}

void simulate_load(void* target, const void* source, int bytes) {
  REQUIRE(is_aligned(source, bytes));
  memcpy(target, source, bytes);
}

void simulate_store(void* target, const void* source, int bytes) {
  REQUIRE(is_aligned(target, bytes));
  memcpy(target, source, bytes);
}

// A copy spoils its target at once and fills it only when it is waited for, so both a slot reused
// too soon and one read too soon show.
void simulate_copy(void* shared_target, const void* source, int bytes) {
  REQUIRE(is_aligned(shared_target, bytes) && is_aligned(source, bytes));
  const size_t offset =
      static_cast<char*>(shared_target) - static_cast<char*>(dynamic_shared_memory());
  REQUIRE(offset < current->block->launch.shared_bytes);
  memset(shared_target, kPoison, bytes);
  current->copies.push_back({shared_target, source, bytes, current->closed_groups});
}

void close_copy_group() { ++current->closed_groups; }

void finish_copy_groups(size_t pending) {
  if (one_in(4)) yield_thread();
  std::deque<Copy>& copies = current->copies;
  while (!copies.empty() && copies.front().group + pending < current->closed_groups) {
    memcpy(copies.front().target, copies.front().source, copies.front().bytes);
    copies.pop_front();
  }
}

}  // namespace syncnorm::kernels
