/* Preloaded into a process, this hides the files whose paths contain a word of FAKE_HIDDEN.
 *
 * XLA looks for libdevice and ptxas in many folders, some of which a test cannot empty.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int is_hidden(const char *path) {
  char words[1024], *rest;
  snprintf(words, sizeof words, "%s", getenv("FAKE_HIDDEN") ?: "");
  for (char *word = strtok_r(words, " ", &rest); word; word = strtok_r(NULL, " ", &rest))
    if (strstr(path, word)) return errno = ENOENT, 1;
  return 0;
}

#define HIDING(name, parameters, arguments)                                              \
  int name parameters {                                                                  \
    return is_hidden(path) ? -1 : ((int(*) parameters)dlsym(RTLD_NEXT, #name))arguments; \
  }

HIDING(access, (const char *path, int mode), (path, mode))
HIDING(stat, (const char *path, void *out), (path, out))
HIDING(stat64, (const char *path, void *out), (path, out))
HIDING(__xstat, (int version, const char *path, void *out), (version, path, out))
HIDING(__xstat64, (int version, const char *path, void *out), (version, path, out))
