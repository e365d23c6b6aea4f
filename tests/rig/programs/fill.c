/* Takes 32 MiB blocks on GPU 0 until it is refused or has 4 GiB, and prints their MiB. It runs on a card too.
 *
 *   fill [DRIVER [hold]]     opens DRIVER, by default libcuda.so.1; with `hold` it then waits for its input to end
 */
#include <dlfcn.h>
#include <stdio.h>

#ifdef LINKED
int cuInit(), cuDevicePrimaryCtxRetain(), cuCtxSetCurrent(), cuMemAlloc_v2();
#define CALL(name) name
#else
#define CALL(name) ((int (*)())dlsym(driver, #name))
#endif

int main(int count, char **arguments) {
#ifndef LINKED
  void *driver = dlopen(count > 1 ? arguments[1] : "libcuda.so.1", RTLD_NOW);
  if (!driver) return fputs(dlerror(), stderr), 2;
#endif
  void *context, *block;
  int held = 0, error = CALL(cuInit)(0);
  if (error || (error = CALL(cuDevicePrimaryCtxRetain)(&context, 0))) return fprintf(stderr, "CUDA error %d\n", error), 3;
  CALL(cuCtxSetCurrent)(context);
  while (held < 4096 && !CALL(cuMemAlloc_v2)(&block, (size_t)32 << 20)) held += 32;
  printf("%d\n", held);
  fflush(stdout);
  while (count > 2 && getchar() != EOF) continue;
  return 0;
}
