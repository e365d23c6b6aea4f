/* Graphs, built or captured. Their allocation nodes take memory when uploaded or launched, and their kernels
 * grow the stacks when they are instantiated. */
#include <stdlib.h>

#include "core/budget.h"
#include "core/caches.h"
#include "core/growth.h"
#include "core/table.h"
#include "hooks/hooks.h"

enum { KERNEL_NODE = 0, CHILD_NODE = 4, ALLOCATION_NODE = 10, INSTANTIATE_UPLOAD = 2, INSTANTIATE_ERROR = 1, UPDATE_ERROR = 1 };

typedef struct { Address start, end; int device; } Range;
typedef struct { Range *items; size_t count, capacity; } Ranges;
/* What an executable graph needs of each device, and `graph_trims` + 1 when it was last given that. */
typedef struct { Bytes size[MOST_DEVICES]; uint64_t granted[MOST_DEVICES]; } Needs;
typedef struct { Ranges ranges; int stack; Growth growth; } Survey;

static void add_range(Ranges *ranges, const AllocationNode *node) {
  Location where = node->placement.location;
  if (where.type != LOCATION_DEVICE || where.id < 0 || where.id >= MOST_DEVICES) return;
  if (ranges->count == ranges->capacity) {
    Range *items = realloc(ranges->items, (2 * ranges->capacity + 16) * sizeof *items);
    if (!items) return;
    *ranges = (Ranges){items, ranges->count, 2 * ranges->capacity + 16};
  }
  ranges->items[ranges->count++] = (Range){node->address, node->address + (Address)bounded(node->size), where.id};
}

static int collect(Handle graph, Survey *survey) {
  size_t count = 0;
  int result = SUCCESS;
  Handle child, *nodes = real.cuGraphGetNodes(graph, NULL, &count) == SUCCESS && count ? calloc(count, sizeof *nodes) : NULL;
  if (!nodes || real.cuGraphGetNodes(graph, nodes, &count) != SUCCESS) count = 0;
  for (size_t i = 0; i < count && result == SUCCESS; i++) {
    int type = -1;
    AllocationNode node;
    struct { Handle function; uint64_t rest[8]; } kernel;
    real.cuGraphNodeGetType(nodes[i], &type);
    if (type == CHILD_NODE && real.cuGraphChildGraphNodeGetGraph(nodes[i], &child) == SUCCESS) result = collect(child, survey);
    if (type == KERNEL_NODE && real.cuGraphKernelNodeGetParams(nodes[i], &kernel) == SUCCESS) result = launches_examine(kernel.function, &survey->stack);
    if (type == ALLOCATION_NODE && real.cuGraphMemAllocNodeGetParams(nodes[i], &node) == SUCCESS) add_range(&survey->ranges, &node);
  }
  free(nodes);
  return result;
}

static int by_start(const void *a, const void *b) {
  Address first = ((const Range *)a)->start, second = ((const Range *)b)->start;
  return (first > second) - (first < second);
}

/* Nodes whose lifetimes do not overlap get the same addresses, so the need is the union of the ranges. */
static Needs *needs_of(Ranges ranges) {
  Needs *needs = ranges.count ? calloc(1, sizeof *needs) : NULL;
  if (needs) qsort(ranges.items, ranges.count, sizeof *ranges.items, by_start);
  Address covered = 0;
  for (size_t i = 0; needs && i < ranges.count; i++) {
    Range range = ranges.items[i];
    if (range.end <= covered) continue;
    Bytes *size = &needs->size[range.device];
    *size = lower(*size + bounded(range.end - (range.start > covered ? range.start : covered)), LARGEST);
    covered = range.end;
  }
  return needs;
}

static void forget(Handle executable) {
  Entry entry;
  if (table_take(GRAPH, (uintptr_t)executable, &entry)) free(entry.owner);
}

static int remember(int result, const Handle *executable, Survey *survey) {
  growth_end(&survey->growth, result);
  Needs *needs = result == SUCCESS ? needs_of(survey->ranges) : NULL;
  if (result == SUCCESS) forget(*executable);
  if (needs && !table_put((Entry){.kind = GRAPH, .key = (uintptr_t)*executable, .owner = needs})) free(needs);
  free(survey->ranges.items);
  return result;
}

/* Around a call that makes `executable` from `graph`. */
#define SURVEYED(executable, call) \
  Survey survey = {.growth.device = -1}; \
  return remember(collect(graph, &survey) ?: growth_begin_stacks(&survey.growth, survey.stack) ?: call, executable, &survey)

/* Memory of graphs that are still running cannot be trimmed, though this stream could share it. */
static bool claim(Device *device, Bytes size, Handle stream) {
  if (budget_claim(device, size)) return true;
  if (!device->graph_reserved) return false;
  caches_await(device, stream);
  return budget_claim(device, size);
}

/* Claim on each device from `index` on, always in this order, and then make the call. */
static int launch_claimed(Needs *needs, int index, int (*call)(Handle, Handle), Handle executable, Handle stream) {
  while (index < MOST_DEVICES && !needs->size[index]) index++;
  Device *device = device_lock(index);
  if (!device) return call(executable, stream);
  device->has_graphs = true;
  Bytes size = round_up((uint64_t)needs->size[index], CHUNK);
  if (needs->granted[index] != device->graph_trims + 1 && !claim(device, size, stream)) return device_unlock_with(device, budget_refuse(device));
  int result = launch_claimed(needs, index + 1, call, executable, stream);
  graph_memory_read(device);
  if (result == SUCCESS) needs->granted[index] = device->graph_trims + 1;
  device_unlock(device);
  return result;
}

static int launch(int (*call)(Handle, Handle), Handle executable, Handle stream) {
  Entry entry;
  if (!table_get(GRAPH, (uintptr_t)executable, &entry)) return call(executable, stream);
  return launch_claimed(entry.owner, 0, call, executable, stream);
}

int cuGraphLaunch(Handle executable, Handle stream) { return launch(real.cuGraphLaunch, executable, stream); }
int cuGraphUpload(Handle executable, Handle stream) { return launch(real.cuGraphUpload, executable, stream); }
int cuGraphLaunch_ptsz(Handle executable, Handle stream) { return launch(real.cuGraphLaunch_ptsz, executable, PER_THREAD(stream)); }
int cuGraphUpload_ptsz(Handle executable, Handle stream) { return launch(real.cuGraphUpload_ptsz, executable, PER_THREAD(stream)); }

int cuGraphInstantiate(Handle *executable, Handle graph, Handle *failed, char *log, size_t size) {
  SURVEYED(executable, real.cuGraphInstantiate(executable, graph, failed, log, size));
}

int cuGraphInstantiate_v2(Handle *executable, Handle graph, Handle *failed, char *log, size_t size) {
  SURVEYED(executable, real.cuGraphInstantiate_v2(executable, graph, failed, log, size));
}

int cuGraphInstantiateWithFlags(Handle *executable, Handle graph, uint64_t flags) {
  SURVEYED(executable, real.cuGraphInstantiateWithFlags(executable, graph, flags));
}

typedef int Instantiate(Handle *, Handle, Instantiation *);

static int instantiate_only(Instantiate *call, Handle *executable, Handle graph, Instantiation *how) {
  SURVEYED(executable, call(executable, graph, how));
}

/* An upload that is asked for here is made as a step of its own, which can be refused. */
static int instantiate(Instantiate *call, int (*upload)(Handle, Handle), Handle *executable, Handle graph, Instantiation *how) {
  if (!how) return call(executable, graph, how);
  uint64_t uploads = how->flags & INSTANTIATE_UPLOAD;
  how->flags ^= uploads;
  how->result = SUCCESS;
  int result = instantiate_only(call, executable, graph, how);
  how->flags ^= uploads;
  if (result == SUCCESS && uploads && (result = upload(*executable, how->upload_stream)) != SUCCESS) cuGraphExecDestroy(*executable);
  if (result != SUCCESS && !how->result) how->result = INSTANTIATE_ERROR;
  return result;
}

int cuGraphInstantiateWithParams(Handle *executable, Handle graph, Instantiation *how) {
  return instantiate(real.cuGraphInstantiateWithParams, cuGraphUpload, executable, graph, how);
}

int cuGraphInstantiateWithParams_ptsz(Handle *executable, Handle graph, Instantiation *how) {
  return instantiate(real.cuGraphInstantiateWithParams_ptsz, cuGraphUpload_ptsz, executable, graph, how);
}

/* The driver overwrites the outcome, if it is asked at all. */
int cuGraphExecUpdate(Handle executable, Handle graph, Handle *failed, int *outcome) {
  if (outcome) *outcome = UPDATE_ERROR;
  SURVEYED(&executable, real.cuGraphExecUpdate(executable, graph, failed, outcome));
}

int cuGraphExecUpdate_v2(Handle executable, Handle graph, void *outcome) {
  if (outcome) *(int *)outcome = UPDATE_ERROR;
  SURVEYED(&executable, real.cuGraphExecUpdate_v2(executable, graph, outcome));
}

int cuGraphExecDestroy(Handle executable) {
  forget(executable);
  return real.cuGraphExecDestroy(executable);
}

int cuDeviceGraphMemTrim(int index) {
  int result = real.cuDeviceGraphMemTrim(index);
  devices_visit(graph_memory_read);
  return result;
}
