/* cudaDeviceProp, filled from the driver's attributes. Its layout changed with CUDA 13. */
#include "runtime.h"

enum { UUID_AT = 256, TOTAL_AT = 288, SIZE_IN_12 = 1032, SIZE_IN_13 = 1008 };

static const struct {
  int attribute, offset_in_12, offset_in_13;
} fields[] = {
    {8, 296, 296},  {12, 304, 304}, {10, 308, 308},                /* shared memory, registers, warp size */
    {1, 320, 320},  {2, 324, 324},  {3, 328, 328},  {4, 332, 332}, /* threads per block, block shape */
    {5, 336, 336},  {6, 340, 340},  {7, 344, 344},                 /* grid shape */
    {75, 360, 360}, {76, 364, 364},                                /* compute capability */
    {16, 388, 384}, {39, 624, 604},                                /* multiprocessors and their threads */
    {33, 584, 568}, {41, 604, 588}, {38, 616, 596},                /* PCI bus, unified addresses, L2 size */
    {81, 640, 624}, {82, 648, 632},                                /* per multiprocessor: shared memory, registers */
    {83, 652, 636}, {89, 676, 656},                                /* managed memory, oversubscription */
    {97, 696, 672}, {106, 712, 688},                               /* most shared memory, blocks per multiprocessor */
};

int cudaDeviceGetAttribute(int *out, int attribute, int device) {
  return runtime_result(runtime_start() ?: DRIVER(cuDeviceGetAttribute, out, attribute, device));
}

static int fill_properties(char *out, int device, int major) {
  memset(out, 0, major < 13 ? SIZE_IN_12 : SIZE_IN_13);
  for (size_t index = 0; index < sizeof fields / sizeof *fields; index++) {
    int offset = major < 13 ? fields[index].offset_in_12 : fields[index].offset_in_13;
    cudaDeviceGetAttribute((int *)(out + offset), fields[index].attribute, device);
  }
  return runtime_result(DRIVER(cuDeviceGetName, out, UUID_AT, device) ?: DRIVER(cuDeviceGetUuid, out + UUID_AT, device)
                        ?: DRIVER(cuDeviceTotalMem, out + TOTAL_AT, device));
}

/* The name changed with the layout, so the preloaded runtime serves wheels built for either. */
int cudaGetDeviceProperties_v2(char *out, int device) { return fill_properties(out, device, 12); }
#if RUNTIME_VERSION >= 13000
int cudaGetDeviceProperties(char *out, int device) { return fill_properties(out, device, 13); }
#endif

int cudaDeviceGetPCIBusId(char *id, int room, int device) {
  return runtime_result(runtime_start() ?: DRIVER(cuDeviceGetPCIBusId, id, room, device));
}

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  return IN_CONTEXT(cuCtxGetStreamPriorityRange, least, greatest);
}

ANSWERS(cudaDeviceCanAccessPeer, int, 0)
