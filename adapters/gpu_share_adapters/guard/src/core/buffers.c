#include "core/buffers.h"

#include "platform/stack.h"

static const char ASSERTING[] =
    ".version 6.0\n.target sm_50\n.address_size 64\n"
    ".extern .func __assertfail(.param .b64 a, .param .b64 b, .param .b32 c, .param .b64 d, .param .b64 e);\n"
    ".visible .entry asserts() { call __assertfail, (0, 0, 0, 0, 0); ret; }\n";

/* They took 92 MiB beside a context of 518. Other code goes into shared pages. */
Bytes buffers_cost(const Device *device) {
  Bytes buffers = round_up((uint64_t)device->context_guess / 5, PAGE);
  return device->largest_load > buffers / 2 ? PAGE : buffers;
}

/* A larger block was probably sized from the free figure, and must fit. */
bool buffers_are_due(const Device *device, Bytes size, Bytes room) {
  if (device->largest_load || !device->first_context || device->growing) return false;
  Bytes cost = buffers_cost(device);
  if (size > cost || room < cost || room - size >= cost) return false;
  Stack stack = stack_now();
  return stack_has(&stack, "libc10_cuda");
}

/* The module stays, or they might go with it. Where this fails they come with the first kernel, as they would have. */
void buffers_take(void) {
  SPARE_CAPTURES;
  Handle module, function;
  if (real.cuModuleLoadData(&module, ASSERTING) || real.cuModuleGetFunction(&function, module, "asserts")) return;
  real.cuFuncGetAttribute(&(int){0}, 0, function);
}
