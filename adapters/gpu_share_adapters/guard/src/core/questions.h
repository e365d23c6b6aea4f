/* Driver calls that only ask, as a health check's do. They are not work, so they keep no process from resting.
 * A parked driver may block on any call, so the answers are recorded before the process leaves the card. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

#include "platform/driver.h"

/* How a question is answered while the process is parked. */
typedef enum {
  CONSTANT,    /* with the driver's answer, recorded before the first parking */
  VARIABLE,    /* the same, but recorded before each */
  ASKS_DRIVER, /* it cannot be, so it wakes the process */
  POLLS_STREAM, /* with success, since all its streams were done before it was parked */
  GETS_CAPTURE, /* with "none", since a process that is capturing is never parked */
  STARTS, TOTAL_MEMORY, FREE_MEMORY, GETS_CONTEXT, GETS_DEVICE, GETS_DEVICE_OF, SETS_CONTEXT, /* from the guard's own state */
  MOVES_CONTEXT, /* it wakes the process, and changes the thread's current context */
  WORKS,         /* the same, and it counts as work */
} Answering;

/* `name` and `version` are for cuGetProcAddress. `shape` has a letter for each argument; see questions.c. */
typedef struct { const char *symbol, *name; int version; Answering answering; const char *shape; } Question;
/* The last has no symbol. */
extern const Question questions[];

/* The question that an exported function is, or NULL. */
const Question *question_of(const char *symbol);
/* The same for a call whose parameters we need not know, so that its version does not matter. */
const Question *question_in_any_version(const char *name);
static inline bool question_changes_context(const Question *question) { return question->answering >= SETS_CONTEXT; }

/* From now on the gate leads all questions here, and reports each change of a thread's context with
 * questions_note_context. No process is parked before this has been called. */
void questions_follow_contexts(void);
void questions_note_context(void);

/* As activity_close. If the driver is going to be locked, record the answers first. A swap does not lock it. */
bool questions_close_gate(uint64_t mark, bool locks_driver);
/* For a caller that has found the gate closed. */
typedef enum { ANSWERED, GATE_IS_OPEN, DRIVER_MAY_ANSWER, MUST_WAKE } Recollection;
Recollection questions_recall(const Question *question, const uintptr_t *arguments, int *result);
/* What cuMemGetInfo gives on a device, without the driver. Either may be NULL. False if that is not known. */
bool questions_memory(int index, size_t *available, size_t *total);
/* Stop answering, in a process that can never come back. Its health check must fail. */
void questions_forget(void);
