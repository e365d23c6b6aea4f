/* Counting the program's driver calls, to tell when it is idle, and closing the gate to new calls while it is parked.
 * All calls are counted only in a process that has IDLE or a request. */
#pragma once
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#include "platform/thread.h"

/* A count packs four fields, from its lowest bits up: the program's calls under way, questions and our own threads' calls under way,
 * whether the gate is closed, and the steps, of which each of the program's calls makes one as it enters and one as it
 * returns. The process's count is the sum of `activity` and of all lanes. */
#define PROGRAMS_CALL ((uint64_t)1)
#define OWN_CALL ((uint64_t)1 << 14)
#define CLOSED ((uint64_t)1 << 28)
#define STEP ((uint64_t)1 << 29)

extern __attribute__((visibility("hidden"))) _Atomic uint64_t activity;

/* One thread's state in the gate. A model makes thousands of calls for one answer, so counting must be cheap.
 * A thread therefore gets a lane if it can: a Caller in a table that is indexed by a hash of the thread's ID. Finding it
 * needs no __tls_get_addr, and counting in it needs no atomic instruction, since activity_close uses membarrier instead.
 * Without membarrier, or if another thread has the lane, the thread adds to `activity` atomically. */
typedef struct { _Alignas(64) _Atomic uintptr_t owner; _Atomic uint64_t count; int depth; bool is_own; } Caller;
enum { LANE_BITS = 8 };
extern __attribute__((visibility("hidden"))) Caller lanes[1 << LANE_BITS];

/* The only lane that this thread can have. */
static inline Caller *activity_lane(void) { return &lanes[thread_self() * 0x9e3779b97f4a7c15u >> (64 - LANE_BITS)]; }
static inline bool activity_has_lane(void) { return atomic_load_explicit(&activity_lane()->owner, memory_order_relaxed) == thread_self(); }
Caller *activity_caller(void);
/* Call it between driver calls. Our own threads take no lane, because a later thread with the same ID inherits it. */
void activity_take_lane(void);
void activity_mark_thread_as_own(void);

static inline void activity_add(Caller *who, uint64_t change) {
  if (__builtin_expect(!atomic_load_explicit(&who->owner, memory_order_relaxed), false)) activity += change;
  else atomic_store_explicit(&who->count, atomic_load_explicit(&who->count, memory_order_relaxed) + change, memory_order_release);
  atomic_signal_fence(memory_order_seq_cst);
}

static inline bool activity_is_closed(void) { return activity & CLOSED; }

/* Count as inside a call, without checking the gate. For a thread that left its call to wait. */
static inline void activity_come_back(Caller *who) {
  who->depth++;
  activity_add(who, who->is_own ? OWN_CALL : PROGRAMS_CALL + STEP);
}

static inline void activity_leave(Caller *who) {
  who->depth--;
  activity_add(who, who->is_own ? -OWN_CALL : STEP - PROGRAMS_CALL);
}

/* False if the gate is closed. A caller first counts itself and then checks the gate, while activity_close first closes
 * it and then reads the counts. So at least one of them sees the other. */
static inline bool activity_enter(Caller *who) {
  activity_come_back(who);
  if (!activity_is_closed()) return true;
  activity_leave(who);
  return false;
}

/* The same for a call that is no work; see questions.h. It makes no step. */
static inline void activity_leave_asked(Caller *who) { activity_add(who, -OWN_CALL); }

static inline bool activity_enter_to_ask(Caller *who) {
  activity_add(who, OWN_CALL);
  if (!activity_is_closed()) return true;
  activity_leave_asked(who);
  return false;
}

/* A mark stays current for as long as the program neither makes a call nor is inside one. */
uint64_t activity_mark(void);
bool activity_since(uint64_t mark);
/* False if a call is under way, or one was made since `mark`. The gate may then have been closed for a moment.
 * Questions and our own threads' calls get a little time to return. */
bool activity_close(uint64_t mark);
static inline void activity_open(void) { activity &= ~CLOSED; }
/* Give out lanes from now on, if the kernel can fence other threads. It may take some milliseconds. */
void activity_offer_lanes(void);
void activity_after_fork(void);
