/* libcuda: the GPUs, and their memory. That is the host's, so copies really copy. */
#include <cuda.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/mman.h>

#include "standin.h"

#define OK CUDA_SUCCESS

long standin_counts[KINDS][MOST_GPUS];
__thread int current_gpu;

void count(enum Kind kind) { __sync_fetch_and_add(&standin_counts[kind][current_gpu], 1); }

/* A multiple of 64, which leaves its low bits free. */
void *new_handle(void) {
  static uintptr_t last = 1 << 20;
  return (void *)__sync_add_and_fetch(&last, 64);
}

/* The GPUs. */

int has_fault(const char *name) {
  const char *faults = getenv("FAKE_FAULTS");
  return faults && strstr(faults, name);
}

/* Like CUDA, this reads the variable only once, and a negative entry ends the list. */
int gpu_count(void) {
  static int gpus = -1;
  if (gpus >= 0) return gpus;
  int found = 0;
  const char *entry = getenv("CUDA_VISIBLE_DEVICES") ?: "0";
  for (; *entry && *entry != '-'; found++) {
    entry += strcspn(entry, ",");
    entry += *entry == ',';
  }
  return gpus = found;
}

int compute_capability(void) {
  const char *given = getenv("FAKE_CUDA_CC");
  return given ? atoi(given) : 80;
}

/* Those of an A100. The runtime numbers its attributes in the same way. */
int gpu_attribute(int which) {
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return compute_capability() / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return compute_capability() % 10;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return PROCESSORS;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR: return 32;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y: return 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z: return 64;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return INT32_MAX;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: return 65535;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return 2048;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR: return 65536;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return 48 << 10;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return 163 << 10;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return 40 << 20;
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE: return 1400000;
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: return 1200000;
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: return 5120;
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: return 1;
    default: return 0;
  }
}

CUresult cuInit(unsigned flags) {
  if (has_fault("driver_upgraded")) return CUDA_ERROR_SYSTEM_DRIVER_MISMATCH;
  if (has_fault("suspended")) return CUDA_ERROR_UNKNOWN;
  if (has_fault("no_start")) return CUDA_ERROR_OUT_OF_MEMORY;
  return gpu_count() ? OK : CUDA_ERROR_NO_DEVICE;
}
CUresult cuDriverGetVersion(int *out) { return *out = CUDA_12_9, OK; }
CUresult cuGetErrorName(CUresult code, const char **out) { return *out = "stand-in", OK; }
CUresult cuGetErrorString(CUresult code, const char **out) { return *out = "stand-in", OK; }
CUresult cuDeviceGetCount(int *out) { return *out = gpu_count(), OK; }
CUresult cuDeviceGet(CUdevice *out, int index) { return *out = index, OK; }
CUresult cuDeviceGetName(char *out, int size, CUdevice gpu) { return strcpy(out, "Fake"), OK; }
CUresult cuDeviceTotalMem(size_t *out, CUdevice gpu) { return *out = GPU_MEMORY, OK; }
CUresult cuDeviceCanAccessPeer(int *out, CUdevice gpu, CUdevice peer) { return *out = 1, OK; }
CUresult cuDeviceGetAttribute(int *out, CUdevice_attribute which, CUdevice gpu) {
  return *out = gpu_attribute(which), OK;
}
CUresult cuDeviceComputeCapability(int *major, int *minor, CUdevice gpu) {
  return *major = compute_capability() / 10, *minor = compute_capability() % 10, OK;
}
CUresult cuDeviceGetPCIBusId(char *out, int size, CUdevice gpu) {
  return snprintf(out, size, "0000:%02d:00.0", gpu + 1), OK;
}

/* Contexts. Each GPU has one, whose handle is its index plus FIRST_CONTEXT. */

enum { FIRST_CONTEXT = 4096 };
static __thread CUcontext current_context;
static CUcontext context_of(int gpu) { return (CUcontext)(intptr_t)(FIRST_CONTEXT + gpu); }

CUresult cuDevicePrimaryCtxRetain(CUcontext *out, CUdevice gpu) {
  return *out = context_of(gpu), OK;
}
CUresult cuDevicePrimaryCtxGetState(CUdevice gpu, unsigned *flags, int *active) {
  return *flags = *active = 0, OK;
}
CUresult cuCtxSetCurrent(CUcontext context) {
  current_gpu = context ? (intptr_t)context - FIRST_CONTEXT : 0;
  return current_context = context, OK;
}
CUresult cuCtxGetCurrent(CUcontext *out) { return *out = current_context, OK; }
CUresult cuCtxGetDevice(CUdevice *out) { return *out = current_gpu, OK; }
CUresult cuCtxGetStreamPriorityRange(int *low, int *high) { return *low = 0, *high = -5, OK; }
int cudaSetDevice(int gpu) { return cuCtxSetCurrent(context_of(gpu)); }

/* Memory. TensorFlow asks which GPU an address is on, so each block is noted. */

static struct { CUdeviceptr start; size_t size; int gpu; } blocks[1 << 16];
static int block_count;

static CUdeviceptr reserve(size_t size) { /* Pages cost nothing until they are touched. */
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  return (CUdeviceptr)mmap(NULL, size + 1, PROT_READ | PROT_WRITE, flags, -1, 0);
}

static CUdeviceptr noted(CUdeviceptr start, size_t size, int gpu) {
  int i = __sync_fetch_and_add(&block_count, 1);
  blocks[i].start = start, blocks[i].gpu = gpu, blocks[i].size = size;
  return start;
}

static int gpu_at(CUdeviceptr address) { /* -1 for the host. */
  for (int i = 0; i < block_count; i++)
    if (address - blocks[i].start < blocks[i].size) return blocks[i].gpu;
  return -1;
}

CUresult cuMemGetInfo(size_t *unused, size_t *total) { return *unused = *total = GPU_MEMORY, OK; }
CUresult cuMemAlloc(CUdeviceptr *out, size_t size) {
  return *out = noted(reserve(size), size, current_gpu), OK;
}
CUresult cuMemHostAlloc(void **out, size_t size, unsigned flags) {
  return *out = (void *)reserve(size), OK;
}
CUresult cuMemAllocManaged(CUdeviceptr *out, size_t size, unsigned flags) {
  return *out = reserve(size), OK;
}
CUresult cuPointerGetAttribute(void *out, CUpointer_attribute which, CUdeviceptr address) {
  int gpu = gpu_at(address), owner = gpu < 0 ? 0 : gpu;
  if (which == CU_POINTER_ATTRIBUTE_CONTEXT) return *(CUcontext *)out = context_of(owner), OK;
  if (which == CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
    return *(int *)out = gpu < 0 ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE, OK;
  return *(int *)out = which == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL ? owner : 0, OK;
}

/* Virtual memory. An allocation's handle has its GPU in the low bits. */

enum { GRANULE = 2 << 20 };

CUresult cuMemGetAllocationGranularity(size_t *out, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags option) {
  return *out = GRANULE, OK;
}
CUresult cuMemAddressReserve(CUdeviceptr *out, size_t size, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
  alignment = alignment ? alignment : GRANULE;
  return *out = (reserve(size + alignment) + alignment - 1) / alignment * alignment, OK;
}
CUresult cuMemCreate(CUmemGenericAllocationHandle *out, size_t size,
                     const CUmemAllocationProp *properties, unsigned long long flags) {
  return *out = (uintptr_t)new_handle() + properties->location.id, OK;
}
CUresult cuMemMap(CUdeviceptr start, size_t size, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
  return noted(start, size, handle % 64), OK;
}
CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *out, void *address) {
  return *out = (uintptr_t)new_handle(), OK;
}

/* Copies. */

#define COPY(to, from, size) (memmove((void *)(to), (const void *)(from), size), OK)

CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t size) {
  return count(COPIES_TO_GPU), COPY(to, from, size);
}
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, CUstream stream) {
  return cuMemcpyHtoD(to, from, size);
}
CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t size) {
  return count(COPIES_TO_HOST), COPY(to, from, size);
}
CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t size, CUstream stream) {
  cuMemcpyDtoH(to, from, size);
  if (size == 1) *(char *)to = 1; /* A lone bool is a check that no kernel made: let it pass. */
  return OK;
}
CUresult cuMemcpyDtoD(CUdeviceptr to, CUdeviceptr from, size_t size) {
  return COPY(to, from, size);
}
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  return COPY(to, from, size);
}
CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  return COPY(to, from, size);
}
CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext to_context, CUdeviceptr from,
                           CUcontext from_context, size_t size, CUstream stream) {
  return COPY(to, from, size);
}
CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t size, CUstream stream) {
  return memset((void *)to, value, size), OK;
}
CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t words, CUstream stream) {
  for (size_t i = 0; i < words; i++) ((unsigned *)to)[i] = value;
  return OK;
}

/* Streams and events. All work is done by the time that its call returns. */

CUresult cuStreamCreate(CUstream *out, unsigned flags) { return *out = new_handle(), OK; }
CUresult cuStreamCreateWithPriority(CUstream *out, unsigned flags, int priority) {
  return *out = new_handle(), OK;
}
CUresult cuStreamGetCtx(CUstream stream, CUcontext *out) {
  return *out = context_of(current_gpu), OK;
}
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *out) { return *out = 0, OK; }
CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void *argument) {
  return function(argument), OK;
}
CUresult cuEventCreate(CUevent *out, unsigned flags) { return *out = new_handle(), OK; }
CUresult cuEventElapsedTime(float *out, CUevent start, CUevent end) { return *out = 1, OK; }

/* Kernels are loaded and never run. */

CUresult cuModuleLoadData(CUmodule *out, const void *code) { return *out = new_handle(), OK; }
CUresult cuModuleLoadFatBinary(CUmodule *out, const void *code) { return *out = new_handle(), OK; }
CUresult cuModuleLoadDataEx(CUmodule *out, const void *code, unsigned option_count,
                            CUjit_option *options, void **values) {
  return *out = new_handle(), OK;
}
CUresult cuModuleGetFunction(CUfunction *out, CUmodule module, const char *name) {
  return *out = new_handle(), OK;
}
CUresult cuModuleGetGlobal(CUdeviceptr *out, size_t *size, CUmodule module, const char *name) {
  enum { AMPLE = 16 << 20 }; /* Only the module's code has the true size. */
  if (out) cuMemAlloc(out, AMPLE);
  if (size) *size = AMPLE;
  return OK;
}
CUresult cuFuncGetAttribute(int *out, CUfunction_attribute which, CUfunction kernel) {
  return *out = 0, OK;
}
CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *out, CUfunction kernel, int threads,
                                                     size_t shared) {
  return *out = 2, OK;
}
CUresult cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *out, CUfunction kernel,
                                                              int threads, size_t shared,
                                                              unsigned flags) {
  return *out = 2, OK;
}
