/* What CUDA_VISIBLE_DEVICES means inside a job that was given its cards. `within` in visibility.py is its twin. */
#pragma once
#include <stdbool.h>

enum { LONGEST_CARDS = 4096 };

/* Write the UUIDs that `asked` (NULL if unset) stands for. `cards` is the page's line: UUIDs, then the names
 * that the job was given. False if `asked` names a card that the job does not have. */
bool visible_within(const char *cards, const char *asked, char chosen[LONGEST_CARDS]);
