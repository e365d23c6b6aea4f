/* Streams, events, copies and kernels. Copies are done when they are asked for; kernels do nothing but take time. */
#include "driver.h"

/* Larger fills are skipped, so that a huge tensor of zeros costs no real memory. */
#define LARGEST_FILL (64 * MIB)

/* 0, 1 and 2 are the default, legacy and per-thread streams of the current context. */
static int is_default(Stream *stream) { return (uintptr_t)stream <= 2; }
Context *sim_stream_context(Stream *stream) { return is_default(stream) ? sim_context() : stream->context; }

/* All of a process's kernels form one queue, which is empty at this moment. */
static _Atomic int64_t busy_until;
void sim_add_work(int64_t duration) { sim_mps_note_work(busy_until = (busy_until > sim_now() ? busy_until : sim_now()) + duration); }
/* No driver has this call. It tells a test how much work is queued. */
int cuSimulatedBacklog(int *milliseconds) { return *milliseconds = sim_is_working() ? (busy_until - sim_now()) / MILLISECOND : 0, OK; }
int sim_is_working(void) { return busy_until > sim_now(); }
void sim_finish_work(void) { if (busy_until) sim_sleep_until(busy_until); }

int cuStreamCreate(Stream **out, unsigned flags) {
  if (!sim_context()) return sim_check_context();
  *out = calloc(1, sizeof(Stream));
  (*out)->context = sim_context();
  return OK;
}
ALIAS(cuStreamCreateWithPriority, cuStreamCreate)

int cuStreamDestroy_v2(Stream *stream) {
  if (!is_default(stream)) free(stream);
  return OK;
}

int cuStreamGetCtx(Stream *stream, Context **out) { return (*out = sim_stream_context(stream)) ? OK : INVALID_CONTEXT; }
ALIAS(cuStreamGetCtx_ptsz, cuStreamGetCtx)

int cuStreamGetDevice(Stream *stream, int *device) {
  Context *context = sim_stream_context(stream);
  if (context) *device = context->device;
  return context ? OK : INVALID_CONTEXT;
}
ALIAS(cuStreamGetDevice_ptsz, cuStreamGetDevice)

int cuStreamIsCapturing(Stream *stream, int *status) {
  *status = !is_default(stream) && stream->capturing;
  return OK;
}
ALIAS(cuStreamIsCapturing_ptsz, cuStreamIsCapturing)

int cuStreamSynchronize(Stream *stream) {
  if (!is_default(stream) && stream->copies) {
    sim_sleep_until(stream->copies_until);
    stream->copies_done = stream->copies;
    return sim_fault(__func__);
  }
  sim_finish_work();
  sim_pools_synchronize();
  return OK;
}
ALIAS(cuStreamSynchronize_ptsz, cuStreamSynchronize)

int cuLaunchHostFunc(Stream *stream, void (*function)(void *), void *argument) {
  function(argument);
  return OK;
}

/* An event passes when the kernels before it have ended. It ends with its context. */
typedef struct { Context *context; unsigned long long context_id; _Atomic int64_t passes; Stream *_Atomic stream; } Event;

static int check_event(const Event *event) {
  if (event->context->id == event->context_id) return OK;
  return board_log("mistake:event-of-ended-context", -1, 0, INVALID_HANDLE);
}

int cuEventCreate(Event **out) {
  int result = sim_check_context() ?: sim_fault(__func__);
  if (!result) *(*out = malloc(sizeof **out)) = (Event){sim_context(), sim_context()->id};
  return result;
}

int cuEventRecord(Event *event, Stream *stream) {
  if (check_event(event) || event->context != sim_stream_context(stream)) return INVALID_HANDLE;
  event->stream = stream;
  event->passes = busy_until > sim_now() ? busy_until : sim_now();
  return sim_fault(__func__) ?: !is_default(stream) && stream->capturing ? board_log("eventCaptured", -1, 0, OK) : OK;
}

int cuEventQuery(Event *event) { return check_event(event) ?: sim_fault(__func__) ?: event->passes > sim_now() ? NOT_READY : OK; }
int cuEventSynchronize(Event *event) { return cuStreamSynchronize(NULL); }

int cuEventElapsedTime(float *milliseconds, Event *start, Event *end) {
  int result = check_event(start) ?: check_event(end) ?: sim_fault(__func__) ?: end->passes > sim_now() ? NOT_READY : OK;
  if (!result && start->stream != end->stream) board_log("timedAcrossStreams", -1, 0, OK);
  if (!result) *milliseconds = (float)(end->passes - start->passes) / MILLISECOND;
  return result;
}

int cuEventDestroy_v2(void *event) {
  free(event);
  return OK;
}
int cuStreamQuery(Stream *stream) { return busy_until > sim_now() ? NOT_READY : OK; }
ALIAS(cuStreamQuery_ptsz, cuStreamQuery)
NOTHING(cuStreamWaitEvent)
NOTHING(cuTensorMapEncodeTiled)

int cuMemsetD8_v2(uint8_t *to, uint8_t value, size_t count) {
  if (sim_check_range(to, count)) return ILLEGAL_ADDRESS;
  if (count && count <= LARGEST_FILL) memset(to, value, count);
  return OK;
}
ALIAS(cuMemsetD8Async, cuMemsetD8_v2)

int cuMemsetD32_v2(uint32_t *to, uint32_t value, size_t count) {
  if (sim_check_range(to, count * sizeof value)) return ILLEGAL_ADDRESS;
  if (count <= LARGEST_FILL / sizeof value)
    while (count--) *to++ = value;
  return OK;
}
ALIAS(cuMemsetD32Async, cuMemsetD32_v2)

int cuMemcpy(void *to, const void *from, size_t size) {
  if (sim_check_range(to, size) || sim_check_range(from, size)) return ILLEGAL_ADDRESS;
  if (size) memmove(to, from, size);
  return OK;
}

/* Not memcmp, for which ThreadSanitizer would write a shadow of every byte. */
UNCOUNTED static int differ(const char *left, const char *right, size_t size) {
  uint64_t bits = 0;
  for (size_t at = 0; at < size; at += sizeof bits) bits |= *(const uint64_t *)(left + at) ^ *(const uint64_t *)(right + at);
  return bits != 0;
}

/* A swap's copy. It takes the machine's transfer time, and leaves alone the pages that are equal, which costs no RAM. */
static int transfer(const char *call, char *to, const char *from, size_t size, Stream *stream, int to_card) {
  LOCKED;
  const char *on_host = to_card ? from : to, *on_card = to_card ? to : from;
  Block *host = is_default(stream) ? NULL : sim_block_at(on_host);
  if (!host || host->kind != BLOCK_REGISTERED) return cuMemcpy(to, from, size);
  int result = sim_fault(call) ?: on_host + size > host->address + host->size ? INVALID_VALUE : sim_check_range(on_card, size);
  if (result) return result;
  if (sim_is_working()) board_log("mistake:copy-during-kernel", -1, size, OK);
  for (size_t at = 0, part; at < size; at += part)
    if ((part = size - at < 4096 ? size - at : 4096) < 4096 || differ(to + at, from + at, part)) memcpy(to + at, from + at, part);
  Block *block = sim_block_at(on_card);
  if (block) block->copier = stream, block->copy = stream->copies + 1;
  stream->copies++;
  int64_t start = stream->copies_until > sim_now() ? stream->copies_until : sim_now();
  stream->copies_until = start + size / MIB * board()->transfer_ns_per_mib;
  return sim_log(to_card ? "swapIn" : "swapOut", sim_device(), size, OK);
}

int cuMemcpyHtoDAsync_v2(void *to, const void *from, size_t size, Stream *stream) { return transfer(__func__, to, from, size, stream, 1); }
int cuMemcpyDtoHAsync_v2(void *to, const void *from, size_t size, Stream *stream) { return transfer(__func__, to, from, size, stream, 0); }

int cuMemcpyDtoH_v2(void *to, const void *from, size_t size) {
  sim_finish_work();
  return cuMemcpy(to, from, size);
}
ALIAS(cuMemcpyAsync, cuMemcpy)
ALIAS(cuMemcpyHtoD_v2, cuMemcpy)
ALIAS(cuMemcpyDtoD_v2, cuMemcpy)
ALIAS(cuMemcpyDtoDAsync_v2, cuMemcpy)

int cuMemcpyPeerAsync(void *to, Context *target, const void *from, Context *source, size_t size) {
  return cuMemcpy(to, from, size);
}

int cuStreamWriteValue64_v2(Stream *stream, uint64_t *to, uint64_t value, unsigned flags) {
  *to = value;
  return OK;
}
