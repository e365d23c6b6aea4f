/* Whether the program is calling the driver, and closing the way there. It is counted only once a process may rest. */
#pragma once
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

/* One word, so that closing and entering cannot pass each other: the program's calls under way, our own threads',
 * whether the way is closed, and a count of the program's entries and returns. */
#define PROGRAMS_CALL ((uint64_t)1)
#define OWN_CALL ((uint64_t)1 << 16)
#define CLOSED ((uint64_t)1 << 24)
#define STEP ((uint64_t)1 << 25)

extern _Atomic uint64_t activity;
typedef struct { int depth; bool is_own; } Caller;
extern __thread Caller caller;

/* False if the way is closed. */
static inline bool activity_enter(Caller *who) {
  uint64_t call = who->is_own ? OWN_CALL : PROGRAMS_CALL;
  if (atomic_fetch_add(&activity, who->is_own ? call : call + STEP) & CLOSED) {
    activity -= call;
    return false;
  }
  who->depth++;
  return true;
}

/* For a thread that has left in the middle of a call, and knows whether the way is open. */
static inline void activity_come_back(Caller *who) {
  who->depth++;
  activity += who->is_own ? OWN_CALL : PROGRAMS_CALL + STEP;
}

static inline void activity_leave(Caller *who) {
  who->depth--;
  activity += who->is_own ? -OWN_CALL : STEP - PROGRAMS_CALL;
}

/* A mark stays current for as long as the program neither makes a call nor is inside one. */
static inline uint64_t activity_mark(void) { return activity / STEP; }
static inline bool activity_since(uint64_t mark) {
  uint64_t word = activity;
  return word / STEP != mark || word % OWN_CALL;
}

/* False if a call is under way, or one was made since `mark`. */
static inline bool activity_close(uint64_t mark) { return atomic_compare_exchange_strong(&activity, &(uint64_t){mark * STEP}, mark * STEP + CLOSED); }
static inline void activity_open(void) { activity &= ~CLOSED; }
static inline bool activity_is_closed(void) { return activity & CLOSED; }
void activity_after_fork(void);
