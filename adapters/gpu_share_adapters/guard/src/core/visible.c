#include "core/visible.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "core/page.h"

static size_t entry_length(const char *entry) { return strcspn(entry, ", \t\n"); }
static bool is_index(const char *entry) { return *entry >= '0' && *entry <= '9'; }
static bool is_uuid(const char *entry) { return !strncmp(entry, "GPU-", 4) || !strncmp(entry, "MIG-", 4); }

/* NULL at the end of the list, which like the driver we take to be the first entry that is no name. */
static const char *first_entry(const char *list) {
  list += strspn(list, " ");
  return is_index(list) || is_uuid(list) ? list : NULL;
}

static const char *next_entry(const char *entry) {
  entry += strcspn(entry, ",\t\n");
  return *entry == ',' ? first_entry(entry + 1) : NULL;
}

static long position_in(const char *list, const char *wanted) {
  long position = 0;
  for (const char *entry = first_entry(list); entry; entry = next_entry(entry), position++)
    if (is_uuid(wanted) ? !strncasecmp(entry, wanted, entry_length(wanted))
                        : is_index(entry) && strtol(entry, NULL, 10) == strtol(wanted, NULL, 10))
      return position;
  return -1;
}

static bool add(const char *cards, long position, char *chosen) {
  const char *card = position < 0 ? NULL : first_entry(cards);
  while (card && position--) card = next_entry(card);
  if (!card || position_in(chosen, card) >= 0 || strlen(chosen) + entry_length(card) + 2 > LONGEST_CARDS) return card;
  if (*chosen) strcat(chosen, ",");
  strncat(chosen, card, entry_length(card));
  return true;
}

/* A job that was placed late still calls its card by the UUID of the one that it was expected to get. */
static long place_of(const char *cards, const char *names, const char *uuid) {
  long position = position_in(cards, uuid);
  return position < 0 ? position_in(names, uuid) : position;
}

/* Indices are the job's own names if all of them are; else they count its cards from 0. */
bool visible_within(const char *cards, const char *asked, char chosen[LONGEST_CARDS]) {
  const char *names = field_after(cards);
  bool by_name = true, complete = true;
  *chosen = 0;
  asked = asked ? asked : cards;
  for (const char *entry = first_entry(asked); entry; entry = next_entry(entry))
    by_name &= is_uuid(entry) || position_in(names, entry) >= 0;
  for (const char *entry = first_entry(asked); entry; entry = next_entry(entry)) {
    long position = is_uuid(entry) ? place_of(cards, names, entry) : by_name ? position_in(names, entry) : strtol(entry, NULL, 10);
    complete &= add(cards, position, chosen);
  }
  if (!complete && !*chosen) add(cards, 0, chosen);
  return complete;
}
