/* cuGetProcAddress, by which the CUDA runtime finds every call. Linking and dlsym need no help: they find
 * the gate's symbols first. */
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "core/config.h"
#include "hooks/hooks.h"
#include "platform/driver.h"

enum { LEGACY_STREAM = 1, PER_THREAD_STREAM = 2 };

#define DESCRIBE(symbol, name, version, ...) {#symbol, #name, version, symbol},
static const struct { const char *symbol, *name; int version; void *function; } hooks[] = {HOOKS(DESCRIBE)};

static void *driver_function(const char *name, int version, uint64_t flags) {
  void *function = NULL;
  if (real.cuGetProcAddress_v2(name, &function, version, flags, &(int){0}) == NOT_SUPPORTED)
    real.cuGetProcAddress(name, &function, version, flags);
  return function;
}

static int forbidden(void) {
  fputs("gpu-share: a driver call that this guard cannot count is refused; upgrade gpu-share, or set GPU_SHARE_STRICT=false\n", stderr);
  return NOT_PERMITTED;
}

/* Missing one of these calls cannot let a process past its cap: NVML tells what they have freed. */
static bool takes_no_memory(const char *name) {
  static const char *const words[] = {"Synchronize", "Free", "Destroy", "Detach", "Release", "Reset", "Unload", "Unmap", "Trim", "AddNode",
                                      "Access", "Pointer", "MemGetAddressRange", "FromHandle"};
  for (size_t i = 0; i < sizeof words / sizeof *words; i++)
    if (strstr(name, words[i])) return true;
  return false;
}

/* A newer driver may answer with a new version of a call, whose parameters we cannot know. */
static void mind_newer(size_t hook, void **function, int version, uint64_t flags) {
  static atomic_bool said[sizeof hooks / sizeof *hooks];
  if (takes_no_memory(hooks[hook].name)) return;
  if (version <= hooks[hook].version || *function == driver_function(hooks[hook].name, hooks[hook].version, flags)) return;
  if (!atomic_exchange(&said[hook], true))
    fprintf(stderr, "gpu-share: the driver's %s is newer than this guard, so the cap cannot refuse what it takes; upgrade gpu-share\n",
            hooks[hook].name);
  if (!config_now()->lenient) *function = (void *)forbidden;
}

/* As with hooks, the function must be exactly the version whose parameters we know. */
static const Question *question_for(const char *name, void *function) {
  const Question *found = question_in_any_version(name);
  for (const Question *question = questions; question->symbol; question++)
    if (!strcmp(name, question->name) && function == driver_function(name, question->version, LEGACY_STREAM)) found = question;
  return found;
}

/* Replace a function by its hook only if it is exactly the version that the hook was written for. */
static int substitute(int result, const char *name, void **function, int version, uint64_t flags) {
  if (result != SUCCESS || !name || !function || !*function) return result;
  void *found = *function;
  size_t newest = SIZE_MAX;
  for (size_t i = 0; i < sizeof hooks / sizeof *hooks; i++) { /* the last match is the newest and most specific */
    if (strcmp(name, hooks[i].name)) continue;
    newest = i;
    bool per_thread = strstr(hooks[i].symbol, "_ptsz");
    if (per_thread && !(flags & PER_THREAD_STREAM)) continue;
    if (hooks[i].version > version && *function != found) continue;
    if (found == driver_function(name, hooks[i].version, per_thread ? PER_THREAD_STREAM : LEGACY_STREAM))
      *function = hooks[i].function;
  }
  if (newest != SIZE_MAX && *function == found) mind_newer(newest, function, version, flags);
  *function = gate_before(name, *function, question_for(name, found));
  return result;
}

int cuGetProcAddress(const char *name, void **function, int version, uint64_t flags) {
  return substitute(real.cuGetProcAddress(name, function, version, flags), name, function, version, flags);
}

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *status) {
  return substitute(real.cuGetProcAddress_v2(name, function, version, flags, status), name, function, version, flags);
}
