/* Plain, pitched and managed allocations. With UNIFIED_MEMORY the first two become the third. With IDLE=swap
 * they are made of pieces. */
#include "core/backing.h"
#include "core/blocks.h"
#include "core/budget.h"
#include "hooks/hooks.h"

enum { ALIGNMENT = 512 };

/* Blocks up to half a page share pages, though any of them may be the one that opens a new page. */
static Bytes footprint(Bytes size) { return round_up((uint64_t)size, size > PAGE / 2 ? PAGE : ALIGNMENT); }

static bool claim(Device *device, size_t size) { return budget_claim(device, round_up(size, PAGE)); }

static int finish(Device *device, int result, const Address *address, Bytes size, bool managed) {
  if (result == SUCCESS && address && size) block_add(device, POINTER, *address, footprint(size), managed);
  return device_unlock_with(device, managed ? result : budget_note_answer(device, size, result));
}

int cuMemAlloc_v2(Address *address, size_t size) {
  backing_collect();
  Device *device = size ? device_lock(driver_device()) : NULL;
  if (!device) return real.cuMemAlloc_v2(address, size);
  if (!claim(device, size)) return device_unlock_with(device, budget_refuse(device));
  bool unified = device->limits.unified;
  int result = unified ? real.cuMemAllocManaged(address, size, ATTACH_GLOBAL)
                       : backing_allocate(device, address, size) ? SUCCESS : real.cuMemAlloc_v2(address, size);
  return finish(device, result, address, bounded(size), unified);
}

int cuMemAllocManaged(Address *address, size_t size, unsigned flags) {
  Device *device = size ? device_lock(driver_device()) : NULL;
  if (!device) return real.cuMemAllocManaged(address, size, flags);
  if (!claim(device, size)) return device_unlock_with(device, budget_refuse(device));
  return finish(device, real.cuMemAllocManaged(address, size, flags), address, bounded(size), true);
}

int cuMemAllocPitch_v2(Address *address, size_t *pitch, size_t width, size_t height, unsigned element) {
  Device *device = pitch && width && height ? device_lock(driver_device()) : NULL;
  if (!device) return real.cuMemAllocPitch_v2(address, pitch, width, height, element);
  size_t row = (size_t)round_up(width, ALIGNMENT), size = (size_t)product(row, height);
  if (!claim(device, size)) return device_unlock_with(device, budget_refuse(device));
  bool unified = device->limits.unified;
  bool is_backed = (element == 4 || element == 8 || element == 16) && backing_allocate(device, address, size);
  if (unified || is_backed) *pitch = row;
  int result = unified ? real.cuMemAllocManaged(address, size, ATTACH_GLOBAL)
                       : is_backed ? SUCCESS : real.cuMemAllocPitch_v2(address, pitch, width, height, element);
  return finish(device, result, address, result == SUCCESS ? product(*pitch, height) : bounded(size), unified);
}

int cuMemFree_v2(Address address) {
  Release release = block_releasing(POINTER, address);
  int result;
  return block_released(&release, backing_free(address, &result) ? result : real.cuMemFree_v2(address));
}

/* The stream-ordered free takes plain allocations too. Those from pools are not in the table. */
static int free_in_order(int (*call)(Address, Handle), Address address, Handle stream) {
  if (!table_may_hold(POINTER, address)) return call(address, stream);
  Release release = block_releasing(POINTER, address);
  int result;
  return block_released(&release, backing_free(address, &result) ? result : call(address, stream));
}

int cuMemFreeAsync(Address address, Handle stream) { return free_in_order(real.cuMemFreeAsync, address, stream); }
int cuMemFreeAsync_ptsz(Address address, Handle stream) { return free_in_order(real.cuMemFreeAsync_ptsz, address, stream); }
