/* The just-in-time linker. ONNX Runtime 1.20 never calls it here, but aborts as it loads if a name is missing. */
#include "driver.h"

int cuLinkCreate_v2(void) { return NOT_SUPPORTED; }
ALIAS(cuLinkAddData_v2, cuLinkCreate_v2)
ALIAS(cuLinkAddFile_v2, cuLinkCreate_v2)
ALIAS(cuLinkComplete, cuLinkCreate_v2)
ALIAS(cuLinkDestroy, cuLinkCreate_v2)
