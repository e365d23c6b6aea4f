#include "core/precedence.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "core/backlog.h"
#include "core/device.h"
#include "core/hindrance.h"
#include "core/patience.h"
#include "core/urgency.h"
#include "platform/once.h"

/* A process counts as working for this long after a launch, and after it has waited for its work to end. */
#define AFTER_LAUNCH MILLISECOND
#define AFTER_WAIT (MILLISECOND / 5)
/* How often a process that may have to yield looks whether it must. */
#define LOOK_EVERY (MILLISECOND / 10)
/* The floor: a job is held back for at most four fifths of each period. In the rest the driver shares the card between
 * it and the urgent job, which leaves it a tenth. */
#define PERIOD (500 * MILLISECOND)
#define MOST_YIELDED (PERIOD / 5 * 4)

typedef struct {
  Urgency urgency;
  atomic_bool leads; /* a lower priority is there */
  atomic_int higher_count;
  _Atomic int64_t higher[MOST_HIGHER];
  _Atomic int64_t promised_until, clear_until;
  atomic_int waits; /* calls under way that wait for the card; changed under PRECEDENCE_LOCK */
} Card;

static Card cards[MOST_DEVICES];
static Members *_Atomic job; /* has the floor's figures, since it is the whole job that must get on */
static atomic_bool matters;
static atomic_int last_device;

/* Call it under PRECEDENCE_LOCK. */
static void promise(Card *card, int64_t span) {
  int64_t until = now() + span;
  if (until < card->promised_until) urgency_retract(&card->urgency, span);
  else urgency_promise(&card->urgency, span);
  card->promised_until = until;
}

/* A little more is promised than is needed, so that most launches make no system call. */
static void note_work(int device) {
  Card *card = &cards[device];
  if (!card->leads || card->promised_until - now() >= AFTER_LAUNCH) return;
  lock(PRECEDENCE_LOCK);
  promise(card, card->waits ? LONGEST_PROMISE : AFTER_LAUNCH + AFTER_LAUNCH / 4);
  unlock(PRECEDENCE_LOCK);
}

static void mention_failure(const char *ledger, int error) {
  static Once said;
  if (is_first_time(&said))
    fprintf(stderr, "gpu-share: the priority of process %d does not order its kernels, because it cannot use its GPU's .priorities "
            "file in the ledger %s (%s); remove that file, or let every user write to the folder\n", getpid(), ledger, strerror(error));
}

/* Returns whether another priority is on the card. */
static bool review(int device, const char *ledger, int priority) {
  Card *card = &cards[device];
  int64_t band = card->urgency.band;
  int error = urgency_join(&card->urgency, ledger, devices_uuid(device), priority);
  if (band != card->urgency.band) card->promised_until = 0;
  if (!error && card->waits) {
    lock(PRECEDENCE_LOCK);
    if (card->waits) promise(card, LONGEST_PROMISE);
    unlock(PRECEDENCE_LOCK);
  }
  if (error && priority) mention_failure(ledger, error);
  Company company = error ? (Company){0} : urgency_company(&card->urgency);
  for (int i = 0; i < company.count; i++) card->higher[i] = company.bands[i];
  card->higher_count = company.count;
  card->leads = company.has_lower;
  return company.has_lower || company.has_higher;
}

/* The priority is that of the innermost job. */
int64_t precedence_review(const Config *config) {
  const struct ConfigPage *page = config->pages, *end = page + config->page_count;
  while (page < end && !(page->members && page_line(page->text, "job") && page_line(page->text, "precedence"))) page++;
  if (page == end) {
    matters = false;
    return SECOND;
  }
  const char *line = page_line(page->text, "precedence"), *folder = field_after(line);
  char ledger[PATH_MAX];
  snprintf(ledger, sizeof ledger, "%.*s", (int)field_length(folder), folder);
  job = page->members;
  bool has_company = false, is_needed = false;
  for (uint64_t left = devices_in_use(); left; left &= left - 1) {
    int device = __builtin_ctzll(left);
    has_company |= review(device, ledger, atoi(line));
    is_needed |= cards[device].leads || cards[device].higher_count;
  }
  matters = is_needed;
  return has_company ? LONGEST_PROMISE / 4 : SECOND / 4;
}

bool precedence_matters(void) { return matters; }

static bool is_outranked(const Card *card) {
  for (int i = 0, count = card->higher_count; i < count; i++)
    if (urgency_is_working(&card->urgency, card->higher[i])) return true;
  return false;
}

static bool is_at_floor(Members *members) {
  int64_t began = members->period_began, time = now();
  if (time - began >= PERIOD || began - time >= PERIOD) {
    members->yielded_before = members->yielded;
    members->period_began = time;
  }
  return members->yielded - members->yielded_before >= MOST_YIELDED;
}

/* Time in which several of the job's threads or processes are held back counts once. */
static void count_yielded(Members *members, int64_t from, int64_t to) {
  int64_t counted = members->yielded_until;
  while (counted < to && !atomic_compare_exchange_weak(&members->yielded_until, &counted, to)) continue;
  if (counted < to) members->yielded += lower(to - higher(from, counted), PERIOD); /* it may have been suspended */
}

/* The floor ends a wait within two periods. So does the loop itself, whatever has become of the job's figures. */
static void yield(Card *card) {
  int64_t start = now(), time = start;
  if (start < card->clear_until) return;
  Members *members = job;
  while (is_outranked(card) && !is_at_floor(members) && time - start < 2 * PERIOD && !patience_is_exiting()) {
    int64_t before = time;
    nanosleep(&(struct timespec){.tv_nsec = lower(higher((time - start) / 64, LOOK_EVERY), MILLISECOND)}, NULL);
    count_yielded(members, before, time = now());
  }
  card->clear_until = time + LOOK_EVERY;
}

/* A thread may wait for an event without having a context. */
static int device_of(Handle stream) {
  uint64_t in_use = devices_in_use();
  if (in_use && !(in_use & (in_use - 1))) return __builtin_ctzll(in_use);
  int device = driver_stream_device(stream);
  return device >= 0 && device < MOST_DEVICES ? device : last_device;
}

static bool may_be_captured(Handle stream) {
  int status = 0;
  return real.cuStreamIsCapturing(stream, &status) != SUCCESS || status;
}

/* While any thread captures a graph, all of the process's launches pass untouched. */
void precedence_before_launch(uint64_t kind, Handle stream) {
  if (hindrance_is_capturing()) return;
  int device = device_of(stream);
  atomic_store_explicit(&last_device, device, memory_order_relaxed);
  if (cards[device].higher_count && (!kind || !may_be_captured(stream))) {
    if (kind) backlog_limit(device, stream, kind, note_work);
    yield(&cards[device]);
  }
  note_work(device);
}

/* The attendant renews the promise for as long as the call lasts. */
int precedence_before_wait(void) {
  int device = device_of(NULL);
  Card *card = &cards[device];
  if (!card->leads) return -1;
  lock(PRECEDENCE_LOCK);
  if (!card->waits++) promise(card, LONGEST_PROMISE);
  unlock(PRECEDENCE_LOCK);
  return device;
}

void precedence_after_wait(int device, bool is_done) {
  if (device < 0) return;
  lock(PRECEDENCE_LOCK);
  if (!--cards[device].waits) promise(&cards[device], is_done ? AFTER_WAIT : AFTER_LAUNCH);
  unlock(PRECEDENCE_LOCK);
}

void precedence_note_work(void) { note_work(device_of(NULL)); }

void precedence_after_fork(void) {
  matters = false;
  for (Card *card = cards; card < cards + MOST_DEVICES; card++) {
    if (!card->urgency.file) continue;
    urgency_after_fork(&card->urgency);
    *card = (Card){0};
  }
}
