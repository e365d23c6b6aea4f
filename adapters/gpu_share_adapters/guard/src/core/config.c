#include "core/config.h"

#include <limits.h>
#include <locale.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "core/locks.h"
#include "core/exported.h"
#include "platform/program.h"

#define LEARNED ", which chose " /* as in _sizes.py */
enum { USUAL_IDLE_MILLISECONDS = 10000 };

#define STARTED_UNDER(config) (&(StartedUnder){(config)->pages[0].folder, (config)->pages[0].text, (config)->programs})

static const Config empty = {.programs = "", .fault = "the limits of its job are missing"};
const Config *_Atomic latest_config = &empty;

static void *kept(void *memory) {
  if (!memory) abort(); /* the alternative is to run uncapped */
  return memory;
}

static const struct ConfigPage *known_page(const char *folder, size_t length) {
  for (const Config *config = latest_config; config; config = config->previous)
    for (const struct ConfigPage *page = config->pages; page < config->pages + config->page_count; page++)
      if (!strncmp(page->folder, folder, length) && !page->folder[length]) return page;
  return NULL;
}

static void note_fault(Config *config, const char *format, int length, const char *detail) {
  char *fault;
  if (!config->fault && asprintf(&fault, format, length, detail) >= 0) config->fault = fault;
}

/* The generation is read first, so that a change in between is met again. A page that has gone keeps its limits. */
static void add_page(Config *config, const char *folder, size_t length) {
  const struct ConfigPage *known = known_page(folder, length);
  struct ConfigPage page = known ? *known : (struct ConfigPage){.folder = kept(strndup(folder, length))};
  int file;
  if (!page.members && (page.members = page_map(page.folder, &file))) close(file);
  if (page.members) page.generation = page.members->generation;
  char *text = page_read(page.folder);
  const char *heading = text ?: page.text;
  config->strict |= heading && page_heading_says(heading, "strict");
  if (!config->page_count) config->lenient = heading && page_heading_says(heading, "lenient");
  config->lenient &= !config->strict;
  if (text && page_is_known(text)) {
    page.text = text;
  } else if (text) {
    note_fault(config, "its limits in %.*s come from another version of gpu-share; use one version", (int)length, folder);
    free(text);
  } else if (!page.text) {
    note_fault(config, "its limits in %.*s cannot be read; start it with gpu-share run on this machine", (int)length, folder);
  }
  config->pages[config->page_count++] = page;
}

/* The value that a setting has for this program: by the rule of the highest rank, then of the nearest program. */
static const char *setting(const Config *config, const char *name) {
  const char *value = "";
  long best = LONG_MAX;
  for (const char *rule = config->pages[0].text; (rule = page_line(rule, name));) {
    const char *program = field_after(rule);
    int position = field_length(program) ? program_position(config->programs, program, field_length(program)) : LONGEST_PROGRAMS;
    long rank = *rule * (LONGEST_PROGRAMS + 1L) + position;
    if (position < 0 || rank >= best) continue;
    best = rank;
    value = field_after(program);
  }
  return value;
}

/* A rule whose value is "!" is a mistake, whichever setting it is for. It counts only for a program that it wins for. */
static const char *mistake(const Config *config) {
  for (const char *line = config->pages[0].text; line && (line = strchr(line, '\n'));) {
    const char *value = field_after(field_after(field_after(++line)));
    char name[64];
    if (strncmp(value, "!\t", 2)) continue;
    snprintf(name, sizeof name, "%.*s", (int)field_length(line), line);
    if (setting(config, name) == value) return field_after(value);
  }
  return NULL;
}

static int64_t nanoseconds(const char *milliseconds) { return field_length(milliseconds) ? lower(strtoll(milliseconds, NULL, 10), INT64_MAX / 1000000) * 1000000 : 0; }

static const char *const LIMITS[] = {"memory_limit", "memory_fraction", "job_limit", "temporary_limit"};

const Config *config_attach(const char *folder, size_t length, const char *programs) {
  Config *config = kept(calloc(1, sizeof *config));
  config->programs = kept(strdup(programs));
  lock(CONFIG_LOCK);
  add_page(config, folder, length);
  for (const char *outer = config->pages[0].text; (outer = page_line(outer, "within")) && config->page_count < MOST_PAGES;)
    add_page(config, outer, field_length(outer));
  config->mistake = mistake(config) ?: exported_mistake(STARTED_UNDER(config));
  char strict = *setting(config, "strict"); /* an override may differ from the page's heading */
  config->strict |= strict == '1';
  config->lenient = !config->strict && (config->lenient || strict == '0');
  char idle = *setting(config, "idle");
  config->idle = idle == 't' ? TRIM : idle == 's' ? SWAP : idle == 'p' ? PARK : KEEP;
  config->may_borrow = field_length(setting(config, "memory_request"));
  for (int i = 0; i < config->page_count; i++) config->may_borrow |= field_length(page_room_limits(config->pages[i].text)) > 0;
  if (config->idle) config->idle_after = nanoseconds(setting(config, "idle_after")) ?: USUAL_IDLE_MILLISECONDS * 1000000L;
  config->release_after = nanoseconds(setting(config, "release_after"));
  config->previous = latest_config;
  latest_config = config;
  unlock(CONFIG_LOCK);
  return config;
}

/* Under the lock, lest the page that another thread has just attached be replaced by the one before it. */
const Config *config_renew(void) {
  lock(CONFIG_LOCK);
  const Config *old = latest_config, *config = config_attach(old->pages[0].folder, strlen(old->pages[0].folder), old->programs);
  unlock(CONFIG_LOCK);
  return config;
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

Bytes config_limit_for(const char *text, int index, const char *uuid, Bytes total) {
  Bytes limit = UNLIMITED;
  for (int best = 0;; text++) {
    size_t length = strcspn(text, ":,\t\n");
    int found = length && text[length] == ':' ? closeness(text, length, index, uuid) : 0;
    if (found > best) {
      best = found;
      limit = amount(text + length + 1, total);
    }
    text += strcspn(text, ",\t\n");
    if (*text != ',') return limit;
  }
}

static Bytes optional_amount(const char *text, Bytes whole) { return field_length(text) && *text != '!' ? amount(text, whole) : -1; }

Limits config_limits(const Config *from, int index, const char *uuid, Bytes total, bool oversubscribes) {
  Limits limits = {.cap = UNLIMITED, .unified = *setting(from, "unified_memory") == '1'};
  limits.lean = *setting(from, "lean_context") == '1';
  limits.shows_card = *setting(from, "nvml_view") == '1';
  const char *lowest = "", *any = "";
  for (size_t i = 0; i < sizeof LIMITS / sizeof *LIMITS; i++) {
    const char *value = setting(from, LIMITS[i]);
    Bytes limit = config_limit_for(value, index, uuid, total);
    if (limit < limits.cap) limits.cap = limit, lowest = value;
    if (field_length(value)) any = value;
  }
  for (int i = 0; i < from->page_count; i++) {
    const char *job = page_line(from->pages[i].text, "job");
    if (!job) continue;
    Bytes limit = config_limit_for(job, index, uuid, total);
    limits.jobs[limits.job_count++] = (__typeof__(*limits.jobs)){limit, from->pages[i].folder};
    if (limit < limits.cap) limits.cap = limit, lowest = job;
    if (field_length(job)) any = job;
  }
  if (*any && !*lowest) limits.left_out = field_after(any);
  /* A cap that `auto` learned before the card was known is nobody's mistake. */
  const char *source = field_after(lowest);
  if (*lowest && limits.cap > total && !limits.unified && !memmem(source, field_length(source), LEARNED, strlen(LEARNED)))
    limits.above_card = source;
  if (limits.cap != UNLIMITED && !(limits.unified && oversubscribes)) limits.cap = lower(limits.cap, total);
  limits.cap = lower(limits.cap, exported_limit(STARTED_UNDER(from), total));
  limits.request = config_limit_for(setting(from, "memory_request"), index, uuid, total);
  limits.host = higher(optional_amount(setting(from, "host_memory_limit"), 0), 0);
  limits.overhead = optional_amount(setting(from, "overhead"), total);
  limits.retain = lower(optional_amount(setting(from, "pool_retain"), limits.cap == UNLIMITED ? total : limits.cap), limits.cap);
  return limits;
}
