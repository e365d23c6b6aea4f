#include "core/questions.h"

#include <stdlib.h>
#include <string.h>

#include "core/activity.h"
#include "core/context.h"

enum { INVALID_CONTEXT = 201, MOST_ARGUMENTS = 3, TEXT_SIZE = 96, LAST_ATTRIBUTE = 160, LAST_GRAPH_ATTRIBUTE = 3, LAST_POOL_ATTRIBUTE = 8 };

/* A question's shape has one letter for each of its arguments.
 *
 * Outputs:  4, 8  a value of so many bytes       Inputs:  d  any device
 *           u     a UUID                                  D  a device whose pools are in use
 *           t     a text                                  p  a pool that is in use
 *                                                         c  a context
 *                                                         n  the size of the text's buffer
 *                                                         a, g, k  an attribute of a device, of its graphs, of a pool
 */
#define ASKS(name, suffix, ...) {#name #suffix, #name, __VA_ARGS__}
const Question questions[] = {
    ASKS(cuDeviceGetCount, , 2000, CONSTANT, "4"),
    ASKS(cuDeviceGet, , 2000, CONSTANT, "4d"),
    ASKS(cuDeviceGetName, , 2000, CONSTANT, "tnd"),
    ASKS(cuDeviceGetPCIBusId, , 4010, CONSTANT, "tnd"),
    ASKS(cuDeviceGetUuid, , 9020, CONSTANT, "ud"),
    ASKS(cuDeviceGetUuid, _v2, 11040, CONSTANT, "ud"),
    ASKS(cuDeviceGetAttribute, , 2000, CONSTANT, "4ad"),
    ASKS(cuDevicePrimaryCtxGetState, , 7000, VARIABLE, "d44"),
    ASKS(cuCtxGetApiVersion, , 3020, VARIABLE, "c4"),
    ASKS(cuDeviceGetMemPool, , 11020, VARIABLE, "8D"),
    ASKS(cuDeviceGetDefaultMemPool, , 11020, VARIABLE, "8D"),
    ASKS(cuMemPoolGetAttribute, , 11020, VARIABLE, "pk8"),
    ASKS(cuDeviceGetGraphMemAttribute, , 11040, VARIABLE, "Dg8"),
    ASKS(cuGetProcAddress, , 11030, ASKS_DRIVER, ""),
    ASKS(cuGetProcAddress, _v2, 12000, ASKS_DRIVER, ""),
    ASKS(cuGetErrorName, , 6000, ASKS_DRIVER, ""),
    ASKS(cuGetErrorString, , 6000, ASKS_DRIVER, ""),
    ASKS(cuInit, , 2000, STARTS, ""),
    ASKS(cuDeviceTotalMem, _v2, 3020, TOTAL_MEMORY, ""),
    ASKS(cuMemGetInfo, _v2, 3020, FREE_MEMORY, ""),
    ASKS(cuCtxGetCurrent, , 4000, GETS_CONTEXT, ""),
    ASKS(cuCtxGetDevice, , 2000, GETS_DEVICE, ""),
    ASKS(cuCtxGetDevice, _v2, 13000, GETS_DEVICE_OF, ""),
    ASKS(cuCtxSetCurrent, , 4000, SETS_CONTEXT, ""),
    ASKS(cuCtxPushCurrent, _v2, 4000, MOVES_CONTEXT, ""),
    ASKS(cuCtxPopCurrent, _v2, 4000, MOVES_CONTEXT, ""),
    {0},
};

/* One recorded call: its inputs in `about`, and its outputs one after another in `data`. */
typedef struct { const Question *question; uintptr_t about[MOST_ARGUMENTS]; _Alignas(8) char data[TEXT_SIZE]; } Answer;
/* A thread's current context. `is_lost` means that it was changed behind a closed gate, where we could not read it. */
typedef struct { Handle context; int device; bool is_noted, is_lost; } Current;

/* Under QUESTION_LOCK. The constant answers come first. */
static Answer *answers;
static size_t answer_count, constant_count, capacity;
static bool driver_is_locked; /* for as long as the gate is closed */
static atomic_bool is_forgotten, follows_contexts, knows_all_threads;
static __thread Current current;

const Question *question_of(const char *symbol) {
  for (const Question *question = questions; question->symbol; question++)
    if (!strcmp(symbol, question->symbol)) return question;
  return question_in_any_version(symbol);
}

const Question *question_in_any_version(const char *name) {
  static const Question WORK = {.answering = WORKS}, ABOUT_STREAM = {.answering = ASKS_DRIVER};
  static const Question POLL = {.answering = POLLS_STREAM}, CAPTURE = {.answering = GETS_CAPTURE};
  static const struct { const char *beginning; const Question *question; } calls[] = {
      {"cuCtxCreate", &WORK}, {"cuCtxDestroy", &WORK}, {"cuCtxAttach", &WORK},     {"cuCtxDetach", &WORK},
      {"cuCtxPush", &WORK},   {"cuCtxPop", &WORK},     {"cuCtxSetCurrent", &WORK}, {"cuGLCtxCreate", &WORK},
      {"cuStreamIsCapturing", &CAPTURE},               {"cuStreamGetCaptureInfo", &ABOUT_STREAM}, {"cuStreamQuery", &POLL},
  };
  for (size_t i = 0; i < sizeof calls / sizeof *calls; i++)
    if (!strncmp(name, calls[i].beginning, strlen(calls[i].beginning))) return calls[i].question;
  return NULL;
}

/* If CUDA has not started yet, no thread can have chosen a context without our seeing it. */
void questions_follow_contexts(void) {
  if (follows_contexts) return;
  knows_all_threads = real.cuDeviceGetCount(&(int){0}) != SUCCESS;
  follows_contexts = true;
}

void questions_note_context(void) {
  Caller *who = activity_caller();
  if ((current.is_lost = !activity_enter_to_ask(who))) return;
  current = (Current){driver_context(), driver_device(), .is_noted = true};
  activity_leave_asked(who);
}

static size_t size_of(char letter) { return letter == '4' ? 4 : letter == '8' ? 8 : letter == 'u' ? 16 : letter == 't' ? TEXT_SIZE : 0; }

/* Make the call with the inputs in `answer`, and record its outputs if it succeeds. */
static void record(Answer answer) {
  int (*call)(uintptr_t, uintptr_t, uintptr_t) = driver_export(answer.question->symbol);
  uintptr_t given[MOST_ARGUMENTS] = {0};
  for (size_t at = 0, used = 0; answer.question->shape[at]; used += size_of(answer.question->shape[at++]))
    given[at] = size_of(answer.question->shape[at]) ? (uintptr_t)(answer.data + used) : answer.about[at];
  if (!call || call(given[0], given[1], given[2]) != SUCCESS) return;
  if (answer_count == capacity) {
    Answer *more = realloc(answers, (2 * capacity + 256) * sizeof *more);
    if (!more) return;
    answers = more;
    capacity = 2 * capacity + 256;
  }
  answers[answer_count++] = answer;
}

static void ask_from(Answer answer, int at);

static void ask_about(Answer answer, int at, uintptr_t first, uintptr_t last) {
  for (answer.about[at] = first; answer.about[at] <= last; answer.about[at]++) ask_from(answer, at + 1);
}

/* Asking for a pool or for graph memory may make the driver set them up. A checkpoint must find the process as the
 * program left it, so only what the program has used is asked about. */
static void ask_about_devices_in_use(Answer answer, int at, char letter) {
  FOR_EACH_DEVICE(device) {
    uintptr_t index = (uintptr_t)device->index, context = (uintptr_t)context_on(device);
    if (context && letter == 'c') ask_about(answer, at, context, context);
    if (context && letter == 'D' && device->pools) ask_about(answer, at, index, index);
    for (Pool *pool = letter == 'p' ? device->pools : NULL; pool; pool = pool->next)
      ask_about(answer, at, (uintptr_t)pool->handle, (uintptr_t)pool->handle);
  }
}

/* Record an answer for every combination of values that the arguments from number `at` on can have. */
static void ask_from(Answer answer, int at) {
  char letter = answer.question->shape[at];
  int count = 0;
  switch (letter) {
    case 0: return record(answer);
    case 'n': return ask_about(answer, at, TEXT_SIZE, TEXT_SIZE);
    case 'a': return ask_about(answer, at, 1, LAST_ATTRIBUTE);
    case 'g': return ask_about(answer, at, 0, LAST_GRAPH_ATTRIBUTE);
    case 'k': return ask_about(answer, at, POOL_THRESHOLD, LAST_POOL_ATTRIBUTE);
    case 'D': case 'p': case 'c': return ask_about_devices_in_use(answer, at, letter);
    case 'd':
      if (real.cuDeviceGetCount(&count) == SUCCESS && count) ask_about(answer, at, 0, (uintptr_t)count - 1);
      return;
    default: return ask_from(answer, at + 1);
  }
}

static void ask_all(Answering answering) {
  SPARE_CAPTURES;
  for (const Question *question = questions; question->symbol; question++)
    if (question->answering == answering) ask_from((Answer){.question = question}, 0);
}

static void record_all(void) {
  answer_count = constant_count;
  if (!constant_count) ask_all(CONSTANT);
  constant_count = answer_count;
  ask_all(VARIABLE);
}

bool questions_close_gate(uint64_t mark, bool locks_driver) {
  if (activity_since(mark) || (locks_driver && !follows_contexts)) return false;
  lock(QUESTION_LOCK);
  if ((driver_is_locked = locks_driver)) record_all();
  bool is_closed = activity_close(mark);
  unlock(QUESTION_LOCK);
  return is_closed;
}

/* Whether a recorded call had the inputs that are now `given`. An int is passed in a 64-bit register whose upper half
 * is undefined, so only the lower half is compared. */
static bool is_about(const Answer *answer, const uintptr_t *given) {
  for (int at = 0; answer->question->shape[at]; at++) {
    char letter = answer->question->shape[at];
    bool fits = size_of(letter)                  ? given[at] != 0
                : letter == 'n'                  ? (int)given[at] > (int)strnlen(answer->data, TEXT_SIZE)
                : letter == 'p' || letter == 'c' ? given[at] == answer->about[at]
                                                 : (int)given[at] == (int)answer->about[at];
    if (!fits) return false;
  }
  return true;
}

static bool look_up(const Question *question, const uintptr_t *given) {
  for (const Answer *answer = answers; answer < answers + answer_count; answer++) {
    if (answer->question != question || !is_about(answer, given)) continue;
    for (size_t at = 0, used = 0; question->shape[at]; used += size_of(question->shape[at++])) {
      size_t size = question->shape[at] == 't' ? strnlen(answer->data, TEXT_SIZE - 1) + 1 : size_of(question->shape[at]);
      if (size) memcpy((void *)given[at], answer->data + used, size);
    }
    return true;
  }
  return false;
}

bool questions_memory(int index, size_t *available, size_t *total) {
  if (index < 0 || index >= MOST_DEVICES || !(devices_in_use() >> index & 1) || is_forgotten) return false;
  Device *device = device_lock(index);
  bool is_capped = device_is_capped(device);
  if (is_capped && available) *available = (size_t)higher(device_room(device) - device_held_back(device), 0);
  if (is_capped && total) *total = (size_t)device->limits.cap;
  device_unlock(device);
  return is_capped;
}

/* Answer from the thread's recorded context. cuCtxSetCurrent succeeds only if it changes nothing. We cannot just pretend
 * to change it, because the CUDA runtime also reads the current context through the driver's export tables. */
static bool answer_for_thread(Answering answering, const uintptr_t *given, int *result) {
  if (current.is_lost || !(current.is_noted || knows_all_threads)) return false;
  if (answering == SETS_CONTEXT) return (Handle)given[0] == current.context;
  if (answering == FREE_MEMORY) return current.context && questions_memory(current.device, (size_t *)given[0], (size_t *)given[1]);
  if (!given[0] || (answering == GETS_DEVICE_OF && given[1] && (Handle)given[1] != current.context)) return false;
  if (answering == GETS_CONTEXT) *(Handle *)given[0] = current.context;
  else if (current.context && current.device >= 0) *(int *)given[0] = current.device;
  else *result = INVALID_CONTEXT;
  return true;
}

/* False if only the driver can answer. */
static bool recall(const Question *question, const uintptr_t *given, int *result) {
  switch (question->answering) {
    case CONSTANT: case VARIABLE: return look_up(question, given);
    case POLLS_STREAM: return true;
    case GETS_CAPTURE:
      if (given[1]) *(int *)given[1] = 0;
      return given[1];
    case STARTS: return !(unsigned)given[0];
    case TOTAL_MEMORY: return given[0] && questions_memory((int)given[1], NULL, (size_t *)given[0]);
    case ASKS_DRIVER: case MOVES_CONTEXT: case WORKS: return false;
    default: return answer_for_thread(question->answering, given, result);
  }
}

static Recollection behind_closed_gate(const Question *question, const uintptr_t *given, int *result) {
  *result = SUCCESS;
  if (is_forgotten) return MUST_WAKE;
  if (driver_is_locked) return recall(question, given, result) ? ANSWERED : MUST_WAKE;
  bool is_answered = question->answering == FREE_MEMORY && questions_memory(driver_device(), (size_t *)given[0], (size_t *)given[1]);
  return is_answered ? ANSWERED : DRIVER_MAY_ANSWER;
}

Recollection questions_recall(const Question *question, const uintptr_t *arguments, int *result) {
  lock(QUESTION_LOCK);
  Recollection found = activity_is_closed() ? behind_closed_gate(question, arguments, result) : GATE_IS_OPEN;
  unlock(QUESTION_LOCK);
  return found;
}

void questions_forget(void) { is_forgotten = true; }
