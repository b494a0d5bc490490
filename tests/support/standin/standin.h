/* What the parts of the stand-in share. __init__.py says what it is for. */
#include <stddef.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_GPUS = 8, CUDA_12_9 = 12090, PROCESSORS = 108 };
#define GPU_MEMORY (16UL << 30)

/* In the order of `KINDS` in count.py. */
enum Kind { LAUNCHES, COPIES_TO_HOST, COPIES_TO_GPU, CUDNN_RNN, NCCL, KINDS };

/* Counts one call, for the calling thread's GPU. */
void count(enum Kind kind);

extern __thread int current_gpu;
int has_fault(const char *name); /* Whether FAKE_FAULTS lists it. */
int gpu_count(void);
int compute_capability(void); /* As in 80. */
int gpu_attribute(int which);

/* A handle that is unlike any other, and points at nothing. */
void *new_handle(void);
