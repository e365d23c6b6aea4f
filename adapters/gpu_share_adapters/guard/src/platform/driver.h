/* The part of the CUDA driver API that the guard needs, declared here so that no toolkit is. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

enum { SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, DEINITIALIZED = 4, NOT_READY = 600, NOT_PERMITTED = 800, NOT_SUPPORTED = 801 };
enum { DEVICE_PROCESSORS = 16, DEVICE_PROCESSOR_THREADS = 39, DEVICE_OVERSUBSCRIBES = 89, DEVICE_VIRTUAL_MEMORY = 102, DEVICE_POOLS = 115 };
enum { POOL_THRESHOLD = 4, POOL_RESERVED = 5, POOL_USED = 7, GRAPH_RESERVED = 2 };
enum { LIMIT_STACK = 0, LIMIT_HEAP = 2 };
enum { MAY_READ = 1, MAY_WRITE = 3 };
enum { ALLOCATION_PINNED = 1, ALLOCATION_MANAGED = 2, ATTACH_GLOBAL = 1, CAPTURE_RELAXED = 2 };

typedef void *Handle; /* a context, stream, pool, array, module, graph or node */
typedef uint64_t Address;
typedef struct { int type, id; } Location;
typedef struct { uint32_t milliseconds, zero; uint64_t zeros[7]; } CheckpointOptions;
typedef struct { size_t width, height; unsigned format, channels; } ArrayShape;
typedef struct { size_t width, height, depth; unsigned format, channels, flags; } VolumeShape;
/* How both CUmemAllocationProp and CUmemPoolProps begin. */
typedef struct { int type, handle_types; Location location; } Placement;
/* CUmemAllocationProp and CUmemAccessDesc. */
typedef struct { Placement placement; void *windows_metadata; uint8_t compression, rdma; uint16_t usage; uint8_t reserved[4]; } HandleProperties;
typedef struct { Location location; int flags; } Access;
/* CUDA_KERNEL_NODE_PARAMS. Its first version ends before `kernel`, which counts only where there is no `function`. */
typedef struct { Handle function; unsigned shape[7]; void **arguments, **extra; Handle kernel, context; } KernelNode;
/* CUgraphNodeParams, as far as a node can hold kernels. */
typedef struct {
  int type, zeros[3];
  union {
    KernelNode kernel;
    Handle child;
    struct { uint64_t handle; int type; unsigned count; Handle *bodies; } conditional;
    int64_t whole[30];
  };
} AnyNode;

/* With the per-thread variant (_ptsz) of a call, the null stream stands for this one. */
#define PER_THREAD(stream) ((stream) ? (stream) : (Handle)2)

/* The calls that we stand in for: symbol, name and version for cuGetProcAddress, parameters. */
#define STREAM_HOOK(X, name, version, ...) X(name, name, version, __VA_ARGS__) X(name##_ptsz, name, version, __VA_ARGS__)
#define HOOKS(X) \
  X(cuGetProcAddress, cuGetProcAddress, 11030, const char *, void **, int, uint64_t) \
  X(cuGetProcAddress_v2, cuGetProcAddress, 12000, const char *, void **, int, uint64_t, int *) \
  X(cuInit, cuInit, 2000, unsigned) \
  X(cuDeviceTotalMem_v2, cuDeviceTotalMem, 3020, size_t *, int) \
  X(cuMemGetInfo_v2, cuMemGetInfo, 3020, size_t *, size_t *) \
  X(cuMemAlloc_v2, cuMemAlloc, 3020, Address *, size_t) \
  X(cuMemAllocPitch_v2, cuMemAllocPitch, 3020, Address *, size_t *, size_t, size_t, unsigned) \
  X(cuMemAllocManaged, cuMemAllocManaged, 6000, Address *, size_t, unsigned) \
  X(cuMemFree_v2, cuMemFree, 3020, Address) \
  STREAM_HOOK(X, cuMemFreeAsync, 11020, Address, Handle) \
  STREAM_HOOK(X, cuMemAllocAsync, 11020, Address *, size_t, Handle) \
  STREAM_HOOK(X, cuMemAllocFromPoolAsync, 11020, Address *, size_t, Handle, Handle) \
  X(cuMemPoolCreate, cuMemPoolCreate, 11020, Handle *, const Placement *) \
  X(cuMemPoolDestroy, cuMemPoolDestroy, 11020, Handle) \
  X(cuMemPoolTrimTo, cuMemPoolTrimTo, 11020, Handle, size_t) \
  X(cuMemPoolSetAttribute, cuMemPoolSetAttribute, 11020, Handle, int, void *) \
  X(cuDeviceSetMemPool, cuDeviceSetMemPool, 11020, int, Handle) \
  X(cuMemGetDefaultMemPool, cuMemGetDefaultMemPool, 13000, Handle *, Location *, int) \
  X(cuMemGetMemPool, cuMemGetMemPool, 13000, Handle *, Location *, int) \
  X(cuMemSetMemPool, cuMemSetMemPool, 13000, Location *, int, Handle) \
  STREAM_HOOK(X, cuStreamSynchronize, 7000, Handle) \
  X(cuEventSynchronize, cuEventSynchronize, 2000, Handle) \
  X(cuCtxSynchronize, cuCtxSynchronize, 2000, void) \
  X(cuCtxSynchronize_v2, cuCtxSynchronize, 13000, Handle) \
  X(cuMemCreate, cuMemCreate, 10020, uint64_t *, size_t, const Placement *, uint64_t) \
  X(cuMemRelease, cuMemRelease, 10020, uint64_t) \
  X(cuMemMap, cuMemMap, 10020, Address, size_t, size_t, uint64_t, uint64_t) \
  X(cuMemUnmap, cuMemUnmap, 10020, Address, size_t) \
  X(cuMemRetainAllocationHandle, cuMemRetainAllocationHandle, 11000, uint64_t *, void *) \
  X(cuMemSetAccess, cuMemSetAccess, 10020, Address, size_t, const Access *, size_t) \
  X(cuMemGetAllocationPropertiesFromHandle, cuMemGetAllocationPropertiesFromHandle, 10020, HandleProperties *, uint64_t) \
  X(cuMemGetAddressRange_v2, cuMemGetAddressRange, 3020, Address *, size_t *, Address) \
  X(cuPointerGetAttribute, cuPointerGetAttribute, 4000, void *, int, Address) \
  X(cuPointerGetAttributes, cuPointerGetAttributes, 7000, unsigned, int *, void **, Address) \
  X(cuCtxEnablePeerAccess, cuCtxEnablePeerAccess, 4000, Handle, unsigned) \
  X(cuArrayCreate_v2, cuArrayCreate, 3020, Handle *, const ArrayShape *) \
  X(cuArray3DCreate_v2, cuArray3DCreate, 3020, Handle *, const VolumeShape *) \
  X(cuArrayDestroy, cuArrayDestroy, 2000, Handle) \
  X(cuMipmappedArrayCreate, cuMipmappedArrayCreate, 5000, Handle *, const VolumeShape *, unsigned) \
  X(cuMipmappedArrayDestroy, cuMipmappedArrayDestroy, 5000, Handle) \
  X(cuGraphInstantiate, cuGraphInstantiate, 10000, Handle *, Handle, Handle *, char *, size_t) \
  X(cuGraphInstantiate_v2, cuGraphInstantiate, 11000, Handle *, Handle, Handle *, char *, size_t) \
  X(cuGraphInstantiateWithFlags, cuGraphInstantiateWithFlags, 11040, Handle *, Handle, uint64_t) \
  STREAM_HOOK(X, cuGraphInstantiateWithParams, 12000, Handle *, Handle, struct Instantiation *) \
  X(cuGraphExecUpdate, cuGraphExecUpdate, 10020, Handle, Handle, Handle *, int *) \
  X(cuGraphExecUpdate_v2, cuGraphExecUpdate, 12000, Handle, Handle, void *) \
  X(cuGraphExecKernelNodeSetParams, cuGraphExecKernelNodeSetParams, 10010, Handle, Handle, const KernelNode *) \
  X(cuGraphExecKernelNodeSetParams_v2, cuGraphExecKernelNodeSetParams, 12000, Handle, Handle, const KernelNode *) \
  X(cuGraphExecChildGraphNodeSetParams, cuGraphExecChildGraphNodeSetParams, 11010, Handle, Handle, Handle) \
  X(cuGraphExecNodeSetParams, cuGraphExecNodeSetParams, 12020, Handle, Handle, AnyNode *) \
  X(cuGraphAddNode, cuGraphAddNode, 12020, Handle *, Handle, const Handle *, size_t, AnyNode *) \
  X(cuGraphAddNode_v2, cuGraphAddNode, 12030, Handle *, Handle, const Handle *, const void *, size_t, AnyNode *) \
  X(cuGraphAddNode_v3, cuGraphAddNode, 13040, Handle *, Handle, const Handle *, const void *, size_t, AnyNode *) \
  STREAM_HOOK(X, cuGraphUpload, 11010, Handle, Handle) \
  STREAM_HOOK(X, cuGraphLaunch, 10000, Handle, Handle) \
  X(cuGraphExecDestroy, cuGraphExecDestroy, 10000, Handle) \
  X(cuDeviceGraphMemTrim, cuDeviceGraphMemTrim, 11040, int) \
  X(cuDevicePrimaryCtxRetain, cuDevicePrimaryCtxRetain, 7000, Handle *, int) \
  X(cuDevicePrimaryCtxRelease, cuDevicePrimaryCtxRelease, 7000, int) \
  X(cuDevicePrimaryCtxRelease_v2, cuDevicePrimaryCtxRelease, 11000, int) \
  X(cuDevicePrimaryCtxReset, cuDevicePrimaryCtxReset, 7000, int) \
  X(cuDevicePrimaryCtxReset_v2, cuDevicePrimaryCtxReset, 11000, int) \
  X(cuCtxCreate_v2, cuCtxCreate, 3020, Handle *, unsigned, int) \
  X(cuCtxCreate_v3, cuCtxCreate, 11040, Handle *, void *, int, unsigned, int) \
  X(cuCtxCreate_v4, cuCtxCreate, 12050, Handle *, void *, unsigned, int) \
  X(cuCtxDestroy_v2, cuCtxDestroy, 4000, Handle) \
  X(cuCtxDetach, cuCtxDetach, 2000, Handle) \
  X(cuCtxSetLimit, cuCtxSetLimit, 3010, int, size_t) \
  X(cuModuleLoad, cuModuleLoad, 2000, Handle *, const char *) \
  X(cuModuleLoadData, cuModuleLoadData, 2000, Handle *, const void *) \
  X(cuModuleLoadDataEx, cuModuleLoadDataEx, 2010, Handle *, const void *, unsigned, int *, void **) \
  X(cuModuleLoadFatBinary, cuModuleLoadFatBinary, 2000, Handle *, const void *) \
  X(cuModuleGetFunction, cuModuleGetFunction, 2000, Handle *, Handle, const char *) \
  X(cuModuleUnload, cuModuleUnload, 2000, Handle) \
  X(cuLibraryLoadData, cuLibraryLoadData, 12000, Handle *, const void *, int *, void **, unsigned, int *, void **, unsigned) \
  X(cuLibraryLoadFromFile, cuLibraryLoadFromFile, 12000, Handle *, const char *, int *, void **, unsigned, int *, void **, unsigned) \
  X(cuLibraryEnumerateKernels, cuLibraryEnumerateKernels, 12040, Handle *, unsigned, Handle) \
  X(cuLibraryUnload, cuLibraryUnload, 12000, Handle) \
  X(cuLibraryGetKernel, cuLibraryGetKernel, 12000, Handle *, Handle, const char *) \
  X(cuLibraryGetModule, cuLibraryGetModule, 12000, Handle *, Handle) \
  X(cuLibraryGetGlobal, cuLibraryGetGlobal, 12000, Address *, size_t *, Handle, const char *) \
  X(cuKernelGetFunction, cuKernelGetFunction, 12000, Handle *, Handle) \
  X(cuStreamCreate, cuStreamCreate, 2000, Handle *, unsigned) \
  X(cuStreamCreateWithPriority, cuStreamCreateWithPriority, 5050, Handle *, unsigned, int) \
  STREAM_HOOK(X, cuLaunchKernel, 7000, Handle, LAUNCH_SHAPE, Handle, void **, void **) \
  STREAM_HOOK(X, cuLaunchCooperativeKernel, 9000, Handle, LAUNCH_SHAPE, Handle, void **) \
  STREAM_HOOK(X, cuLaunchKernelEx, 11060, const void *, Handle, void **, void **)
#define LAUNCH_SHAPE unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned

/* The calls that we only make. */
#define CALLS(X) \
  X(cuCheckpointProcessLock, int, CheckpointOptions *) \
  X(cuCheckpointProcessCheckpoint, int, CheckpointOptions *) \
  X(cuCheckpointProcessRestore, int, CheckpointOptions *) \
  X(cuCheckpointProcessUnlock, int, CheckpointOptions *) \
  X(cuDeviceGetCount, int *) \
  X(cuDeviceGetAttribute, int *, int, int) \
  X(cuDeviceGetUuid, uint8_t *, int) \
  X(cuDeviceGetUuid_v2, uint8_t *, int) \
  X(cuDeviceGetDefaultMemPool, Handle *, int) \
  X(cuDeviceGetMemPool, Handle *, int) \
  X(cuDeviceGetGraphMemAttribute, int, int, void *) \
  X(cuDevicePrimaryCtxGetState, int, unsigned *, int *) \
  X(cuCtxGetCurrent, Handle *) \
  X(cuCtxGetDevice, int *) \
  X(cuCtxGetId, Handle, uint64_t *) \
  X(cuEventCreate, Handle *, unsigned) \
  X(cuEventElapsedTime, float *, Handle, Handle) \
  X(cuEventQuery, Handle) \
  X(cuEventRecord, Handle, Handle) \
  X(cuFuncGetAttribute, int *, int, Handle) \
  X(cuFuncIsLoaded, int *, Handle) \
  X(cuCtxGetLimit, size_t *, int) \
  X(cuCtxPushCurrent_v2, Handle) \
  X(cuCtxPopCurrent_v2, Handle *) \
  X(cuStreamGetCtx, Handle, Handle *) \
  X(cuStreamGetDevice, Handle, int *) \
  X(cuStreamIsCapturing, Handle, int *) \
  X(cuThreadExchangeStreamCaptureMode, int *) \
  X(cuMemAddressReserve, Address *, size_t, size_t, Address, uint64_t) \
  X(cuMemAddressFree, Address, size_t) \
  X(cuMemHostRegister_v2, void *, size_t, unsigned) \
  X(cuMemHostUnregister, void *) \
  X(cuMemcpyHtoDAsync_v2, Address, const void *, size_t, Handle) \
  X(cuMemcpyDtoHAsync_v2, void *, Address, size_t, Handle) \
  X(cuMemPoolGetAttribute, Handle, int, void *) \
  X(cuLibraryGetKernelCount, unsigned *, Handle) \
  X(cuGraphNodeGetParams, Handle, AnyNode *) \
  X(cuGraphGetNodes, Handle, Handle *, size_t *) \
  X(cuGraphNodeGetType, Handle, int *) \
  X(cuGraphKernelNodeGetParams, Handle, KernelNode *) \
  X(cuGraphChildGraphNodeGetGraph, Handle, Handle *) \
  X(cuGraphMemAllocNodeGetParams, Handle, struct AllocationNode *)

typedef struct Instantiation { uint64_t flags; Handle upload_stream, failed_node; int result; } Instantiation;
typedef struct AllocationNode {
  Placement placement;
  uint64_t rest_of_pool_properties[9];
  const void *access;
  size_t access_count, size;
  Address address;
} AllocationNode;

/* The real driver. A call that an older one lacks returns NOT_SUPPORTED. */
#define HOOK_FIELD(symbol, name, version, ...) int (*symbol)(__VA_ARGS__);
#define CALL_FIELD(symbol, ...) int (*symbol)(__VA_ARGS__);
extern struct Driver { HOOKS(HOOK_FIELD) CALLS(CALL_FIELD) } real;

void driver_open(void);
/* NULL if the driver lacks it. */
void *driver_export(const char *symbol);
int driver_lacks_it(void);
int driver_attribute(int device, int attribute);
/* A card's UUID as 16 bytes, and as the 36 characters that follow "GPU-" in its name. */
void driver_uuid(int device, uint8_t bytes[16], char text[37]);
/* The threads that the card can keep resident. The driver has a stack for each. */
int64_t driver_threads(int device);
/* These give -1 or NULL where there is no context, or CUDA has not started. */
Handle driver_context(void);
int driver_device(void);
int driver_stream_device(Handle stream);
bool driver_primary_is_active(int device);
/* A device's primary context, or NULL if it is not active. The caller must keep the program from releasing it
 * meanwhile, as holding the device's lock does. */
Handle driver_primary(int device);
/* Wait for the kernels of one context. Returns a driver's code. */
int driver_synchronize(Handle context);

/* Most calls, even asking a pool for its size, spoil a stream capture that is under way in any thread.
 * To the end of the enclosing block, this thread's calls do not. */
#define SPARE_CAPTURES __attribute__((cleanup(swap_capture_mode))) int capture_mode = CAPTURE_RELAXED; swap_capture_mode(&capture_mode)
static inline void swap_capture_mode(int *mode) { real.cuThreadExchangeStreamCaptureMode(mode); }
