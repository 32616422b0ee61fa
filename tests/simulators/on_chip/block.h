// A resident block, whose threads take turns with those of all others in a seeded random order.
#pragma once

#include <cuda_runtime.h>

#include <memory>
#include <vector>

#include "fenced_memory.h"

struct Launch {
  unsigned blocks;
  dim3 block_dim;
  size_t shared_bytes;
  std::function<void()> run_thread;

  unsigned threads() const { return block_dim.x * block_dim.y * block_dim.z; }
};

struct Thread;

// Threads that wait for each other: a block's or a warp's.
struct Barrier {
  std::vector<Thread*> waiting;
  unsigned votes = 0;
};

struct Block {
  Block(const Launch& launch, unsigned index);
  Block(const Block&) = delete;
  ~Block();

  const Launch& launch;
  const unsigned index;
  const int slowness;  // it takes one in so many of its turns, so blocks overtake each other
  unsigned running;
  std::vector<std::unique_ptr<Thread>> threads;
  Barrier barrier;
  std::vector<Barrier> warps;
  std::unique_ptr<FencedMemory> memory;
  void* dynamic_shared;
  alignas(16) char static_shared[128];  // what plan.cpp allows for
};

// Runs some thread until it yields, waits or ends.
void run_one_turn();
