/* Enough of libnvidia-ml.so.1 for the real nvidia-ml-py to load.
 *
 * FAKE_GPUS has one word for each GPU: its load in percent, or one of these.
 *
 *   wsl        answers next to nothing         mig        is split into two instances
 *   badname    has a name that is not UTF-8    baduuid    has such a UUID
 *   lost       gives no handle                 closed     gives none to this user
 *   fallen     is lost once it has a handle    mute       fails every query, for no known reason
 *   fatal      crashes the caller              stuck      never answers
 *
 * `crash` in place of them all makes nvmlInit crash.
 */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, UNSUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6, LOST = 15, UNKNOWN = 999 };
enum { VERSION_MISMATCH = 18 };
enum { INSTANCE = 100 };
static char *gpus[64];
static unsigned count;

/* A handle is the GPU's index plus 1, plus a multiple of INSTANCE for its MIG instances. */
static char *word(size_t handle) { return gpus[handle % INSTANCE - 1]; }
static int is(size_t handle, const char *kind) { return !strcmp(word(handle), kind); }

/* The status of a query that a sound GPU answers with `usual`. */
static int status(size_t handle, int usual) {
  if (is(handle, "fatal")) raise(SIGSEGV);
  if (is(handle, "stuck")) pause();
  return is(handle, "fallen") ? LOST : is(handle, "mute") ? UNKNOWN : usual;
}

/* The status with which NVML starts. FAKE_FAULTS is described in standin/__init__.py. */
static int started(void) {
  const char *faults = getenv("FAKE_FAULTS");
  return faults && strstr(faults, "driver_upgraded") ? VERSION_MISMATCH : OK;
}

int nvmlInitWithFlags(unsigned flags) {
  for (char *w = strtok(strdup(getenv("FAKE_GPUS")), " "); w; w = strtok(NULL, " "))
    gpus[count++] = w;
  if (count && is(1, "crash")) raise(SIGSEGV);
  return started();
}
const char *nvmlErrorString(int code) { return "fake error"; }
int nvmlSystemGetDriverVersion(char *out, unsigned n) { return strcpy(out, "580.1"), OK; }
int nvmlDeviceGetCount_v2(unsigned *out) { return *out = count, OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned i, size_t *out) {
  return *out = i + 1, is(i + 1, "lost") ? LOST : is(i + 1, "closed") ? NO_PERMISSION : OK;
}
int nvmlDeviceGetName(size_t h, char *out, unsigned n) {
  return strcpy(out, is(h, "badname") ? "\xf8\x95\xa0" : "Fake 16GB"), status(h, OK);
}
int nvmlDeviceGetUUID(size_t h, char *out, unsigned n) {
  if (is(h, "baduuid")) return strcpy(out, "\xf8\x95\xa0"), OK;
  return sprintf(out, "%s-%08zu-fake", h > INSTANCE ? "MIG" : "GPU", h - 1), OK;
}
int nvmlDeviceGetMemoryInfo(size_t h, unsigned long long *out) {
  out[0] = 16ULL << 30;
  out[2] = out[0] * atoi(word(h)) / 100;
  out[1] = out[0] - out[2];
  return status(h, is(h, "wsl") ? UNSUPPORTED : OK);
}
int nvmlDeviceGetUtilizationRates(size_t h, unsigned *out) {
  return out[0] = atoi(word(h)), status(h, is(h, "wsl") || is(h, "mig") ? UNSUPPORTED : OK);
}
int nvmlDeviceGetComputeRunningProcesses_v3(size_t h, unsigned *n, void *out) {
  return *n = 0, status(h, is(h, "wsl") ? UNSUPPORTED : OK);
}
int nvmlDeviceGetComputeMode(size_t h, int *out) { return *out = 0, status(h, OK); }
int nvmlDeviceGetMigMode(size_t h, unsigned *now, unsigned *pending) {
  return *now = *pending = 1, is(h, "mig") ? OK : UNSUPPORTED;
}
int nvmlDeviceGetMaxMigDeviceCount(size_t h, unsigned *out) { return *out = 7, OK; }
int nvmlDeviceGetMigDeviceHandleByIndex(size_t h, unsigned i, size_t *out) {
  return *out = h + INSTANCE * (i + 1), i < 2 ? OK : NOT_FOUND;
}

/* What TensorFlow itself asks, on the stand-in for CUDA. */
int nvmlInit_v2(void) { return started(); }
int nvmlShutdown(void) { return OK; }
int nvmlDeviceGetHandleByPciBusId_v2(void) { return UNSUPPORTED; }
