// Holds each launch against the device's limits, and runs its threads one after another.
#pragma once

#include <cuda_runtime.h>

#include <vector>

#include "checked_buffer.h"

enum class Threads { kNone, kAtTheEnds, kAll };

// What a kernel's declaration says, which the host compiler doesn't keep.
struct KernelBounds {
  int threads;
  size_t static_shared_bytes;
};

struct Emulation {
  Threads threads;
  std::function<KernelBounds(const void* kernel)> bounds_of;
  // No thread can wait at a barrier. Instead a block can have a dry run for each barrier, after
  // which its shared memory holds what the threads would have waited for.
  bool dry_runs = false;
  std::vector<CheckedBuffer*> buffers;
  // The blocks that follow a map's tail blocks. The first of them counts as an end of the grid too.
  unsigned main_blocks = 0;
};

// Applies to the launches that `body` makes.
void emulate(const Emulation& emulation, const std::function<void()>& body);

// Requires that an object in dynamic shared memory lies within the bytes that the launch asked for.
void require_within_launch_bytes(const void* object, size_t bytes);

// A dry run may read stale shared memory, and must leave no record.
bool in_dry_run();
