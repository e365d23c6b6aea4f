#include "core/swap.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "core/arena.h"
#include "core/backing.h"
#include "core/context.h"
#include "core/hindrance.h"
#include "core/measure.h"
#include "platform/once.h"

/* So much is copied in one step. Unmapping is quicker, so a step may unmap more. */
#define BATCH (128 * MIB)
#define UNMAPPING_BATCH (4 * BATCH)
#define WORTH_A_WORD (64 * MIB)

/* The plan is each piece's stage and its offset in the arena. It is out of date once the program makes a call
 * (`mark`) or changes a piece (`version`). */
static struct { bool is_made, is_saved; uint64_t mark, version; } plan;

static bool is_planned(uint64_t mark) { return plan.is_made && plan.mark == mark && plan.version == pieces_version(); }

/* Run a step on a locked device, in its arena's context. A device without a context has nothing that could move. */
static int within(Device *device, int (*step)(Device *, Arena *, Bytes), Bytes size) {
  SPARE_CAPTURES;
  Arena *arena = &arenas[device->index];
  Handle context = arena->context = arena->context ?: context_on(device);
  int result = context ? real.cuCtxPushCurrent_v2(context) : SUCCESS;
  if (!context || result != SUCCESS) return result;
  result = step(device, arena, size);
  real.cuCtxPopCurrent_v2(&context);
  return result;
}

/* Run a step on every device, and stop at the first error. */
static int everywhere(int (*step)(Device *, Arena *, Bytes), Bytes size) {
  int result;
  FOR_EACH_DEVICE(device)
    if ((result = within(device, step, size))) return device_unlock_with(device, result);
  return SUCCESS;
}

static Bytes movable(const Device *device) {
  if (device->config->idle != SWAP || hindrance_on(device)) return 0;
  bool has_context = device->created_contexts || arenas[device->index].context || driver_primary_is_active(device->index);
  return has_context ? pieces_movable(device->index) : 0;
}

static Bytes in_stage(const Device *device, unsigned stage) {
  Bytes sum = 0;
  FOR_EACH_PIECE(piece, device) sum += piece->stage == stage ? piece->size : 0;
  return sum;
}

/* 1 if the arena should grow, and -1 if it should shrink. Pinning is slow, so some spare RAM is kept. */
static int resizing(const Device *device) {
  Bytes needed = movable(device), size = arenas[device->index].size;
  if (size < needed) return device->reserving_job && size < device->reserving_job->slot->may_pin;
  return -(size >= needed + needed / 4 + SLAB);
}

/* Resize the arena by at most `most` bytes. If pinning fails, the hindrance makes movable() 0, so the arena shrinks again. */
static int resize(Device *device, Arena *arena, Bytes most) {
  Bytes done = 0;
  for (int change; done < most && (change = resizing(device)); done += SLAB) {
    plan.is_made = false;
    if (change < 0) arena_shrink(arena);
    else if (arena_grow(arena) != SUCCESS) hindrance_note(NOT_PINNED);
  }
  if (done && !resizing(device) && device_is_capped(device)) measure_all(device); /* the stream may have taken a page */
  return SUCCESS;
}

static int lay_out(Device *device, Arena *arena, Bytes unused) {
  (void)unused;
  Bytes offset = 0, size = lower(movable(device), arena->size);
  FOR_EACH_PIECE(piece, device) {
    piece->stage = piece_address(piece) && offset + piece->size <= size ? UNSAVED : STAYS;
    piece->offset = offset;
    if (piece->stage == UNSAVED) offset += piece->size;
  }
  return SUCCESS;
}

/* Once every kernel has ended, the data cannot change before the program's next call. */
static int make_plan(uint64_t mark) {
  if (is_planned(mark)) return SUCCESS;
  int result = contexts_synchronize() ?: everywhere(lay_out, 0);
  plan = (__typeof__(plan)){result == SUCCESS, false, mark, pieces_version()};
  return result;
}

static int begin_saving(Device *device, Arena *arena, Bytes most) {
  FOR_EACH_PIECE(piece, device) {
    if (piece->stage != UNSAVED || most <= 0) continue;
    int result = arena_copy(arena, piece->offset, piece_address(piece), piece->size, false);
    if (result != SUCCESS) return result;
    piece->stage = SAVING;
    most -= piece->size;
  }
  return SUCCESS;
}

static int finish_copies(Device *device, Arena *arena, Bytes unused) {
  (void)unused;
  int result = arena_finish(arena);
  FOR_EACH_PIECE(piece, device)
    if (piece->stage == SAVING) piece->stage = result ? UNSAVED : SAVED;
  return result;
}

static bool must_resize(const Device *device) { return resizing(device); }
static bool lacks_ram(const Device *device) { return arenas[device->index].size < movable(device); }
static bool has_movable(const Device *device) { return movable(device); }
static bool has_unsaved(const Device *device) { return in_stage(device, UNSAVED); }
static bool has_leavers(const Device *device) { return has_unsaved(device) || in_stage(device, SAVING) || in_stage(device, SAVED); }

static void mention_what_stays(Device *device) {
  static Once said;
  Bytes stays = device->counted - pieces_movable(device->index);
  if (pieces_are_wanted(device) && stays >= WORTH_A_WORD && is_first_time(&said))
    fprintf(stderr, "gpu-share: %" PRId64 " MiB of the data of process %d cannot be swapped, and stays on GPU %d: stream-ordered "
            "pools, arrays, shared memory and blocks of up to 1 MiB do not move; --idle park moves pools and small blocks too\n",
            stays / MIB, getpid(), device->index);
}

bool swap_can_prepare(uint64_t mark) {
  devices_visit(mention_what_stays);
  if (devices_any(must_resize)) return true;
  return !(is_planned(mark) && plan.is_saved) && devices_any(has_movable) && !devices_any(lacks_ram);
}

int swap_prepare(uint64_t mark) {
  backing_collect();
  if (devices_any(must_resize)) return everywhere(resize, SLAB);
  int result = make_plan(mark) ?: everywhere(begin_saving, BATCH);
  int finished = everywhere(finish_copies, 0);
  plan.is_saved = !devices_any(has_unsaved);
  return result ?: finished;
}

int swap_begin(uint64_t mark) {
  backing_collect();
  return everywhere(resize, UNLIMITED) ?: devices_any(lacks_ram) || !devices_any(has_movable) ? NOT_READY : make_plan(mark);
}

/* A piece is marked OUT even if unmapping it fails half way, so that swap_in restores its mappings and its data. */
static int take_off(Device *device, Arena *arena, Bytes most) {
  (void)arena;
  FOR_EACH_PIECE(piece, device) {
    if (piece->stage != SAVED || most <= 0) continue;
    piece->stage = OUT;
    int result = piece_take_off(piece);
    if (result != SUCCESS) return result;
    device->swapped += piece->size;
    most -= piece->size;
  }
  return SUCCESS;
}

/* The next batch is copied while this one is unmapped. */
int swap_out_some(void) {
  if (!devices_any(has_leavers)) return NOT_READY;
  return everywhere(finish_copies, 0) ?: everywhere(begin_saving, BATCH) ?: everywhere(take_off, UNMAPPING_BATCH);
}

/* The arena keeps its copy, so a piece that has come back can leave again at once. */
static int bring_back(Device *device, Arena *arena, Bytes most) {
  FOR_EACH_PIECE(piece, device) {
    if (piece->stage != OUT || device_used(device) - device->swapped + piece->size > most) continue;
    bool was_on_card = piece->is_on_card;
    int result = piece_put_back(piece);
    if (piece->is_on_card && !was_on_card) device->swapped -= piece->size;
    if (result || (result = arena_copy(arena, piece->offset, piece_address(piece), piece->size, true))) return result;
    piece->stage = SAVED;
  }
  return SUCCESS;
}

/* An error is ignored here, because swap_in tries the same piece again and reports it. */
void swap_in_some(Device *device, Bytes most) { within(device, bring_back, most); }

int swap_in(void) {
  int result = everywhere(bring_back, UNLIMITED) ?: everywhere(finish_copies, 0);
  if (result == SUCCESS) plan.is_made = false;
  return result;
}

void swap_describe(const Device *device, Slot *slot) {
  slot->swaps = device->config->idle == SWAP;
  slot->pinned = arenas[device->index].size;
  slot->movable = movable(device);
}

/* A forked child has none of the arenas' RAM. */
void swap_after_fork(void) {
  memset(arenas, 0, sizeof arenas);
  plan.is_made = false;
}
