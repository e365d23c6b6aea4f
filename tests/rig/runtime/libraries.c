/* cuBLAS and cuDNN: enough for dense layers, not for convolutions. Each loads a module with its first handle. */
#include "runtime.h"

enum { CUBLAS_ALLOC_FAILED = 3, CUDNN_INTERNAL_ERROR = 4000 };
static char handle;

int cublasCreate_v2(void **out) {
  static char loaded[MAX_DEVICES];
  *out = &handle;
  return runtime_load_once(loaded) ? CUBLAS_ALLOC_FAILED : OK;
}

int cublasGetMathMode(void *library, int *mode) {
  *mode = 0;
  return OK;
}
ALIAS(cublasGetPointerMode_v2, cublasGetMathMode)

const char *cublasGetStatusString(int code) { return "simulated cuBLAS error"; }
NOTHING(cublasDestroy_v2)
NOTHING(cublasSetStream_v2)
NOTHING(cublasSetWorkspace_v2)
NOTHING(cublasSetPointerMode_v2)
NOTHING(cublasSetMathMode)
NOTHING(cublasSgemm_v2)
NOTHING(cublasDgemm_v2)
NOTHING(cublasSgemv_v2)
NOTHING(cublasSgemmStridedBatched)
NOTHING(cublasGemmEx)

ANSWERS(cublasLtCreate, void *, &handle)
NOTHING(cublasLtDestroy)
NOTHING(cublasLtMatmul)

int cublasLtMatmulAlgoGetHeuristic(void *library, void *operation, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, void *results, int *found) {
  enum { RESULT_SIZE = 96 };
  memset(results, 0, RESULT_SIZE);
  *found = 1;
  return OK;
}

int cudnnCreate(void **out) {
  static char loaded[MAX_DEVICES];
  *out = &handle;
  return runtime_load_once(loaded) ? CUDNN_INTERNAL_ERROR : OK;
}
NOTHING(cudnnDestroy)
NOTHING(cudnnSetStream)

int cudnnGetProperty(int part, int *out) {
  static const int version[] = {9, 24, 0};
  *out = version[part];
  return OK;
}
