/* Loading code: modules at once, and the kernels of libraries when they are first asked for. */
#include "core/buffers.h"
#include "core/growth.h"
#include "core/kernels.h"
#include "core/room.h"
#include "core/table.h"
#include "hooks/hooks.h"
#include "platform/image.h"

static Bytes load_cost(bool needs_buffers) {
  Device *device = needs_buffers ? device_lock(driver_device()) : NULL;
  if (!device) return PAGE;
  Bytes cost = buffers_cost(device);
  device_unlock(device);
  return cost;
}

static int undone(const Growth *growth, int result, const Handle *loaded, int (*unload)(Handle)) {
  int verdict = growth_end_undoable(growth, result);
  if (verdict != result) unload(*loaded);
  return verdict;
}

#define LOAD_MODULE(image, call) \
  Growth growth; \
  return growth_begin(&growth, load_cost(image_needs_buffers(image)), true) ?: undone(&growth, call, module, cuModuleUnload)

int cuModuleLoad(Handle *module, const char *path) { LOAD_MODULE(NULL, real.cuModuleLoad(module, path)); }
int cuModuleLoadData(Handle *module, const void *image) { LOAD_MODULE(image, real.cuModuleLoadData(module, image)); }
int cuModuleLoadFatBinary(Handle *module, const void *image) { LOAD_MODULE(image, real.cuModuleLoadFatBinary(module, image)); }

int cuModuleLoadDataEx(Handle *module, const void *image, unsigned count, int *options, void **values) {
  LOAD_MODULE(image, real.cuModuleLoadDataEx(module, image, count, options, values));
}

/* Under lazy loading this puts the function on the card. */
int cuModuleGetFunction(Handle *function, Handle module, const char *name) {
  Growth growth = {.device = -1};
  int result = growth_is_harmless(PAGE) ? SUCCESS : growth_begin(&growth, PAGE, false);
  return result ?: growth_end(&growth, real.cuModuleGetFunction(function, module, name));
}

static int unloaded(int result) {
  kernels_forget();
  growth_measure();
  return result;
}

int cuModuleUnload(Handle module) { return unloaded(real.cuModuleUnload(module)); }

int cuLibraryUnload(Handle library) {
  table_take(LIBRARY, (uintptr_t)library, &(Entry){0});
  return unloaded(real.cuLibraryUnload(library));
}

/* A library's and a kernel's entry have in `size` a bit for each device that they are loaded on, and a library's
 * says in `managed` whether it needs the buffers. */
static int library_loaded(const Growth *growth, int result, const Handle *library, const void *image) {
  result = undone(growth, result, library, cuLibraryUnload);
  if (result == SUCCESS) table_put((Entry){.kind = LIBRARY, .key = (uintptr_t)*library, .managed = image_needs_buffers(image)});
  return result;
}

/* Only under CUDA_MODULE_LOADING=EAGER do these two calls put anything on the card, so they go on without room.
 * But if the process was parked while it waited in vain, the driver's call would block for ever. */
#define LOAD_LIBRARY(image, call, source) \
  Growth growth; \
  int refusal = growth_begin(&growth, 0, true); \
  if (refusal && room_is_parked()) return refusal; \
  return library_loaded(&growth, call(library, source, options, values, count, own_options, own_values, own_count), library, image)
#define OPTIONS int *options, void **values, unsigned count, int *own_options, void **own_values, unsigned own_count

int cuLibraryLoadData(Handle *library, const void *image, OPTIONS) { LOAD_LIBRARY(image, real.cuLibraryLoadData, image); }
int cuLibraryLoadFromFile(Handle *library, const char *path, OPTIONS) { LOAD_LIBRARY(NULL, real.cuLibraryLoadFromFile, path); }

static void note_kernel(Handle kernel, Handle library) { table_put((Entry){.kind = KERNEL, .key = (uintptr_t)kernel, .owner = library}); }

int cuLibraryGetKernel(Handle *kernel, Handle library, const char *name) {
  int result = real.cuLibraryGetKernel(kernel, library, name);
  if (result == SUCCESS) note_kernel(*kernel, library);
  return result;
}

int cuLibraryEnumerateKernels(Handle *kernels, unsigned capacity, Handle library) {
  int result = real.cuLibraryEnumerateKernels(kernels, capacity, library);
  unsigned count = 0;
  if (result == SUCCESS) real.cuLibraryGetKernelCount(&count, library);
  for (unsigned i = 0; i < count && i < capacity; i++) note_kernel(kernels[i], library);
  return result;
}

static Bytes device_bit(void) { return (Bytes)1 << (driver_device() & 31); }

static void note_loaded(Entry *entry) {
  entry->size |= device_bit();
  if (entry->kind) table_put(*entry);
}

typedef struct { Growth growth; Entry library, kernel; } Load;

/* Code cannot be taken off the card again without its library, so its room is found beforehand. */
static int load_begin(Load *load, Handle library, Handle kernel) {
  *load = (Load){.growth.device = -1};
  if (kernel && table_get(KERNEL, (uintptr_t)kernel, &load->kernel)) library = load->kernel.owner;
  table_get(LIBRARY, (uintptr_t)library, &load->library);
  if ((kernel ? load->kernel.size : load->library.size) & device_bit()) return SUCCESS;
  bool is_first = !(load->library.size & device_bit());
  return growth_begin(&load->growth, load_cost(is_first && load->library.managed), is_first);
}

static int load_end(Load *load, int result) {
  if (result == SUCCESS) note_loaded(&load->library), note_loaded(&load->kernel);
  return growth_end(&load->growth, result);
}

int cuKernelGetFunction(Handle *function, Handle kernel) {
  Load load;
  return load_begin(&load, NULL, kernel) ?: load_end(&load, real.cuKernelGetFunction(function, kernel));
}

int cuLibraryGetModule(Handle *module, Handle library) {
  Load load;
  return load_begin(&load, library, NULL) ?: load_end(&load, real.cuLibraryGetModule(module, library));
}

int cuLibraryGetGlobal(Address *address, size_t *size, Handle library, const char *name) {
  Load load;
  return load_begin(&load, library, NULL) ?: load_end(&load, real.cuLibraryGetGlobal(address, size, library, name));
}
