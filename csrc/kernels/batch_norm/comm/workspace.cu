#include <map>
#include <mutex>
#include <thread>
#include <tuple>
#include <vector>

#include "batch_norm/comm/workspace.h"
#include "common/arithmetic.h"
#include "common/capture.cuh"

namespace syncnorm::kernels::batch_norm {
namespace {

// Not from torch's allocator, whose graph pools must not hold memory that outlives a call.
WorkspaceLayout* new_memory() {
  const RelaxedCapture relaxed;
  WorkspaceLayout* memory = nullptr;
  cudaStream_t stream = nullptr;
  const cudaError_t allocated = cudaMalloc(&memory, sizeof(WorkspaceLayout));
  if (allocated == cudaErrorMemoryAllocation) {
    throw std::runtime_error(
        "syncnorm: CUDA is out of memory. A norm needs " +
        std::to_string(ceil_div(sizeof(WorkspaceLayout), 1 << 20)) +
        " MiB outside torch's allocator for each stream and each CUDA graph that it runs in; "
        "torch.cuda.empty_cache() may make room.");
  }
  check_cuda(allocated);
  check_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  check_cuda(cudaMemsetAsync(memory, 0, sizeof(WorkspaceLayout), stream));
  check_cuda(cudaStreamSynchronize(stream));
  check_cuda(cudaStreamDestroy(stream));
  return memory;
}

Workspace workspace_in(WorkspaceLayout* at) { return {at, 0, 1, {at->local_receive_buffer}}; }

// Each stream has a workspace. So has each graph, which may be replayed on any stream.
class LocalWorkspaces {
 public:
  static LocalWorkspaces& instance() {
    static auto* const all = new LocalWorkspaces;  // graphs may be destroyed after statics are
    return *all;
  }

  Lease lease(int device, const Queue& queue) {
    const auto stream = static_cast<cudaStream_t>(queue.stream);
    const auto thread =
        stream == cudaStreamPerThread ? std::this_thread::get_id() : std::thread::id();
    std::unique_lock lock(mutex_);
    Use& use = streams_[{device, stream, thread}];
    lock.unlock();  // CUDA may call give_back meanwhile; only the stream's own thread has `use`
    // A new stream or thread may inherit the key of one whose kernels are still running.
    return {workspace_in(find(use, device, stream)),
            queue.is_external ? use.order.next_turn(queue) : LaunchOrder::Turn()};
  }

 private:
  struct Use {
    std::once_flag allocated;
    WorkspaceLayout* eager = nullptr;
    WorkspaceLayout* captured = nullptr;
    unsigned long long capture = 0;
    LaunchOrder order;
  };
  struct Loan {
    int device;
    WorkspaceLayout* memory;
  };

  WorkspaceLayout* find(Use& use, int device, cudaStream_t stream) {
    const Capture capture = capture_of(stream);
    if (!capture.graph) {
      std::call_once(use.allocated, [&] { use.eager = take(device); });
      return use.eager;
    }
    if (use.capture != capture.id) {
      use.captured = lend_to(capture.graph, device);
      use.capture = capture.id;
    }
    return use.captured;
  }

  WorkspaceLayout* take(int device) {
    std::unique_lock lock(mutex_);
    std::vector<WorkspaceLayout*>& spare = spare_[device];
    if (spare.empty()) return lock.unlock(), new_memory();
    WorkspaceLayout* const memory = spare.back();
    spare.pop_back();
    return memory;
  }

  WorkspaceLayout* lend_to(cudaGraph_t graph, int device) {
    WorkspaceLayout* const memory = take(device);
    cudaUserObject_t object;
    check_cuda(cudaUserObjectCreate(&object, new Loan{device, memory}, give_back, 1,
                                    cudaUserObjectNoDestructorSync));
    check_cuda(cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove));
    return memory;
  }

  // CUDA calls this once the graph is destroyed and its last replay has ended.
  static void give_back(void* loan_address) {
    const auto* const loan = static_cast<Loan*>(loan_address);
    const std::lock_guard lock(instance().mutex_);
    instance().spare_[loan->device].push_back(loan->memory);
    delete loan;
  }

  std::mutex mutex_;
  std::map<std::tuple<int, cudaStream_t, std::thread::id>, Use> streams_;
  std::map<int, std::vector<WorkspaceLayout*>> spare_;
};

}  // namespace

Lease local_workspace(int device, const Queue& queue) {
  return LocalWorkspaces::instance().lease(device, queue);
}

// Nothing is ever freed: a CUDA graph may hold these addresses.
PeerComm::PeerComm(int rank, int ranks, void* const* receive_buffers, double timeout_seconds)
    : workspace_(workspace_in(new_memory())) {
  workspace_.rank = rank;
  workspace_.ranks = ranks;
  workspace_.timeout_ns = std::min(timeout_seconds, 1e9) * 1e9;
  for (int each = 0; ranks > 1 && each < ranks; ++each) {
    workspace_.receive_buffers[each] = static_cast<Slot*>(receive_buffers[each]);
  }
  const RelaxedCapture relaxed;
  check_cuda(cudaHostAlloc(&workspace_.failure, sizeof(PeerFailure), cudaHostAllocMapped));
  *workspace_.failure = {};
}

std::optional<PeerFailure> PeerComm::failure() const {
  PeerFailure::Kind kind;
  __atomic_load(&workspace_.failure->kind, &kind, __ATOMIC_ACQUIRE);
  if (kind == PeerFailure::Kind::kNone) return std::nullopt;
  return *workspace_.failure;
}

}  // namespace syncnorm::kernels::batch_norm
