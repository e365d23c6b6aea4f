/* A thread that acts for the process while the program makes no calls: it trims for siblings, rests and parks. */
#pragma once

/* Start it, unless it runs. */
void attendant_start(void);
void attendant_after_fork(void);
