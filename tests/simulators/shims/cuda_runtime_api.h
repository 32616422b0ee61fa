// The host functions that the workspaces call. streams/ defines them.
#pragma once

#include <cstddef>

enum cudaError_t { cudaSuccess, cudaErrorMemoryAllocation };
inline const char* cudaGetErrorString(cudaError_t) { return "no error"; }

using cudaStream_t = void*;
using cudaEvent_t = struct Event*;
using cudaGraph_t = void*;
using cudaUserObject_t = void*;

inline const cudaStream_t cudaStreamPerThread = reinterpret_cast<cudaStream_t>(2);

enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone, cudaStreamCaptureStatusActive };
enum cudaStreamCaptureMode { cudaStreamCaptureModeRelaxed };
enum {
  cudaEventDisableTiming,
  cudaGraphUserObjectMove,
  cudaHostAllocMapped,
  cudaStreamNonBlocking,
  cudaUserObjectNoDestructorSync,
};

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t, cudaStreamCaptureStatus*, unsigned long long* id,
                                     cudaGraph_t*);
cudaError_t cudaEventCreateWithFlags(cudaEvent_t*, int);
cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t);
cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t);

template <typename T>
cudaError_t cudaMalloc(T** memory, size_t) {
  *memory = new T;
  return cudaSuccess;
}
cudaError_t cudaHostAlloc(auto** memory, size_t bytes, int) { return cudaMalloc(memory, bytes); }

// These play no part in the order of launches.
cudaError_t cudaGraphRetainUserObject(auto...) { return cudaSuccess; }
cudaError_t cudaMemsetAsync(auto...) { return cudaSuccess; }
cudaError_t cudaStreamCreateWithFlags(auto...) { return cudaSuccess; }
cudaError_t cudaStreamDestroy(auto...) { return cudaSuccess; }
cudaError_t cudaStreamSynchronize(auto...) { return cudaSuccess; }
cudaError_t cudaThreadExchangeStreamCaptureMode(auto...) { return cudaSuccess; }
cudaError_t cudaUserObjectCreate(auto...) { return cudaSuccess; }
