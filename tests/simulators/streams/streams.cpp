// Checks that launches which share a workspace are ordered, in a model of CUDA's streams and
// events. No launch ever ends there, so only a stream's order or an event can part two of them.
#include <barrier>
#include <memory>
#include <thread>
#include <vector>

#include "batch_norm/comm/workspace.h"
#include "checker.h"

using namespace syncnorm::kernels;
using namespace syncnorm::kernels::batch_norm;

struct Event {
  std::set<int> launches;  // that precede this point
  unsigned long long capture = 0;
};

namespace {

using Stream = Event;                    // its end
using Handle = std::unique_ptr<Stream>;  // what a cudaStream_t points to; empty once destroyed

std::mutex model_mutex;
std::map<std::pair<const void*, unsigned long long>, int> last_launch;  // by memory and capture
int launches = 0, event_calls = 0;

Stream& stream_at(cudaStream_t handle) {
  thread_local Stream own;
  if (handle == cudaStreamPerThread) return own;
  REQUIRE(*static_cast<Handle*>(handle));
  return **static_cast<Handle*>(handle);
}

Queue new_stream(bool is_external) { return {new Handle(new Stream), {}, is_external}; }

const Queue kPerThread{cudaStreamPerThread, {}, true};

// Returns the memory that it used, from the group's workspace or else the stream's.
const void* launch_on(const Queue& queue, PeerComm* group) {
  const Lease lease = group ? group->workspace_for(queue) : local_workspace(0, queue);
  std::this_thread::yield();
  const std::lock_guard lock(model_mutex);
  Stream& stream = stream_at(queue.stream);
  int& last = last_launch[{lease.workspace.memory, stream.capture}];
  REQUIRE(last == 0 || stream.launches.contains(last));
  stream.launches.insert(last = ++launches);
  return lease.workspace.memory;
}

void with_and_without_group(void check(PeerComm*)) {
  begin_case("no group");
  check(nullptr);
  begin_case("a group");
  check(new PeerComm(0, 1, nullptr, 1.));
}

void check_threads(PeerComm* group) {
  constexpr int kThreads = 4;
  for (int generation = 0; generation < 3; ++generation) {  // later threads may reuse ids
    std::barrier all_running(kThreads);
    std::vector<const void*> memory(kThreads);
    std::vector<std::jthread> threads;
    for (const void*& own : memory) {
      threads.emplace_back([&] {
        all_running.arrive_and_wait();
        for (int i = 0; i < 20; ++i) own = launch_on(kPerThread, group);
        all_running.arrive_and_wait();
      });
    }
    threads.clear();
    REQUIRE(std::set(memory.begin(), memory.end()).size() == (group ? 1 : kThreads));
  }
}

void check_destroyed_streams(PeerComm* group) {
  const Queue own = new_stream(false), external = new_stream(true);
  Handle& handle = *static_cast<Handle*>(external.stream);
  std::set<const void*> memory;
  for (int round = 0; round < 100; ++round) {
    handle.reset(new Stream);
    memory.insert(launch_on(external, group));
    handle.reset();
    if (one_in(2)) launch_on(own, group);
  }
  REQUIRE(memory.size() == 1);
}

void check_captures(PeerComm* group) {
  const Queue queues[] = {new_stream(false), new_stream(false), new_stream(true), kPerThread};
  const auto launch_some = [&] {
    for (int i = random_below(8); i > 0; --i) launch_on(queues[random_below(4)], group);
  };
  for (unsigned long long capture = 1; capture < 40; ++capture) {
    launch_some();
    std::vector<Stream> before;
    for (const Queue& queue : queues) {
      before.push_back(std::exchange(stream_at(queue.stream), {{}, capture}));
    }
    launch_some();
    for (int i = 0; i < 4; ++i) stream_at(queues[i].stream) = before[i];
  }
}

void check_own_stream(PeerComm* group) {
  const Queue own = new_stream(false);
  for (int i = 0; i < 5; ++i) launch_on(own, group);
  REQUIRE(event_calls == 0);
}

}  // namespace

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph) {
  const std::lock_guard lock(model_mutex);
  *id = stream_at(handle).capture;
  *status = *id ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  *graph = reinterpret_cast<cudaGraph_t>(*id);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, int) {
  *event = new Event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  const std::lock_guard lock(model_mutex);
  ++event_calls;
  *event = stream_at(handle);
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event) {
  const std::lock_guard lock(model_mutex);
  ++event_calls;
  Stream& stream = stream_at(handle);
  REQUIRE(event->capture == stream.capture);
  stream.launches.insert(event->launches.begin(), event->launches.end());
  return cudaSuccess;
}

Sweeps sweeps() {
  return {{"threads", [] { with_and_without_group(check_threads); }},
          {"destroyed streams", [] { with_and_without_group(check_destroyed_streams); }},
          {"captures", [] { with_and_without_group(check_captures); }},
          {"own stream", [] { with_and_without_group(check_own_stream); }}};
}
