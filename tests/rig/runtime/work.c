/* Streams, events and kernels. The first launch on a device loads a module, as lazy loading does.
 * Every launch reaches the driver, as an empty kernel on the default stream. */
#include "runtime.h"

int cudaStreamCreate(void **out) { return IN_CONTEXT(cuStreamCreate, out, 0); }
ALIAS(cudaStreamCreateWithFlags, cudaStreamCreate)
ALIAS(cudaStreamCreateWithPriority, cudaStreamCreate)
int cudaStreamDestroy(void *stream) { return IN_CONTEXT(cuStreamDestroy, stream); }
int cudaStreamSynchronize(void *stream) { return IN_CONTEXT(cuStreamSynchronize, stream); }
int cudaStreamIsCapturing(void *stream, int *status) { return IN_CONTEXT(cuStreamIsCapturing, stream, status); }
ALIAS(cudaStreamGetCaptureInfo, cudaStreamIsCapturing)
ALIAS(cudaStreamGetCaptureInfo_v2, cudaStreamIsCapturing)
NOTHING(cudaStreamQuery)
NOTHING(cudaStreamWaitEvent)
NOTHING(cudaThreadExchangeStreamCaptureMode)

int cudaStreamGetPriority(void *stream, int *priority) {
  *priority = 0;
  return OK;
}

int cudaLaunchHostFunc(void *stream, void *function, void *argument) {
  return IN_CONTEXT(cuLaunchHostFunc, stream, function, argument);
}

int cudaEventCreate(void **out) { return IN_CONTEXT(cuEventCreate, out, 0); }
ALIAS(cudaEventCreateWithFlags, cudaEventCreate)
int cudaEventDestroy(void *event) { return IN_CONTEXT(cuEventDestroy, event); }
int cudaEventSynchronize(void *event) { return IN_CONTEXT(cuEventSynchronize, event); }
ANSWERS(cudaEventElapsedTime, float, 1)
NOTHING(cudaEventRecord)
NOTHING(cudaEventRecordWithFlags)
NOTHING(cudaEventQuery)

int cudaLaunchKernel(void) {
  static char loaded[MAX_DEVICES];
  return runtime_result(runtime_load_once(loaded) ?: DRIVER(cuLaunchKernel, NULL, 1, 1, 1, 1, 1, 1, 0, NULL, NULL, NULL));
}
ALIAS(cudaLaunchKernelExC, cudaLaunchKernel)
ALIAS(__cudaLaunchKernel, cudaLaunchKernel)

ANSWERS(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 2)
NOTHING(cudaFuncSetAttribute)

int cudaFuncGetAttributes(int *attributes) {
  enum { MAX_THREADS = 6, PTX_VERSION = 8, BINARY_VERSION = 9, FIELDS = 14 };
  memcpy(attributes, (int[FIELDS]){[MAX_THREADS] = 1024, [PTX_VERSION] = 80, [BINARY_VERSION] = 80}, sizeof(int[FIELDS]));
  return OK;
}

/* What nvcc's generated code calls around each kernel. */
static void *fat_binary;
void **__cudaRegisterFatBinary(void) { return &fat_binary; }
ANSWERS(__cudaGetKernel, void *, &fat_binary)
NOTHING(__cudaRegisterFatBinaryEnd)
NOTHING(__cudaUnregisterFatBinary)
NOTHING(__cudaRegisterFunction)
NOTHING(__cudaRegisterVar)
NOTHING(__cudaRegisterManagedVar)
NOTHING(__cudaPushCallConfiguration)
NOTHING(__cudaPopCallConfiguration)
