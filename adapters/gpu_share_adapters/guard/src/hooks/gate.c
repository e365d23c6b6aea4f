/* The gate before every function of the driver, be it exported or looked up. In a process that may rest it counts
 * the calls, and wakes the process if it is parked. Beside another priority it orders the launches. Otherwise it costs one jump. */
#include <string.h>

#include "core/activity.h"
#include "core/hindrance.h"
#include "core/locks.h"
#include "core/pieces.h"
#include "core/precedence.h"
#include "core/questions.h"
#include "core/room.h"
#include "hooks/hooks.h"
#include "platform/exports.h"
#include "platform/thunks.h"

static void *targets[MOST_THUNKS];
static uint8_t tells[MOST_THUNKS], roles[MOST_THUNKS];
static const Question *asks[MOST_THUNKS];
static int used;
static bool counts, may_park, orders; /* under GATE_LOCK */

/* NULL, with a driver's code in `failure`, if the process cannot be woken. */
__attribute__((noinline, cold)) static Caller *enter_slowly(int *failure) {
  activity_take_lane();
  Caller *who = activity_caller();
  while (!activity_enter(who))
    if ((*failure = room_wake())) return NULL;
  return who;
}

/* For a call that is being ordered, or that may hinder parking. */
__attribute__((noinline)) static int call_specially(ANY_PARAMETERS, uint64_t index) {
  if (roles[index]) return ordering_pass(ANY_ARGUMENTS, targets[index], roles[index]);
  if (tells[index] == SHARES_HANDLE) {
    word1 = piece_translate(word1, true);
    word2 = piece_translate(word2, true);
    word3 = piece_translate(word3, true);
  }
  hindrance_before(tells[index]);
  int result = ((int (*)(ANY_PARAMETERS))targets[index])(ANY_ARGUMENTS);
  hindrance_after(tells[index], result);
  return result;
}

static inline uint64_t index_in(double bits) {
  uint64_t index;
  memcpy(&index, &bits, sizeof index);
  return index;
}

/* The usual case calls nothing before the driver, so the arguments stay in their registers. */
__attribute__((always_inline)) static inline int count_as_work(ANY_PARAMETERS, uint64_t index, bool is_special) {
  int failure;
  Caller *who = activity_lane();
  if (!(activity_has_lane() && activity_enter(who)) && !(who = enter_slowly(&failure))) return failure;
  int result = is_special ? call_specially(ANY_ARGUMENTS, index) : ((int (*)(ANY_PARAMETERS))targets[index])(ANY_ARGUMENTS);
  activity_leave(who);
  return result;
}

static int work(ANY_PARAMETERS, double index_bits) { return count_as_work(ANY_ARGUMENTS, index_in(index_bits), false); }
static int work_specially(ANY_PARAMETERS, double index_bits) { return count_as_work(ANY_ARGUMENTS, index_in(index_bits), true); }

/* A question that a parked process cannot answer wakes it, as work does. */
static int ask(ANY_PARAMETERS, double index_bits) {
  uint64_t index = index_in(index_bits);
  const Question *question = asks[index];
  Caller *who = activity_has_lane() ? activity_lane() : (activity_take_lane(), activity_caller());
  Recollection found = question->answering == WORKS ? MUST_WAKE : GATE_IS_OPEN;
  int result;
  while (found == GATE_IS_OPEN && !activity_enter_to_ask(who)) found = questions_recall(question, (uintptr_t[]){word0, word1, word2}, &result);
  if (found == ANSWERED) return result;
  result = found == MUST_WAKE ? work(ANY_ARGUMENTS, index_bits) : ((int (*)(ANY_PARAMETERS))targets[index])(ANY_ARGUMENTS);
  if (found == GATE_IS_OPEN) activity_leave_asked(who);
  if (question_changes_context(question)) questions_note_context();
  return result;
}

/* TensorFlow and JAX ask every few seconds whether their streams are done, even when they have nothing to do. So the
 * question counts as work only if the answer is no. */
static int poll_stream(ANY_PARAMETERS, double index_bits) {
  int result = ask(ANY_ARGUMENTS, index_bits);
  return result == NOT_READY ? work_specially(ANY_ARGUMENTS, index_bits) : result;
}

/* A new thread retains the primary context when it chooses its GPU. If that context exists, no memory is touched. */
static int retain_context(ANY_PARAMETERS, double index_bits) {
  return driver_primary_is_active((int)word1) ? real.cuDevicePrimaryCtxRetain((Handle *)word0, (int)word1) : work(ANY_ARGUMENTS, index_bits);
}

/* Frameworks ask several questions for each launch, so those go straight to the driver wherever they can. Only a
 * checkpoint locks the driver. A swapped process needs our answer only for its free memory.
 * Calls that hinder parking are noted in every process, since apply() may turn parking on later. */
static void *route_of(int index) {
  const Question *question = asks[index];
  if (question && question->answering == POLLS_STREAM) return counts ? poll_stream : orders ? work_specially : targets[index];
  if (counts && question && (may_park || question->answering == FREE_MEMORY)) return ask;
  if (question && question->answering != WORKS) return targets[index];
  if (counts && !may_park && targets[index] == (void *)cuDevicePrimaryCtxRetain) return retain_context;
  if ((orders && roles[index]) || (tells[index] && (counts || tells[index] != MAY_START_NCCL))) return work_specially;
  return counts ? work : targets[index];
}

static void route(int index) { thunk_lead_to(index, route_of(index)); }

static int add(const char *name, void *target, const Question *question, bool has_hook) {
  roles[used] = ordering_role_of(name, has_hook);
  asks[used] = question;
  targets[used] = target;
  tells[used] = (uint8_t)hindrance_tell_of(name);
  route(used);
  return used++;
}

void gate_open(void) {
#define NAME(symbol, ...) #symbol "\0"
#define HOOK(symbol, ...) (void *)symbol,
  static const char names[] = HOOKS(NAME) OTHER_EXPORTS(NAME);
  static void *const hooks[] = {HOOKS(HOOK)};
  for (const char *name = names; *name; name += strlen(name) + 1) {
    void *drivers = driver_export(name);
    bool has_hook = drivers && used < (int)(sizeof hooks / sizeof *hooks);
    add(name, has_hook ? hooks[used] : drivers, question_of(name), has_hook);
  }
  thunks_hide(targets, used);
  for (int index = 0; index < used; index++) { /* a program that was linked to one has found it already */
    if (targets[index]) continue;
    targets[index] = (void *)driver_lacks_it;
    route(index);
  }
}

void gate_count_if_wanted(void) {
  const Config *config = config_now();
  if (!config->idle && !config->may_borrow) return;
  if (config->idle == PARK) questions_follow_contexts();
  lock(GATE_LOCK);
  bool changes = !counts || (config->idle == PARK && !may_park);
  counts = true;
  may_park |= config->idle == PARK;
  for (int index = 0; changes && index < used; index++) route(index);
  unlock(GATE_LOCK);
}

void gate_review(void) {
  gate_count_if_wanted();
  lock(GATE_LOCK);
  bool changes = orders != precedence_matters();
  orders ^= changes;
  for (int index = 0; changes && index < used; index++)
    if (roles[index]) route(index);
  unlock(GATE_LOCK);
}

void *gate_before(const char *name, void *function, const Question *question) {
  if (!strncmp(name, "cuCheckpoint", 12) || !strcmp(name, "cuGetExportTable")) return function; /* see exports.h */
  lock(GATE_LOCK);
  int index = 0, tell = hindrance_tell_of(name);
  while (index < used && !(targets[index] == function && tells[index] == tell) && thunk_address(index) != function) index++;
  if (index == used && used < MOST_THUNKS) add(name, function, question, false);
  unlock(GATE_LOCK);
  if (index == MOST_THUNKS) hindrance_note(FAILED);
  return index < MOST_THUNKS ? thunk_address(index) : function;
}
