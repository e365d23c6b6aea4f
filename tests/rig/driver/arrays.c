/* Arrays and mipmapped arrays: plain blocks, with rows padded as on a card. */
#include "driver.h"

enum { HALF = 0x10, FLOAT = 0x20, SPARSE = 0x40, DEFERRED_MAPPING = 0x80 };
typedef struct { size_t width, height; unsigned format, channels; } Flat;
typedef struct { size_t width, height, depth; unsigned format, channels, flags; } Volume;

static size_t at_least_one(size_t length) { return length ? length : 1; }

static int create(const char *call, void **out, const Volume *shape, unsigned levels) {
  size_t format = shape->format, size = 0;
  size_t element = shape->channels * (format == FLOAT || format == 3 ? 4 : format == HALF || format == 2 ? 2 : 1);
  if (!shape->width || shape->width > 1 << 17 || shape->height > 1 << 17 || shape->depth > 1 << 14) return INVALID_VALUE;
  for (unsigned level = 0; level < levels; level++)
    size += round_up(at_least_one(shape->width >> level) * element, 64) * at_least_one(shape->height >> level) *
            at_least_one(shape->depth >> level);
  return sim_allocate(call, out, shape->flags & (SPARSE | DEFERRED_MAPPING) ? 1 : size);
}

int cuArrayCreate_v2(void **out, const Flat *shape) {
  return create(__func__, out, &(Volume){shape->width, shape->height, 0, shape->format, shape->channels, 0}, 1);
}
int cuArray3DCreate_v2(void **out, const Volume *shape) { return create(__func__, out, shape, 1); }
int cuMipmappedArrayCreate(void **out, const Volume *shape, unsigned levels) { return create(__func__, out, shape, levels); }
int cuArrayDestroy(void *array) { return sim_free(__func__, array); }
int cuMipmappedArrayDestroy(void *array) { return sim_free(__func__, array); }

int cuMemAllocPitch_v2(void **out, size_t *pitch, size_t width, size_t height, unsigned element) {
  *pitch = round_up(width, 512);
  return sim_allocate(__func__, out, *pitch * height);
}
