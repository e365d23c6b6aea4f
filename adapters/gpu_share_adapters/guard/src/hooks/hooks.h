/* What the hooks need of each other, beside the driver's own calls. */
#pragma once

void virtual_after_fork(void);
/* Examine every kernel again: handles may be given out anew, or the stacks have shrunk. */
void launches_forget(void);
void launches_note_context(void);
