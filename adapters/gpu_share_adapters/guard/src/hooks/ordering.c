/* The calls that matter to the order of kernels. The gate leads them here only while priorities on a card differ. */
#include <string.h>

#include "core/durations.h"
#include "core/precedence.h"
#include "hooks/hooks.h"

enum { LAUNCHES = 1, LAUNCHES_AS_CONFIGURED, LAUNCHES_GRAPH, LAUNCHES_SOMEHOW, SYNCHRONISES, COPIES, POLLS, ON_THREADS_STREAM = 16 };

/* How CUlaunchConfig begins. */
typedef struct { unsigned grid[3], block[3], shared_memory; Handle stream; } LaunchConfig;

static bool begins(const char *name, const char *beginning) { return !strncmp(name, beginning, strlen(beginning)); }

uint8_t ordering_role_of(const char *name, bool has_hook) {
  static const struct { const char *beginning; uint8_t role; } calls[] = {
      {"cuLaunchHostFunc", 0},
      {"cuLaunchKernelEx", LAUNCHES_AS_CONFIGURED}, {"cuLaunch", LAUNCHES}, {"cuGraphLaunch", LAUNCHES_GRAPH},
      {"cuStreamSynchronize", SYNCHRONISES}, {"cuEventSynchronize", SYNCHRONISES}, {"cuCtxSynchronize", SYNCHRONISES},
      {"cuMemcpy", COPIES}, {"cuStreamQuery", POLLS}, {"cuEventQuery", POLLS},
  };
  for (size_t i = 0; i < sizeof calls / sizeof *calls; i++) {
    uint8_t role = calls[i].role;
    if (!begins(name, calls[i].beginning)) continue;
    if (!role || role > LAUNCHES_GRAPH) return role;
    /* Only of a call that has a hook do we know the parameters. */
    return !has_hook ? LAUNCHES_SOMEHOW : strstr(name, "_ptsz") ? role | ON_THREADS_STREAM : role;
  }
  return 0;
}

int ordering_pass(ANY_PARAMETERS, void *target, uint8_t role) {
  bool is_per_thread = role & ON_THREADS_STREAM;
  role &= ON_THREADS_STREAM - 1;
  if (role <= LAUNCHES_SOMEHOW) {
    LaunchConfig how = {0};
    if (role == LAUNCHES) how = (LaunchConfig){.grid = {(unsigned)word1, (unsigned)word2, (unsigned)word3}, .stream = (Handle)word8};
    if (role == LAUNCHES_AS_CONFIGURED && word0) how = *(const LaunchConfig *)word0;
    if (role == LAUNCHES_GRAPH) how.stream = (Handle)word1;
    Handle work = (Handle)(role == LAUNCHES_AS_CONFIGURED ? word1 : word0);
    uint64_t kind = role == LAUNCHES_SOMEHOW ? 0 : durations_kind(work, (uint64_t)how.grid[0] * how.grid[1] * how.grid[2]);
    precedence_before_launch(kind, is_per_thread ? PER_THREAD(how.stream) : how.stream);
  }
  int device = role == SYNCHRONISES || role == COPIES ? precedence_before_wait() : -1;
  int result = ((int (*)(ANY_PARAMETERS))target)(ANY_ARGUMENTS);
  precedence_after_wait(device, role == SYNCHRONISES);
  if (role == POLLS && result == NOT_READY) precedence_note_work();
  return result;
}
