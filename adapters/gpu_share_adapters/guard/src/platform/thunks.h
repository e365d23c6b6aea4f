/* A thunk stands before each of the driver's functions. It is one jump: to its target, or by a detour. */
#pragma once
#include <stdint.h>

enum { MOST_THUNKS = 3072 };

/* No call has more than 15 integers or two floats, so these carry the arguments of every one. */
#define ANY_INTEGERS(X) X(0), X(1), X(2), X(3), X(4), X(5), X(6), X(7), X(8), X(9), X(10), X(11), X(12), X(13), X(14), X(15)
#define AS_PARAMETER(n) uintptr_t word##n
#define AS_ARGUMENT(n) word##n
#define ANY_PARAMETERS ANY_INTEGERS(AS_PARAMETER), double real0, double real1
#define ANY_ARGUMENTS ANY_INTEGERS(AS_ARGUMENT), real0, real1

/* The first thunks are exported under the driver's names, in the order of HOOKS and OTHER_EXPORTS. */
void *thunk_address(int index);
void thunk_lead_to(int index, void *target);
/* Lead it to the function that `thunks_detour_by` has named, which gets the bits of `index` after the arguments. */
void thunk_detour(int index);
void thunks_detour_by(int (*function)(ANY_PARAMETERS, double index));
/* Make the first `count` thunks that have no target unknown to dlsym, as they are in the driver behind. */
void thunks_hide(void *const *targets, int count);
