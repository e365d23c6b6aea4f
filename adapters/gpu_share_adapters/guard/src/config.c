#include "config.h"

#include <locale.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

static const Config empty = {NULL, "", "", ""};
const Config *_Atomic config = &empty;

static const char *variable(const char *name) {
  const char *value = getenv(name);
  return value ? value : "";
}

bool config_read(void) {
  const char *settings = variable("_GPU_SHARE_GUARD"), *jobs = variable("_GPU_SHARE_JOBS");
  const char *file = variable("_GPU_SHARE_REFUSAL_FILE");
  if (*settings && strcmp(settings, "v1") && strncmp(settings, "v1;", 3)) return false;
  const Config *old = config;
  if (!strcmp(settings, old->settings) && !strcmp(jobs, old->jobs) && !strcmp(file, old->refusal_file)) return true;
  Config *next = malloc(sizeof *next + strlen(settings) + strlen(jobs) + strlen(file) + 3);
  if (!next) return false;
  next->settings = (char *)(next + 1);
  next->jobs = stpcpy(next->settings, settings) + 1;
  next->refusal_file = stpcpy(next->jobs, jobs) + 1;
  strcpy(next->refusal_file, file);
  next->previous = atomic_exchange(&config, next);
  return true;
}

/* Bytes, or "x" and a ratio of `whole`. The program's locale may have a decimal comma. */
static Bytes amount(const char *text, Bytes whole) {
  if (*text != 'x') return bounded(strtoull(text, NULL, 10));
  locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
  double size = plain ? strtod_l(text + 1, NULL, plain) * (double)whole : 0;
  if (plain) freelocale(plain);
  return size >= (double)LARGEST ? LARGEST : size > 0 ? (Bytes)size : 0;
}

/* How closely a key names the card: 3 by UUID, 2 by index, 1 as the default, 0 not at all. */
static int closeness(const char *key, size_t length, int index, const char *uuid) {
  if (*key == '*') return 1;
  if (length <= 4) return strspn(key, "0123456789") == length && strtol(key, NULL, 10) == index ? 2 : 0;
  return strncasecmp(key + 4, uuid, length - 4) ? 0 : 3; /* after "GPU-" or "MIG-" */
}

static Bytes limit_for(const char *text, int index, const char *uuid, Bytes total) {
  Bytes limit = UNLIMITED;
  for (int best = 0;; text++) {
    size_t length = strcspn(text, ":,;@");
    int found = length && text[length] == ':' ? closeness(text, length, index, uuid) : 0;
    if (found > best) {
      best = found;
      limit = amount(text + length + 1, total);
    }
    text += strcspn(text, ",;@");
    if (*text != ',') return limit;
  }
}

static const char *value_of(const char *text, const char *field) {
  const char *found = strstr(text, field);
  return found ? found + strlen(field) : NULL;
}

Limits config_limits(const Config *from, int index, const char *uuid, Bytes total, bool oversubscribes) {
  Limits limits = {.process = UNLIMITED, .overhead = -1, .retain = -1};
  for (const char *text = from->settings; (text = value_of(text, ";limit="));)
    limits.process = lower(limits.process, limit_for(text, index, uuid, total));
  limits.cap = limits.process;
  for (const char *text = from->jobs, *at; (at = strchr(text, '@')) && limits.job_count < MOST_JOBS;) {
    Bytes limit = limit_for(text, index, uuid, total);
    text = strchrnul(at, ';');
    if (limit != UNLIMITED) {
      limits.jobs[limits.job_count++] = (__typeof__(*limits.jobs)){limit, at + 1, (int)(text - at - 1)};
      limits.cap = lower(limits.cap, limit);
    }
    if (*text) text++;
  }
  limits.unified = value_of(from->settings, ";unified=1");
  if (limits.cap != UNLIMITED && !(limits.unified && oversubscribes)) limits.cap = lower(limits.cap, total);
  const char *overhead = value_of(from->settings, ";overhead="), *retain = value_of(from->settings, ";retain=");
  if (overhead) limits.overhead = amount(overhead, total);
  if (retain) limits.retain = lower(amount(retain, limits.cap == UNLIMITED ? total : limits.cap), limits.cap);
  return limits;
}
