/* PRIORITY orders kernels. A process that has a lower priority beside it on a card says when it works, and one that
 * has a higher priority beside it holds its launches back meanwhile. While neither is so, no call comes here. */
#pragma once
#include "core/config.h"
#include "platform/driver.h"

/* For the attendant: learn who else is on our cards. Returns the nanoseconds after which it should do so again. */
int64_t precedence_review(const Config *config);
/* Whether the calls below are wanted, as of the last review. */
bool precedence_matters(void);

/* May wait. `kind` is from durations_kind, or 0 if the launch's parameters are not known.
 * The per-thread stream must be named as such. */
void precedence_before_launch(uint64_t kind, Handle stream);
/* Around a call that may wait for the card. The first returns what the second takes. */
int precedence_before_wait(void);
void precedence_after_wait(int device, bool is_done);
/* The program has asked whether its work is done, and it is not. */
void precedence_note_work(void);
void precedence_after_fork(void);
