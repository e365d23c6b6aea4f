/* Streams, events, copies and kernels. Copies are done when they are asked for; kernels do nothing but take time. */
#include "driver.h"

/* Larger fills are skipped, so that a huge tensor of zeros costs no real memory. */
#define LARGEST_FILL (64 * MIB)

/* 0, 1 and 2 are the default, legacy and per-thread streams of the current context. */
static int is_default(Stream *stream) { return (uintptr_t)stream <= 2; }
Context *sim_stream_context(Stream *stream) { return is_default(stream) ? sim_context() : stream->context; }

/* All of a process's kernels form one queue, which is empty at this moment. */
static _Atomic int64_t busy_until;
void sim_add_work(int64_t duration) { busy_until = (busy_until > sim_now() ? busy_until : sim_now()) + duration; }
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
  sim_finish_work();
  sim_pools_synchronize();
  return OK;
}
ALIAS(cuStreamSynchronize_ptsz, cuStreamSynchronize)
ALIAS(cuEventSynchronize, cuStreamSynchronize)

int cuLaunchHostFunc(Stream *stream, void (*function)(void *), void *argument) {
  function(argument);
  return OK;
}

ANSWERS(cuEventCreate, void *, malloc(1))
ANSWERS(cuEventElapsedTime, float, 1)
int cuEventDestroy_v2(void *event) {
  free(event);
  return OK;
}
NOTHING(cuEventRecord)
int cuStreamQuery(Stream *stream) { return busy_until > sim_now() ? NOT_READY : OK; }
ALIAS(cuStreamQuery_ptsz, cuStreamQuery)
ALIAS(cuEventQuery, cuStreamQuery)
NOTHING(cuStreamWaitEvent)
NOTHING(cuTensorMapEncodeTiled)

int cuMemsetD8_v2(uint8_t *to, uint8_t value, size_t count) {
  if (count && count <= LARGEST_FILL) memset(to, value, count);
  return OK;
}
ALIAS(cuMemsetD8Async, cuMemsetD8_v2)

int cuMemsetD32_v2(uint32_t *to, uint32_t value, size_t count) {
  if (count <= LARGEST_FILL / sizeof value)
    while (count--) *to++ = value;
  return OK;
}
ALIAS(cuMemsetD32Async, cuMemsetD32_v2)

int cuMemcpy(void *to, const void *from, size_t size) {
  if (size) memmove(to, from, size);
  return OK;
}

int cuMemcpyDtoH_v2(void *to, const void *from, size_t size) {
  sim_finish_work();
  return cuMemcpy(to, from, size);
}
ALIAS(cuMemcpyAsync, cuMemcpy)
ALIAS(cuMemcpyHtoD_v2, cuMemcpy)
ALIAS(cuMemcpyDtoD_v2, cuMemcpy)
ALIAS(cuMemcpyHtoDAsync_v2, cuMemcpy)
ALIAS(cuMemcpyDtoHAsync_v2, cuMemcpy)
ALIAS(cuMemcpyDtoDAsync_v2, cuMemcpy)

int cuMemcpyPeerAsync(void *to, Context *target, const void *from, Context *source, size_t size) {
  return cuMemcpy(to, from, size);
}

int cuStreamWriteValue64_v2(Stream *stream, uint64_t *to, uint64_t value, unsigned flags) {
  *to = value;
  return OK;
}
