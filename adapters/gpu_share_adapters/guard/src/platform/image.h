#pragma once
#include <stdbool.h>

/* Whether GPU code calls printf, assert or malloc. The first such code in a context brings their buffers with it,
 * which are many times any code's own size. `image` is PTX, a cubin or a fat binary, or NULL. */
bool image_needs_buffers(const void *image);
