#include "core/backlog.h"

#include <stdatomic.h>

#include "core/durations.h"
#include "core/hindrance.h"
#include "core/locks.h"
#include "core/patience.h"
#include "platform/bytes.h"
#include "platform/clock.h"
#include "platform/thread.h"

enum { TRACKS = 16, STRETCHES = 16 };
/* The work that may be queued behind the stretch that is running. With more, the urgent job waits longer, once for each
 * lower job. With less, the card runs dry whenever the lower job's CPU is late. */
#define MOST_WAITING (MILLISECOND / 3)
/* A stretch ends once it is this long. A launch that has never been timed counts as much. */
#define FULL_STRETCH (MOST_WAITING / 2)
/* The same kernel may take longer next time, so no launch counts as less than this. */
#define SHORTEST_LAUNCH (MOST_WAITING / 32)
/* Timing a launch takes two events, so only a few of the short ones are timed again. The clock chooses which.
 * The number is a prime, because a clock may count in steps of 10 or 64 ns. */
#define TIMED_ONE_IN 31
/* A short wait spins, as the driver's own do. A sleep or a sched_yield could outlast the kernels that are left. */
#define SPINNING (2 * MILLISECOND)
/* Earlier work may be waiting for this very launch, or for the thread that makes it. So a wait ends after this long,
 * and there is none for ten times as long. But the queue may just be deep, and it fills again meanwhile. So if the next
 * wait comes at once it may take twice as long, and so on, until one has seen the queue's end. */
#define FIRST_PATIENCE (250 * MILLISECOND)
#define MOST_PATIENCE (8 * FIRST_PATIENCE)

/* The launches between two events. */
typedef struct {
  int64_t expected; /* nanoseconds */
  uint64_t timed;   /* the kind of its only launch, if that is being timed */
} Stretch;

/* One stream. Its events last as long as their context, and are only ever used while that is current. */
typedef struct {
  Handle context, stream;
  uint64_t context_id; /* tells it from an earlier context at the same address, which ended by a call without a hook */
  uintptr_t thread;    /* for the per-thread stream */
  bool is_claimed;     /* by one thread, which alone may use the fields below; changed under PRECEDENCE_LOCK */
  /* A ring. The stretches from `oldest` on are not known to have ended, and `open` is the one that takes new launches. */
  unsigned oldest, open;
  Stretch stretches[STRETCHES];
  Handle ends[STRETCHES]; /* the event after each stretch */
} Track;

static struct { Track tracks[TRACKS]; unsigned taken; } devices[MOST_DEVICES];
static _Atomic int64_t unlimited_until, next_patience;

static bool has_context_of(const Track *track, const Track *other) { return track->context == other->context && track->context_id == other->context_id; }

/* If all are in use, the stream takes over the events of another in its context. NULL if there is none. */
static Track *track_for(int device, const Track *wanted) {
  Track *tracks = devices[device].tracks, *unused = NULL;
  for (Track *track = tracks; track < tracks + TRACKS; track++) {
    if (has_context_of(track, wanted) && track->stream == wanted->stream && track->thread == wanted->thread) return track;
    if (!track->context || (track->context == wanted->context && !has_context_of(track, wanted))) unused = track;
  }
  if (unused) return *unused = *wanted, unused;
  for (int tries = 0; tries < TRACKS; tries++) {
    Track *track = &tracks[devices[device].taken++ % TRACKS];
    if (!has_context_of(track, wanted) || track->is_claimed) continue;
    track->stream = wanted->stream;
    track->thread = wanted->thread;
    track->stretches[track->open % STRETCHES].timed = 0; /* its two events would be on different streams */
    return track;
  }
  return NULL;
}

static int close_stretch(Track *track, Handle stream) {
  Handle *end = &track->ends[track->open % STRETCHES];
  int result = (*end ? SUCCESS : real.cuEventCreate(end, 0)) ?: real.cuEventRecord(*end, stream);
  if (!result) track->stretches[++track->open % STRETCHES] = (Stretch){0};
  return result;
}

/* Returns NOT_READY while the oldest stretch is still running. */
static int drop_oldest(Track *track) {
  Handle start = track->ends[(track->oldest - 1) % STRETCHES], end = track->ends[track->oldest % STRETCHES];
  int result = real.cuEventQuery(end);
  if (result) return result;
  uint64_t kind = track->stretches[track->oldest++ % STRETCHES].timed;
  float milliseconds;
  if (kind && start && real.cuEventElapsedTime(&milliseconds, start, end) == SUCCESS)
    durations_note(kind, lower(higher((int64_t)((double)milliseconds * MILLISECOND), SHORTEST_LAUNCH), MOST_WAITING));
  return SUCCESS;
}

/* One place in the ring stays free, so that the event before the oldest stretch is kept. */
static bool has_room(const Track *track, Stretch launch) {
  if (track->oldest == track->open) return true;
  int64_t waiting = launch.expected;
  for (unsigned each = track->open; each != track->oldest; each--) waiting += track->stretches[each % STRETCHES].expected;
  return waiting <= MOST_WAITING && track->open - track->oldest < STRETCHES - 1;
}

static int add(Track *track, Handle stream, Stretch launch) {
  Stretch *open = &track->stretches[track->open % STRETCHES];
  bool is_complete = open->expected >= FULL_STRETCH || open->timed || (open->expected && launch.timed);
  int result = is_complete ? close_stretch(track, stream) : SUCCESS;
  while (!result && !has_room(track, launch)) result = drop_oldest(track);
  open = &track->stretches[track->open % STRETCHES];
  if (!result) *open = (Stretch){open->expected + launch.expected, launch.timed};
  return result;
}

/* Returns NOT_READY if the launch must wait.
 * Another thread may begin a capture at any time, even on this stream. It must not do so between our check and our calls. */
static int try_to_add(int device, const Track *wanted, Stretch launch) {
  if (!hindrance_hold_captures()) return NOT_PERMITTED;
  lock(PRECEDENCE_LOCK);
  Track *track = track_for(device, wanted);
  int result = !track ? NOT_PERMITTED : track->is_claimed ? NOT_READY : SUCCESS;
  if (!result) track->is_claimed = true;
  unlock(PRECEDENCE_LOCK);
  if (!result) {
    result = add(track, wanted->stream, launch);
    lock(PRECEDENCE_LOCK);
    track->is_claimed = false;
    unlock(PRECEDENCE_LOCK);
  }
  hindrance_allow_captures();
  return result;
}

void backlog_limit(int device, Handle stream, uint64_t kind, void (*meanwhile)(int device)) {
  int64_t start = now(), expected = durations_of(kind) ?: FULL_STRETCH;
  Track wanted = {.context = driver_context(), .stream = stream, .thread = stream == PER_THREAD(NULL) ? thread_self() : 0};
  if (start < unlimited_until || !wanted.context) return;
  real.cuCtxGetId(wanted.context, &wanted.context_id); /* from CUDA 12.0 on */
  Stretch launch = {expected, expected >= FULL_STRETCH || start % TIMED_ONE_IN == 0 ? kind : 0};
  int64_t earlier = next_patience, patience = start - unlimited_until < earlier ? earlier : FIRST_PATIENCE;
  SPARE_CAPTURES;
  while (try_to_add(device, &wanted, launch) == NOT_READY) {
    int64_t waited = now() - start;
    if (waited >= patience || patience_is_exiting()) {
      next_patience = lower(2 * patience, MOST_PATIENCE);
      unlimited_until = now() + 10 * patience;
      return;
    }
    meanwhile(device);
    if (waited >= SPINNING) nanosleep(&(struct timespec){.tv_nsec = MILLISECOND / 10}, NULL);
  }
}

void backlog_forget(int device, Handle context) {
  lock(PRECEDENCE_LOCK);
  for (Track *track = devices[device].tracks; track < devices[device].tracks + TRACKS; track++)
    if (track->context == context) *track = (Track){0};
  unlock(PRECEDENCE_LOCK);
}
