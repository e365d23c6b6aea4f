/* Made from gpu_share/_page/layout.py by tools/write_layout.py. Do not edit. */
#pragma once
#include <stddef.h>
#include <stdint.h>

#define MAGIC "gpushr6\n"
enum { SLOTS = 2047, NOTES = 2, NOTE_SIZE = 896, PROGRAMS = 64, LINEAGE_SIZE = 232, CACHE_LINE = 64 };
enum { WORKING = 1, RESTING = 2, PARKED = 3, WAITING = 4 };
enum { FOR_OTHERS = 1, FOR_SIBLINGS = 2 };

typedef struct {
  _Alignas(CACHE_LINE) _Atomic int64_t held; /* What the process holds on the card, and what it is about to allocate. */
  _Atomic int64_t held_back; /* What it is not shown as free, because libraries will need it later. */
  _Atomic int64_t peak; /* The most that it has held. */
  _Atomic int64_t cap; /* Its cap, or -1 if it has none. */
  _Atomic uint64_t card[2]; /* The card's UUID. */
  _Atomic int32_t pid; /* The process, as it knows itself. */
  _Atomic int32_t state; /* WORKING, RESTING, PARKED or WAITING. */
  _Atomic uint32_t refusals; /* How often a limit has refused it. */
  _Atomic uint32_t excused_mebibytes; /* How far code or a lowered limit has put it past one; all ones if unknown. */
  _Atomic int64_t needed; /* Its peak without what its allocators only cached; 0 where they do not tell. */
  _Atomic int64_t idle_since; /* When it last called the driver, in nanoseconds since 1970; 0 unless it is idle. */
  _Atomic int64_t parked; /* What it has moved to host RAM. That still counts in `held`, towards its job's limit. */
  _Atomic int64_t claim; /* What it needs to have reserved: its cap, what it holds since it rested, or nothing. */
  _Atomic int64_t bound; /* The lowest limit of this job and those around it, which bounds the sum of all claims. */
  _Atomic int16_t hindrance; /* Above 0 while something keeps it from being parked; see core/hindrance.h. */
  _Atomic int8_t foreign; /* Above 0 if its reservation belongs to another page. */
  _Atomic int8_t unified; /* Above 0 if it has unified memory, so that what the card cannot hold goes to host RAM. */
  _Atomic uint32_t host_mebibytes; /* Its HOST_MEMORY_LIMIT, or 0. */
  _Atomic int32_t request; /* Counts its requests to have its cap reserved. */
  _Atomic int32_t answer; /* Written by the supervisor: `request` to grant that, or its negative to refuse it. */
  _Atomic int32_t order; /* Written by the supervisor: counts the orders to park. */
  _Atomic uint32_t trims; /* The last request to give caches back that it has served. */
  _Atomic int32_t program; /* The entry of its program, counted from 1; 0 if there was none left. */
  _Atomic int64_t base; /* What it may hold without borrowing: its request, -1 for its whole job's, 0 for its cap. */
  _Atomic int64_t wanted; /* What it asks to have reserved, if it has a `base`. Any other process asks for its cap. */
  _Atomic int8_t has_base; /* Above 0 while its request is reserved for it, as it is unless it rests. */
  _Atomic int8_t has_trimmed; /* Above 0 if it has given its caches back since it last borrowed. */
  _Atomic int8_t repay; /* Written by the supervisor: FOR_OTHERS or FOR_SIBLINGS while somebody waits for its room. */
  _Atomic int8_t releases; /* Above 0 while it is to leave the card even if nobody waits; see core/release.h. */
  _Atomic int8_t swaps; /* Above 0 if it leaves the card by a swap, so that its context stays. */
  _Atomic int8_t is_queued; /* Set by the supervisor once there was no room for what it `wanted`. */
  _Atomic int32_t advanced; /* Written by the supervisor: the sum of `request` and `order` for which `advance` holds. */
  _Atomic int64_t advance; /* Written by the supervisor: what it may hold while its request waits for the rest. */
  _Atomic int64_t movable; /* What a swap would take off the card. It is kept true while the process is idle. */
  _Atomic int64_t pinned; /* The host RAM that it has pinned for swaps. */
  _Atomic int64_t may_pin; /* Written by the supervisor: it may pin more for as long as `pinned` is below this. */
} Slot;
_Static_assert(offsetof(Slot, may_pin) == 192, "as in layout.py");
_Static_assert(sizeof(Slot) == 256, "as in layout.py");

typedef struct {
  _Alignas(CACHE_LINE) _Atomic int64_t needed; /* The most that one of its processes needed. */
  _Atomic int64_t cap; /* The highest cap of any of them. */
  _Atomic int64_t refusals; /* The most refusals that one of them met. */
  char lineage[LINEAGE_SIZE]; /* Its override key and its ancestors', with commas between them. */
} Program;
_Static_assert(offsetof(Program, lineage) == 24, "as in layout.py");
_Static_assert(sizeof(Program) == 256, "as in layout.py");

typedef struct {
  _Alignas(CACHE_LINE) char magic[8]; /* Says which layout the file has. */
  _Atomic uint64_t generation; /* Counts the changes of the limits. */
  _Atomic uint64_t refusals; /* How often a limit has refused one of the job's processes. */
  _Atomic uint32_t slots_in_use; /* No slot from this one on has ever been used. */
  _Atomic uint32_t bell; /* A futex that tells everyone to look at the page again. */
  _Atomic int64_t past_peak; /* The highest `peak` of the processes whose slots have been taken again. */
  _Atomic int64_t past_needed; /* The same for `needed`. */
  _Atomic uint64_t waits; /* How often a member has had to wait for room. */
  _Atomic uint64_t wakes; /* How often a parked member has been restored. */
  _Atomic int64_t waited; /* Nanoseconds spent waiting for room. */
  _Atomic int64_t parked; /* Nanoseconds spent parked. */
  _Atomic uint64_t trims; /* Counts the requests to give caches back. */
  _Atomic uint32_t managed; /* Above 0 once the reservation may be less than the job was admitted with. */
  _Atomic uint32_t notes; /* Counts the lines that have been put in `note`. */
  _Atomic uint32_t notes_said; /* How many of those a member has written to its stderr. */
  _Atomic uint64_t context; /* What the last new context took, and on which card; see job_note_context. */
  _Atomic int64_t release_until; /* Until this time, in nanoseconds since 1970, `gpu-share release` waits for the job. */
  _Atomic int64_t yielded; /* Nanoseconds for which a launch of the job was held back for a higher priority. */
  _Atomic int64_t yielded_until; /* Up to when that has been counted, on the monotonic clock. */
  _Atomic int64_t period_began; /* When the floor's present period began, on the same clock; see core/precedence.c. */
  _Atomic int64_t yielded_before; /* What `yielded` was then. */
  char note[NOTES][NOTE_SIZE]; /* A ring of lines for the job's stderr. */
  char objection[NOTE_SIZE]; /* Written by the supervisor: why the job cannot leave the card, for `release`. */
  _Atomic uint32_t programs_in_use; /* How many entries for programs have been taken. It may pass PROGRAMS. */
  _Atomic int64_t refused_size; /* Of the last refusal: what was asked for, or 0 if that is not known. */
  _Atomic int64_t refused_held; /* What the refused process held then. */
  _Atomic int64_t refused_others; /* What other processes held under the same limit. */
  _Atomic int64_t refused_limit; /* That limit. */
  _Atomic int64_t full_size; /* What the card last had no room for: -1 if that is not known, 0 if it has had room. */
  _Atomic int64_t full_free; /* What the card had free then, or -1 if that is not known. */
  _Atomic uint64_t full_refusals; /* What `refusals` was then, which tells whether a limit has refused since. */
  Slot slots[SLOTS];
  Program programs[PROGRAMS];
} Members;
_Static_assert(offsetof(Members, full_refusals) == 2896, "as in layout.py");
_Static_assert(offsetof(Members, slots) == 2944, "as in layout.py");
