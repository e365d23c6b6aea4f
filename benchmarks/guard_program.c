/* The CUDA program that guard.py measures. It uses the runtime, as most programs do, and prints JSON.
 *
 *     guard_program start | turns LIVE | ROUTE
 *
 * Build it with: nvcc -x cu -O2 guard_program.c -ldl
 */
#include <cuda.h>
#include <cuda_runtime.h>
#include <dlfcn.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define MIB ((size_t)1 << 20)
#define BLOCK (32 * MIB)
#define CEILING (4096 * MIB) /* where a route that nobody refuses stops */
#define CHECK(call) do { int code = (call); if (code) { fprintf(stderr, "%s: error %d\n", #call, code); exit(1); } } while (0)

static cudaStream_t stream;
static void *pointer;
static const cudaChannelFormatDesc floats = {32, 0, 0, 0, cudaChannelFormatKindFloat};

static int plain(void) { return cudaMalloc(&pointer, BLOCK); }
static int async(void) { return cudaMallocAsync(&pointer, BLOCK, stream); }

static int pitched(void) {
  size_t pitch;
  return cudaMallocPitch(&pointer, &pitch, 8000, 4096);
}

static int pool(void) {
  static cudaMemPool_t made;
  cudaMemPoolProps properties = {};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location.type = cudaMemLocationTypeDevice;
  if (!made) CHECK(cudaMemPoolCreate(&made, &properties));
  return cudaMallocFromPoolAsync(&pointer, BLOCK, made, cudaStreamPerThread);
}

static int handle(void) {
  CUmemGenericAllocationHandle made;
  CUmemAllocationProp properties = {};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  return ((decltype(&cuMemCreate))dlsym(dlopen("libcuda.so", RTLD_NOW), "cuMemCreate"))(&made, BLOCK, &properties, 0);
}

static int array(void) {
  cudaArray_t made;
  return cudaMallocArray(&made, &floats, 2000, 4100);
}

static int mipmap(void) {
  cudaMipmappedArray_t made;
  return cudaMallocMipmappedArray(&made, &floats, make_cudaExtent(2048, 3072, 0), 8);
}

static int graph(void) {
  cudaGraph_t captured;
  cudaGraphExec_t executable;
  CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  int result = async();
  CHECK(cudaStreamEndCapture(stream, &captured));
  if (!result) result = cudaGraphInstantiate(&executable, captured, 0);
  return result ? result : cudaGraphLaunch(executable, stream);
}

static double microseconds(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

static __global__ void nothing(void) {}
static void launch(void) { nothing<<<1, 1, 0, stream>>>(); }
static void plain_pair(void) { CHECK(cudaMalloc(&pointer, 16 * MIB) || cudaFree(pointer)); }
static void async_pair(void) { CHECK(cudaMallocAsync(&pointer, 16 * MIB, stream) || cudaFreeAsync(pointer, stream)); }

/* One step's mean time, so that work done once in many calls is included. The first tenth wakes the caches and the card. */
static double timed(void (*step)(void), int steps) {
  for (int i = 0; i < steps / 10; i++) step();
  CHECK(cudaStreamSynchronize(stream));
  double start = microseconds();
  for (int i = 0; i < steps; i++) step();
  double taken = microseconds() - start;
  CHECK(cudaStreamSynchronize(stream));
  return taken / steps;
}

static size_t card(void) {
  size_t available, total;
  CHECK(cudaMemGetInfo(&available, &total));
  return total / MIB;
}

/* Times the calls at each line of input. All who take turns share one core, and so whatever slows it. */
static int turns(int live) {
  cudaMemPool_t warm;
  uint64_t everything = UINT64_MAX;
  CHECK(cudaDeviceGetDefaultMemPool(&warm, 0) || cudaMemPoolSetAttribute(warm, cudaMemPoolAttrReleaseThreshold, &everything));
  for (int i = 0; i < live; i++) CHECK(cudaMalloc(&pointer, 512));
  cpu_set_t cores;
  CHECK(sched_getaffinity(0, sizeof cores, &cores));
  for (int core = 0; CPU_COUNT(&cores) > 1; core++) CPU_CLR(core, &cores);
  CHECK(sched_setaffinity(0, sizeof cores, &cores));
  printf("%zu\n", card());
  while (!fflush(stdout) && getchar() != EOF) {
    double plain = timed(plain_pair, 10), async = timed(async_pair, 1000), launches = timed(launch, 500);
    printf("{\"cudaMalloc\": %f, \"cudaMallocAsync\": %f, \"launch\": %f}\n", plain, async, launches);
  }
  return 0;
}

static int fill(const char *name) {
  static const struct { const char *name; int (*allocate)(void); } routes[] = {
      {"plain", plain}, {"pitched", pitched}, {"async", async}, {"pool", pool},
      {"handle", handle}, {"array", array}, {"mipmap", mipmap}, {"graph", graph}};
  for (size_t i = 0; i < sizeof routes / sizeof *routes; i++) {
    if (strcmp(name, routes[i].name)) continue;
    int result = 0;
    for (size_t held = 0; held < CEILING && !result; held += BLOCK) result = routes[i].allocate();
    cudaDeviceSynchronize();
    usleep(500000); /* for the sampler */
    printf("{\"end\": \"%s\"}\n", result ? cudaGetErrorName((cudaError_t)result) : "never refused");
    return 0;
  }
  return 2;
}

int main(int count, char **arguments) {
  if (count < 2) return 2;
  double start = microseconds();
  CHECK(cudaFree(0) || cudaMalloc(&pointer, 512));
  start = microseconds() - start;
  if (!strcmp(arguments[1], "start")) return printf("{\"start\": %f, \"card\": %zu}\n", start, card()) < 0;
  CHECK(cudaStreamCreate(&stream));
  return count < 3 ? fill(arguments[1]) : turns(atoi(arguments[2]));
}
