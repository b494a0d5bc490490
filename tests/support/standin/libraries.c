/* The runtime, cuBLAS, cuDNN, cuSOLVER and NCCL: the calls whose answers TensorFlow reads.
 *
 * Each names its parameters only as far as the last one that it uses.
 */
#include <driver_types.h>
#include <unistd.h>

#include "standin.h"

enum { OK = 0 };
typedef void *Handle;

/* The runtime. */

const char *cudaGetErrorName(void) { return "stand-in"; }
const char *cudaGetErrorString(void) { return "stand-in"; }
void *__cudaRegisterFatBinary(void) { return calloc(1, 64); }
int cudaDriverGetVersion(int *out) { return *out = CUDA_12_9, OK; }
int cudaRuntimeGetVersion(int *out) { return *out = CUDA_12_9, OK; }
int cudaGetDeviceCount(int *out) { return *out = gpu_count(), OK; }
int cudaGetDevice(int *out) { return *out = current_gpu, OK; }
int cudaDeviceGetAttribute(int *out, int which) { return *out = gpu_attribute(which), OK; }
int cudaDeviceGetStreamPriorityRange(int *low, int *high) { return *low = 0, *high = -5, OK; }
int cudaMemcpyAsync(void *to, void *from, size_t size) { return memmove(to, from, size), OK; }
int cudaMemsetAsync(void *to, int value, size_t size) { return memset(to, value, size), OK; }
int cudaStreamIsCapturing(Handle stream, int *out) { return *out = 0, OK; }
int cudaGetFuncBySymbol(Handle *out) { return *out = new_handle(), OK; }
int cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *out) { return *out = 2, OK; }
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *out) { return *out = 2, OK; }

int cudaFuncGetAttributes(struct cudaFuncAttributes *out) {
  /* Not the whole struct, which grows from one CUDA release to the next. */
  memset(out, 0, offsetof(struct cudaFuncAttributes, preferredShmemCarveout) + sizeof(int));
  out->maxThreadsPerBlock = gpu_attribute(cudaDevAttrMaxThreadsPerBlock);
  out->numRegs = 32;
  out->ptxVersion = out->binaryVersion = compute_capability();
  return OK;
}

int cudaGetDeviceProperties_v2(struct cudaDeviceProp *out) {
  *out = (struct cudaDeviceProp){
      .name = "Fake",
      .major = compute_capability() / 10,
      .minor = compute_capability() % 10,
      .totalGlobalMem = GPU_MEMORY,
      .multiProcessorCount = PROCESSORS,
      .warpSize = gpu_attribute(cudaDevAttrWarpSize),
      .maxThreadsPerBlock = gpu_attribute(cudaDevAttrMaxThreadsPerBlock),
      .maxThreadsPerMultiProcessor = gpu_attribute(cudaDevAttrMaxThreadsPerMultiProcessor),
      .sharedMemPerBlock = gpu_attribute(cudaDevAttrMaxSharedMemoryPerBlock),
      .sharedMemPerMultiprocessor = gpu_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
      .regsPerBlock = gpu_attribute(cudaDevAttrMaxRegistersPerBlock),
      .regsPerMultiprocessor = gpu_attribute(cudaDevAttrMaxRegistersPerMultiprocessor),
      .clockRate = gpu_attribute(cudaDevAttrClockRate),
      .memoryClockRate = gpu_attribute(cudaDevAttrMemoryClockRate),
      .memoryBusWidth = gpu_attribute(cudaDevAttrGlobalMemoryBusWidth),
      .l2CacheSize = gpu_attribute(cudaDevAttrL2CacheSize),
  };
  for (int axis = 0; axis < 3; axis++) {
    out->maxGridSize[axis] = gpu_attribute(cudaDevAttrMaxGridDimX + axis);
    out->maxThreadsDim[axis] = gpu_attribute(cudaDevAttrMaxBlockDimX + axis);
  }
  return OK;
}

/* cuBLAS 12.1. */

const char *cublasGetStatusString(void) { return "stand-in"; }
int cublasGetVersion_v2(Handle blas, int *out) { return *out = 120100, OK; }
int cublasGetProperty(int part, int *out) { return *out = (int[]){12, 1, 0}[part], OK; }
int cublasGetMathMode(Handle blas, int *out) { return *out = 0, OK; }
int cublasGetPointerMode_v2(Handle blas, int *out) { return *out = 0, OK; }
int cublasLtMatmulAlgoGetHeuristic(Handle blas, Handle product, Handle a, Handle b, Handle c,
                                   Handle d, Handle preference, int wanted, void *results,
                                   int *found) {
  enum { RESULT_SIZE = 96 }; /* Of a cublasLtMatmulHeuristicResult_t. */
  return memset(results, 0, RESULT_SIZE), *found = 1, OK;
}

/* cuDNN 9.10.2. TensorFlow checks the sizes that it reports against those of the weights. */

typedef struct { int gates, features, units, type; } Rnn;
typedef struct { int size, type; } Tensor;
enum { CUDNN_LSTM = 2, CUDNN_DATA_FLOAT = 0, CUDNN_STATUS_INTERNAL_ERROR = 4000 };

const char *cudnnGetErrorString(void) { return "stand-in"; }
static int cudnn_minor(void) { return has_fault("old_cudnn") ? 1 : 10; }
size_t cudnnGetVersion(void) { return 90002 + 100 * cudnn_minor(); }
int cudnnGetProperty(int part, int *out) { return *out = (int[]){9, cudnn_minor(), 2}[part], OK; }
int cudnnCreate(Handle *out) {
  if (has_fault("cudnn_hangs")) pause();
  if (has_fault("cudnn_crashes")) abort();
  if (has_fault("cudnn_fails")) return CUDNN_STATUS_INTERNAL_ERROR;
  return *out = calloc(1, 512), OK;
}
int cudnnDropoutGetStatesSize(Handle cudnn, size_t *out) { return *out = 1024, OK; }

int cudnnSetRNNDescriptor_v8(Rnn *rnn, int algorithm, int cell, int biases, int direction,
                             int input_mode, int type, int precision, int math, int features,
                             int units) {
  return *rnn = (Rnn){cell == CUDNN_LSTM ? 4 : 3, features, units, type}, OK;
}
int cudnnGetRNNDescriptor_v8(Rnn *rnn, int *algorithm, int *cell, int *biases, int *direction,
                             int *input_mode, int *type, int *precision, int *math, int *features,
                             int *units, int *projection, int *layers) {
  if (features) *features = rnn->features;
  if (units) *units = rnn->units;
  if (projection) *projection = rnn->units;
  if (layers) *layers = 1;
  return OK;
}
int cudnnGetRNNWeightSpaceSize(Handle cudnn, Rnn *rnn, size_t *out) {
  size_t weights = (size_t)rnn->gates * rnn->units * (rnn->features + rnn->units + 2);
  return *out = weights * (rnn->type == CUDNN_DATA_FLOAT ? 4 : 2), OK;
}
int cudnnGetRNNTempSpaceSizes(Handle cudnn, Rnn *rnn, int mode, Handle input, size_t *work,
                              size_t *reserve) {
  if (reserve) *reserve = 1024;
  return *work = 1024, OK;
}
int cudnnGetRNNWeightParams(Handle cudnn, Rnn *rnn, int layer, size_t size, void *weights,
                            int gate, Tensor *kernel, void **kernel_at, Tensor *bias,
                            void **bias_at) {
  *kernel = (Tensor){rnn->units * (gate < rnn->gates ? rnn->features : rnn->units), rnn->type};
  *bias = (Tensor){rnn->units, rnn->type};
  return *kernel_at = *bias_at = NULL, OK;
}
int cudnnGetTensorNdDescriptor(Tensor *tensor, int most, int *type, int *rank, int *shape,
                               int *strides) {
  *type = tensor->type, *rank = 3;
  shape[0] = tensor->size, shape[1] = shape[2] = 1;
  if (strides) strides[0] = strides[1] = strides[2] = 1;
  return OK;
}

/* cuSOLVER, for the QR decomposition in Keras's orthogonal initializer. */

int cusolverDnSgeqrf_bufferSize(Handle solver, int m, int n, float *a, int lda, int *out) {
  return *out = 16, OK;
}
int cusolverDnSorgqr_bufferSize(Handle solver, int m, int n, int k, float *a, int lda, float *tau,
                                int *out) {
  return *out = 16, OK;
}
int cusolverDnSormqr_bufferSize(Handle solver, int side, int transpose, int m, int n, int k,
                                float *a, int lda, float *tau, float *c, int ldc, int *out) {
  return *out = 16, OK;
}
int cusolverDnSgeqrf(Handle solver, int m, int n, float *a, int lda, float *tau, float *work,
                     int work_size, int *fault) {
  return *fault = 0, OK;
}
int cusolverDnSorgqr(Handle solver, int m, int n, int k, float *a, int lda, float *tau,
                     float *work, int work_size, int *fault) {
  return *fault = 0, OK;
}
int cusolverDnSormqr(Handle solver, int side, int transpose, int m, int n, int k, float *a,
                     int lda, float *tau, float *c, int ldc, float *work, int work_size,
                     int *fault) {
  return *fault = 0, OK;
}

/* NCCL 2.30.7. */

const char *ncclGetErrorString(void) { return "stand-in"; }
int ncclGetVersion(int *out) { return *out = 23007, OK; }
int ncclCommInitRank(Handle *out) { return *out = new_handle(), OK; }
