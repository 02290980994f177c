// cuBLASLt's interface on the CPU, for int8. The real header holds these functions to their signatures.
#include <cublasLt.h>

#include <cstring>

namespace {
struct Layout {
  uint64_t type, rows, columns;
  int64_t leading;
};
const Layout& layout(cublasLtMatrixLayout_t opaque) { return *reinterpret_cast<const Layout*>(opaque); }

constexpr uint64_t kTransposed = CUBLASLT_MATMUL_DESC_TRANSA, kCompute = CUBLASLT_MATMUL_DESC_COMPUTE_TYPE;
constexpr uint64_t kScale = CUBLASLT_MATMUL_DESC_SCALE_TYPE, kWorkspacePerSplit = 256;
constexpr cublasStatus_t kSuccess = CUBLAS_STATUS_SUCCESS, kInvalid = CUBLAS_STATUS_INVALID_VALUE;

// A descriptor keeps each attribute in the word of that number.
template <class Descriptor>
cublasStatus_t set(Descriptor descriptor, int attribute, const void* value, size_t bytes, size_t wanted) {
  std::memcpy(&descriptor->data[attribute], value, bytes);
  return bytes == wanted ? kSuccess : kInvalid;
}

template <class Descriptor>
cublasStatus_t destroy(Descriptor descriptor) {
  delete descriptor;
  return kSuccess;
}
}  // namespace

size_t cublasLtGetVersion() { return 131102; }
const char* cublasLtGetStatusName(cublasStatus_t) { return "CUBLAS_STATUS_INVALID_VALUE"; }
cublasStatus_t cublasLtCreate(cublasLtHandle_t*) { return kSuccess; }
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t it) { return destroy(it); }
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t it) { return destroy(it); }
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t it) { return destroy(it); }

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* it, cublasComputeType_t compute, cudaDataType scale) {
  *it = new cublasLtMatmulDescOpaque_t{};
  (*it)->data[kCompute] = compute, (*it)->data[kScale] = scale;
  return kSuccess;
}

cublasStatus_t cublasLtMatrixLayoutCreate(
    cublasLtMatrixLayout_t* it, cudaDataType type, uint64_t rows, uint64_t columns, int64_t leading) {
  *it = new cublasLtMatrixLayoutOpaque_t{{uint64_t(type), rows, columns, uint64_t(leading)}};
  return kSuccess;
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* it) {
  *it = new cublasLtMatmulPreferenceOpaque_t{};
  return kSuccess;
}

cublasStatus_t cublasLtMatmulDescSetAttribute(
    cublasLtMatmulDesc_t it, cublasLtMatmulDescAttributes_t attribute, const void* value, size_t bytes) {
  return set(it, attribute, value, bytes, 4);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(
    cublasLtMatmulPreference_t it, cublasLtMatmulPreferenceAttributes_t attribute, const void* value, size_t bytes) {
  return set(it, attribute, value, bytes, attribute == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES ? 8 : 4);
}

// One algorithm without a split, then one for each permitted reduction scheme. None for a single column.
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(
    cublasLtHandle_t, cublasLtMatmulDesc_t, cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
    cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t, cublasLtMatmulPreference_t preference, int most,
    cublasLtMatmulHeuristicResult_t results[], int* count) {
  *count = 0;
  for (uint64_t scheme : {0, 1, 2, 4}) {
    const uint64_t permitted = preference->data[CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK];
    if (*count == most || (scheme & ~permitted) || layout(c).columns == 1) continue;
    const uint64_t splits = scheme ? 2 : 1;
    const cublasLtMatmulAlgo_t algorithm{{66, CUBLASLT_MATMUL_TILE_128x256, splits, scheme}};
    results[(*count)++] = {algorithm, (splits - 1) * kWorkspacePerSplit, kSuccess};
  }
  return kSuccess;
}

cublasStatus_t cublasLtMatmulAlgoConfigGetAttribute(
    const cublasLtMatmulAlgo_t* it, cublasLtMatmulAlgoConfigAttributes_t attribute, void* value, size_t bytes,
    size_t*) {
  const bool is_cluster = attribute == CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID;
  const uint64_t word = is_cluster ? uint64_t(CUBLASLT_CLUSTER_SHAPE_2x1x1) : it->data[attribute];
  std::memcpy(value, &word, bytes);
  return bytes == (is_cluster ? 2 : 4) ? kSuccess : kInvalid;
}

cublasStatus_t cublasLtMatmul(
    cublasLtHandle_t, cublasLtMatmulDesc_t operation, const void* alpha, const void* a, cublasLtMatrixLayout_t a_opaque,
    const void* b, cublasLtMatrixLayout_t b_opaque, const void* beta, const void*, cublasLtMatrixLayout_t, void* d,
    cublasLtMatrixLayout_t d_opaque, const cublasLtMatmulAlgo_t* algorithm, void* workspace, size_t workspace_bytes,
    cudaStream_t) {
  const Layout &left = layout(a_opaque), &right = layout(b_opaque), &out = layout(d_opaque);
  const bool transposed = operation->data[kTransposed] == CUBLAS_OP_T;
  const uint64_t needed = (algorithm->data[CUBLASLT_ALGO_CONFIG_SPLITK_NUM] - 1) * kWorkspacePerSplit;
  if (operation->data[kCompute] != CUBLAS_COMPUTE_32I || operation->data[kScale] != CUDA_R_32I ||
      left.type != CUDA_R_8I || right.type != CUDA_R_8I || out.type != CUDA_R_32I ||
      (transposed ? left.columns : left.rows) != out.rows || right.columns != out.columns ||
      (transposed ? left.rows : left.columns) != right.rows || workspace_bytes < needed || (needed && !workspace)) {
    return kInvalid;
  }
  for (uint64_t row = 0; row < out.rows; ++row) {
    for (uint64_t column = 0; column < out.columns; ++column) {
      int sum = 0;
      for (uint64_t k = 0; k < right.rows; ++k) {
        sum += static_cast<const int8_t*>(a)[transposed ? k + row * left.leading : row + k * left.leading] *
               static_cast<const int8_t*>(b)[k + column * right.leading];
      }
      int& element = static_cast<int*>(d)[row + column * out.leading];
      element = *static_cast<const int*>(alpha) * sum + *static_cast<const int*>(beta) * element;
    }
  }
  return kSuccess;
}
