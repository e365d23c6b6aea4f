/* Arrays and mipmapped arrays. Their layout is the driver's secret: we estimate it, then measure. */
#include "core/blocks.h"
#include "core/budget.h"
#include "hooks/hooks.h"

enum { LAYERED = 0x01, CUBEMAP = 0x04, SPARSE = 0x40, DEFERRED_MAPPING = 0x80 };

static Bytes element_bits(const VolumeShape *shape) {
  Bytes channels = lower(shape->channels, 4);
  switch (shape->format) {
    case 0x01: case 0x08: case 0xc0 ... 0xc2: case 0xc6 ... 0xc8: return 8 * channels;
    case 0x02: case 0x09: case 0x10: case 0xc3 ... 0xc5: case 0xc9 ... 0xcb: return 16 * channels;
    case 0x03: case 0x0a: case 0x20: return 32 * channels;
    case 0x91: case 0x92: case 0x97: case 0x98: return 4; /* block compression: BC1, BC4 */
    case 0x93 ... 0x96: case 0x99 ... 0x9e: return 8;     /* the other kinds */
    default: return 64;                                   /* no video or packed format is wider */
  }
}

/* Arrays are stored in tiles, which grow with the array up to `largest` rows or slices. */
static uint64_t tiled(size_t length, Bytes largest) {
  Bytes tile = 1;
  while (tile < largest && tile < bounded(length)) tile *= 2;
  return (uint64_t)round_up(length ? length : 1, tile);
}

static Bytes estimate(const VolumeShape *shape, unsigned levels) {
  if (shape->flags & (SPARSE | DEFERRED_MAPPING)) return 0; /* cuMemCreate provides their memory */
  bool flat = shape->flags & (LAYERED | CUBEMAP);
  Bytes size = 0;
  for (unsigned level = 0; level < 32 && (level < levels || !level); level++) {
    uint64_t row = (uint64_t)round_up((uint64_t)product(shape->width >> level, (uint64_t)element_bits(shape)) / 8, 64);
    uint64_t slices = flat ? shape->depth : tiled(shape->depth >> level, 16);
    size += product((uint64_t)product(row, tiled(shape->height >> level, 128)), slices);
  }
  return size > PAGE / 2 ? round_up((uint64_t)size, PAGE) : size;
}

typedef struct { Device *device; Bytes size, used; } Claim;

/* False if refused. Otherwise `device` is locked, or NULL where there is nothing to count. */
static bool begin(Claim *claim, const VolumeShape *shape, unsigned levels) {
  claim->size = shape ? estimate(shape, levels) : 0;
  claim->device = claim->size ? device_lock(driver_device()) : NULL;
  if (!claim->device) return true;
  bool granted = budget_claim(claim->device, round_up((uint64_t)claim->size, PAGE));
  claim->used = device_used(claim->device);
  return granted;
}

static int finish(const Claim *claim, int result, const Handle *array, int (*destroy)(Handle)) {
  if (!claim->device) return result;
  if (result == SUCCESS) {
    block_add(claim->device, ARRAY, (uintptr_t)*array, claim->size, false);
    if (!budget_confirm(claim->device, claim->used)) {
      destroy(*array);
      return device_unlock_with(claim->device, budget_refuse(claim->device));
    }
  }
  return device_unlock_with(claim->device, budget_note_answer(claim->device, claim->size, result));
}

int cuArrayCreate_v2(Handle *array, const ArrayShape *shape) {
  Claim claim;
  if (!begin(&claim, shape ? &(VolumeShape){shape->width, shape->height, 0, shape->format, shape->channels, 0} : NULL, 1))
    return device_unlock_with(claim.device, budget_refuse(claim.device));
  return finish(&claim, real.cuArrayCreate_v2(array, shape), array, cuArrayDestroy);
}

int cuArray3DCreate_v2(Handle *array, const VolumeShape *shape) {
  Claim claim;
  if (!begin(&claim, shape, 1)) return device_unlock_with(claim.device, budget_refuse(claim.device));
  return finish(&claim, real.cuArray3DCreate_v2(array, shape), array, cuArrayDestroy);
}

int cuMipmappedArrayCreate(Handle *array, const VolumeShape *shape, unsigned levels) {
  Claim claim;
  if (!begin(&claim, shape, levels)) return device_unlock_with(claim.device, budget_refuse(claim.device));
  return finish(&claim, real.cuMipmappedArrayCreate(array, shape, levels), array, cuMipmappedArrayDestroy);
}

static int destroy_with(int (*destroy)(Handle), Handle array) {
  Release release = block_releasing(ARRAY, (uintptr_t)array);
  release.measurements--; /* always measure afterwards, which takes back the error of the estimate */
  return block_released(&release, destroy(array));
}

int cuArrayDestroy(Handle array) { return destroy_with(real.cuArrayDestroy, array); }
int cuMipmappedArrayDestroy(Handle array) { return destroy_with(real.cuMipmappedArrayDestroy, array); }
