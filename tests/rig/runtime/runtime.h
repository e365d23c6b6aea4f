/* What the files of the simulated CUDA runtime share. It is built once for each RUNTIME_VERSION.
 * Like the real one it is not linked to the driver: it opens libcuda.so.1 and asks cuGetProcAddress. */
#pragma once
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* For the errors that the rig gives, the runtime's numbers equal the driver's. */
enum { OK = 0, OUT_OF_MEMORY = 2, NOT_SUPPORTED = 801, MAX_DEVICES = 32 };

typedef int (*Entry)();

/* Calls a driver function, which is looked up once for each place that calls it. */
#define DRIVER(name, ...) ({ static Entry entry_; if (!entry_) entry_ = runtime_entry(#name, RUNTIME_VERSION, 0); entry_(__VA_ARGS__); })
/* The same in the current device's primary context, keeping an error for cudaGetLastError. */
#define IN_CONTEXT(name, ...) runtime_result(runtime_enter() ?: DRIVER(name, __VA_ARGS__))
#define NOTHING(name) int name(void) { return OK; }
#define ANSWERS(name, type, value) int name(type *out) { *out = (value); return OK; }
#define ALIAS(name, target) extern __typeof(target) name __attribute__((alias(#target)));

#pragma GCC visibility push(hidden)
Entry runtime_entry(const char *name, int version, uint64_t flags);
int runtime_start(void);
int runtime_enter(void);
int runtime_result(int result);
/* Loads a module the first time that `loaded`, a flag for each device, is seen on the current one. */
int runtime_load_once(char *loaded);
#pragma GCC visibility pop
