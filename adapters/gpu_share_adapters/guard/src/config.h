/* The limits, as the environment gives them. ../_variables.py writes and describes the format. */
#pragma once
#include <stdbool.h>

#include "bytes.h"

enum { MOST_JOBS = 8 };

/* Never changed or freed once in use, so that threads read it without a lock. */
typedef struct Config {
  const struct Config *previous;
  char *settings, *jobs, *refusal_file;
} Config;

/* What a Config means for one card. */
typedef struct {
  Bytes process;  /* this process's own limit, or UNLIMITED */
  Bytes cap;      /* the lowest of that and the jobs' limits */
  Bytes overhead; /* -1 if not given */
  Bytes retain;   /* -1 if not given */
  bool unified;
  int job_count;
  struct { Bytes limit; const char *path; int path_length; } jobs[MOST_JOBS];
} Limits;

extern const Config *_Atomic config;

/* Read the environment again. False, with nothing changed, if it is in an unknown format. */
bool config_read(void);
Limits config_limits(const Config *from, int index, const char *uuid, Bytes total, bool oversubscribes);
