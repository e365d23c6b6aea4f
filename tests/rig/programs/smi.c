/* Asks NVML as nvidia-smi does, and prints for each card its total, used and free MiB.
 *
 *   smi [VERSION [LIBRARY]]     VERSION of the memory query is 1 or 2; LIBRARY is by default libnvidia-ml.so.1
 */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>

#define CALL(name) ((int (*)())dlsym(nvml, #name))

int main(int count, char **arguments) {
  void *nvml = dlopen(count > 2 ? arguments[2] : "libnvidia-ml.so.1", RTLD_NOW), *card;
  if (!nvml || CALL(nvmlInit_v2)()) return fputs("NVML does not start\n", stderr), 2;
  int is_first = (count > 1 && *arguments[1] == '1') || !CALL(nvmlDeviceGetMemoryInfo_v2);
  for (unsigned index = 0; !CALL(nvmlDeviceGetHandleByIndex_v2)(index, &card); index++) {
    struct { uint64_t total, free, used; } first;
    struct { uint64_t version, total, reserved, free, used; } second = {0x02000028};
    int error = is_first ? CALL(nvmlDeviceGetMemoryInfo)(card, &first) : CALL(nvmlDeviceGetMemoryInfo_v2)(card, &second);
    if (error) return fprintf(stderr, "NVML error %d\n", error), 3;
    if (!is_first) first.total = second.total, first.free = second.free, first.used = second.used;
    printf("%lu %lu %lu\n", first.total >> 20, first.used >> 20, first.free >> 20);
  }
  return 0;
}
