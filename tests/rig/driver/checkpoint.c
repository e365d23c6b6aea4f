/* The checkpoint calls, for the caller's own process. Contents never move; the bookings and the host RAM do. */
#include <sys/mman.h>
#include <unistd.h>

#include "driver.h"

enum { RUNNING, LOCKED_STATE, CHECKPOINTED };
typedef enum { LOCK, CHECKPOINT, RESTORE, UNLOCK, GET_STATE, GET_THREAD } Step; /* bits of the board's switches */
typedef struct { unsigned milliseconds, reserved[15]; } Arguments;

/* What each obstacle does. Reports differ by driver, so every way to fail is given to some kind. */
typedef enum { REFUSED, HANGS, NO_RETURN } Effect;
static const struct { const char *mistake; Effect effect; } effects[OBSTACLES] = {
    [MANAGED_MEMORY] = {"mistake:managed", REFUSED},
    [CAPTURE] = {"mistake:capture", REFUSED},
    [IPC_IMPORTED] = {"mistake:ipc-imported", HANGS},
    [MULTICAST] = {"mistake:multicast", HANGS},
    [IPC_EXPORTED] = {"mistake:ipc-exported", NO_RETURN},
    [HANDLE_EXPORTED] = {"mistake:handle-exported", NO_RETURN},
    [HANDLE_IMPORTED] = {"mistake:handle-imported", NO_RETURN},
};

_Atomic int sim_obstacles[OBSTACLES];
static pthread_mutex_t one_at_a_time = PTHREAD_MUTEX_INITIALIZER;
static _Atomic int state;
static int lost; /* no restore will succeed */
static Tenant saved;
static void *copy;
static size_t copy_size;

static size_t total(const Tenant *tenant) {
  size_t size = 0;
  for (int card = 0; card < MAX_CARDS; card++) size += tenant->held[card];
  return size;
}

static void transfer(void) { sim_sleep_until(sim_now() + total(&saved) / MIB * board()->transfer_ns_per_mib); }

static void leave_cards(int count) {
  for (int card = 0; card < count; card++) board_book(card, -(int64_t)saved.held[card], -saved.contexts[card]);
}

static int lock(const Arguments *arguments) {
  if (state != RUNNING) return ILLEGAL_STATE;
  Tenant own = board_own();
  for (int card = 0; card < board()->card_count; card++)
    if (own.contexts[card] && board()->cards[card].parent >= 0) return board_log("mistake:mig", -1, 0, NOT_SUPPORTED);
  if (!sim_close_door(arguments ? arguments->milliseconds : 0)) return NOT_READY;
  state = LOCKED_STATE;
  return OK;
}

static int meet_obstacles(void) {
  for (int kind = 1; kind < OBSTACLES; kind++) {
    if (!sim_obstacles[kind]) continue;
    board_log(effects[kind].mistake, -1, 0, NOT_SUPPORTED);
    if (effects[kind].effect == REFUSED) return NOT_SUPPORTED;
    while (effects[kind].effect == HANGS) pause();
    lost = 1;
  }
  return OK;
}

static int checkpoint(const Arguments *arguments) {
  int result = state == LOCKED_STATE ? meet_obstacles() : ILLEGAL_STATE;
  if (result) return result;
  sim_finish_work();
  saved = board_own();
  copy_size = total(&saved) / 1000 * board()->ram_per_mille;
  copy = copy_size ? mmap(NULL, copy_size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0) : NULL;
  if (copy == MAP_FAILED) return OUT_OF_MEMORY;
  transfer();
  board_suspend(1);
  leave_cards(board()->card_count);
  state = CHECKPOINTED;
  return OK;
}

static int restore(const Arguments *arguments) {
  if (state != CHECKPOINTED) return ILLEGAL_STATE;
  if (lost) return OPERATING_SYSTEM;
  for (int card = 0; card < board()->card_count; card++) {
    if (board_book(card, saved.held[card], saved.contexts[card])) continue;
    leave_cards(card);
    lost = 1;
    return board_log("mistake:restore-without-room", card, saved.held[card], OUT_OF_MEMORY);
  }
  transfer();
  if (copy) munmap(copy, copy_size);
  state = LOCKED_STATE;
  return OK;
}

static int unlock(const Arguments *arguments) {
  if (state != LOCKED_STATE) return ILLEGAL_STATE;
  state = RUNNING;
  board_suspend(0);
  sim_open_door();
  return OK;
}

static int admit(Step step, int pid) {
  if (!sim_started()) return NOT_INITIALIZED;
  if (pid != getpid()) return pid > 0 ? NOT_SUPPORTED : INVALID_VALUE;
  if (board()->hanging >> step & 1) board_log("hanging", -1, 0, OK);
  while (board()->hanging >> step & 1) sim_pause();
  return board()->failing >> step & 1 ? NOT_SUPPORTED : OK;
}

/* Only Lock's time limit may be other than zero. Restoring onto other cards is not modelled. */
static int check(Step step, const Arguments *arguments) {
  static const Arguments zero;
  size_t from = step == LOCK ? sizeof zero.milliseconds : 0;
  return arguments && memcmp((const char *)arguments + from, &zero, sizeof zero - from) ? INVALID_VALUE : OK;
}

UNCOUNTED static int change(const char *call, Step step, int (*act)(const Arguments *), int pid, const Arguments *arguments) {
  sim_pass_door(1);
  int result = admit(step, pid) ?: check(step, arguments);
  if (!result) {
    pthread_mutex_lock(&one_at_a_time);
    result = act(arguments);
    pthread_mutex_unlock(&one_at_a_time);
  }
  board_log(call, -1, step == CHECKPOINT || step == RESTORE ? total(&saved) : 0, result);
  sim_pass_door(-1);
  return result;
}

UNCOUNTED static int answer(Step step, int pid, int *out, int value) {
  sim_pass_door(1);
  int result = out ? admit(step, pid) : INVALID_VALUE;
  if (!result) *out = value;
  sim_pass_door(-1);
  return result;
}

UNCOUNTED int cuCheckpointProcessLock(int pid, Arguments *given) { return change(__func__, LOCK, lock, pid, given); }
UNCOUNTED int cuCheckpointProcessCheckpoint(int pid, Arguments *given) { return change(__func__, CHECKPOINT, checkpoint, pid, given); }
UNCOUNTED int cuCheckpointProcessRestore(int pid, Arguments *given) { return change(__func__, RESTORE, restore, pid, given); }
UNCOUNTED int cuCheckpointProcessUnlock(int pid, Arguments *given) { return change(__func__, UNLOCK, unlock, pid, given); }
UNCOUNTED int cuCheckpointProcessGetState(int pid, int *out) { return answer(GET_STATE, pid, out, state); }
/* The real driver has a thread of its own for this. Here the main thread stands for it. */
UNCOUNTED int cuCheckpointProcessGetRestoreThreadId(int pid, int *out) { return answer(GET_THREAD, pid, out, pid); }
