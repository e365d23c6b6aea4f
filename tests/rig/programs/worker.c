/* A server on GPU 0: one request a line on stdin, one answer a line on stdout. README.md lists the requests.
 *
 *   worker [lookup]     with `lookup` it finds the driver's functions by cuGetProcAddress, as the runtime does
 *
 * It opens the driver at the first request that needs it, and touches two pages of each block, so hundreds fit a machine.
 */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define IS(name) !strcmp(request, name)
#define CALL(name, ...) ({ static Entry entry_; (entry_ ?: (entry_ = find(#name)))(__VA_ARGS__); })
enum { MIB = 1 << 20, MAX_BLOCKS = 64, WRONG = -1, BAD_REQUEST = -2 };

typedef int (*Entry)();
typedef struct { uint64_t address, size, mark; } Block;

static void *driver, *stream;
static int looks_up, count;
static Block kept[MAX_BLOCKS], tally;

static Entry find(const char *symbol) {
  char name[64];
  Entry entry = NULL;
  int version;
  if (!looks_up) return dlsym(driver, symbol);
  snprintf(name, sizeof name, "%.*s", (int)strcspn(symbol, "_"), symbol);
  ((Entry)dlsym(driver, "cuDriverGetVersion"))(&version);
  ((Entry)dlsym(driver, "cuGetProcAddress"))(name, &entry, version < 12000 ? version : 12000, (uint64_t)0);
  return entry;
}

static int put(uint64_t address, uint64_t value) { return CALL(cuMemcpyHtoD_v2, address, &value, sizeof value); }
static int get(uint64_t address, uint64_t *value) { return CALL(cuMemcpyDtoH_v2, value, address, sizeof *value); }

static int allocate(Block *block, uint64_t size) {
  static uint64_t serial;
  *block = (Block){.size = size, .mark = (uint64_t)getpid() << 32 | ++serial};
  return CALL(cuMemAlloc_v2, &block->address, size) ?: put(block->address, block->mark) ?: put(block->address + size - 8, ~block->mark);
}

static int check(const Block *block) {
  uint64_t first, last;
  int result = get(block->address, &first) ?: get(block->address + block->size - 8, &last);
  return result ?: first == block->mark && last == ~block->mark ? 0 : WRONG;
}

static int check_all(void) {
  int result = check(&tally);
  for (int index = 0; index < count && !result; index++) result = check(&kept[index]);
  return result;
}

static int start(void) {
  static void *context;
  if (tally.address) return 0;
  if (!(driver = dlopen("libcuda.so.1", RTLD_NOW))) fputs(dlerror(), stderr), exit(2);
  int result = context ? 0 : CALL(cuInit, 0) ?: CALL(cuDevicePrimaryCtxRetain, &context, 0);
  if (result) context = NULL;
  return result ?: CALL(cuCtxSetCurrent, context) ?: allocate(&tally, 24) ?: put(tally.address + 8, 0);
}

/* Adds to the sum that lives on the card, with a block that lasts only for this request. */
static int work(uint64_t size, uint64_t addend, uint64_t *sum) {
  Block block;
  int result = size ? allocate(&block, size) ?: check(&block) ?: CALL(cuMemFree_v2, block.address) : 0;
  return result ?: check_all() ?: get(tally.address + 8, sum) ?: put(tally.address + 8, *sum += addend);
}

static int launch(uint64_t milliseconds) {
  char image[64];
  void *module, *function;
  snprintf(image, sizeof image, "code=0 stack=0 ms=%lu", milliseconds);
  int result = CALL(cuModuleLoadData, &module, image) ?: CALL(cuModuleGetFunction, &function, module, "kernel");
  return result ?: CALL(cuLaunchKernel, function, 1, 1, 1, 1, 1, 1, 0, NULL, NULL, NULL);
}

static int serve(const char *request, uint64_t number, uint64_t second, uint64_t *answer) {
  uint64_t scratch[8];
  if (IS("pid")) return *answer = getpid(), 0;
  if (IS("exit")) exit(number);
  int result = start();
  if (result || IS("start")) return result;
  if (IS("keep") && number && count < MAX_BLOCKS) return allocate(&kept[count], number * MIB) ?: (*answer = ++count, 0);
  if (IS("free") && count) return check(&kept[count - 1]) ?: CALL(cuMemFree_v2, kept[*answer = --count].address);
  if (IS("work")) return work(number * MIB, second, answer);
  if (IS("room")) return CALL(cuMemGetInfo_v2, answer, scratch) ?: (*answer /= MIB, 0);
  if (IS("launch")) return launch(number);
  if (IS("sync")) return launch(number) ?: CALL(cuCtxSynchronize);
  if (IS("capture")) return CALL(cuStreamCreate, &stream, 0) ?: CALL(cuStreamBeginCapture_v2, stream, 0);
  if (IS("captured") && stream) return CALL(cuStreamEndCapture, stream, scratch);
  if (IS("ipc")) return CALL(cuIpcGetMemHandle, scratch, count ? kept[count - 1].address : tally.address);
  if (IS("managed")) return CALL(cuMemAllocManaged, scratch, number * MIB, 1);
  return BAD_REQUEST;
}

int main(int given, char **arguments) {
  looks_up = given > 1 && !strcmp(arguments[1], "lookup");
  for (char line[128]; fgets(line, sizeof line, stdin); fflush(stdout)) {
    char request[16] = "";
    uint64_t number = 0, second = 0, answer = 0;
    sscanf(line, "%15s %lu %lu", request, &number, &second);
    int result = serve(request, number, second, &answer);
    if (result > 0) printf("error %d\n", result);
    else if (result) puts(result == WRONG ? "wrong" : "bad request");
    else printf("ok %lu\n", answer);
  }
  return 0;
}
