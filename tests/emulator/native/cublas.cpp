// The stand-in for libcublas: NVIDIA's own declarations, with the argument rules of the cuBLAS manual.
#pragma GCC visibility push(default)
#include <cublas_v2.h>
#pragma GCC visibility pop

#include <initializer_list>
#include <optional>

#include "gemm.h"

using namespace emulator;

struct cublasContext {
  int capability;
  cudaStream_t stream = nullptr;
  u64 workspace = 0, workspace_size = 0;
  bool has_own_workspace = false;
  cublasMath_t math_mode = CUBLAS_DEFAULT_MATH;
};

namespace {

// Python's side. Each returns 0 to refuse the call.
int (*open_handle)();  // gives the card's compute capability
int (*submit)(cudaStream_t, const Gemm*, u64 size, bool has_own_workspace);

std::optional<Element> element_of(cudaDataType type) {
  switch (type) {
    case CUDA_R_16F: return Element::kF16;
    case CUDA_R_16BF: return Element::kBf16;
    case CUDA_R_32F: return Element::kF32;
    case CUDA_R_64F: return Element::kF64;
    case CUDA_R_8I: return Element::kI8;
    case CUDA_R_32I: return Element::kI32;
    default: return std::nullopt;
  }
}

// The real-valued rows of the manual's table for cublasGemmEx that accumulate in full precision.
bool is_supported(Element input, Element output, cublasComputeType_t compute) {
  if (compute == CUBLAS_COMPUTE_32I || compute == CUBLAS_COMPUTE_32I_PEDANTIC) {
    return input == Element::kI8 && output == Element::kI32;
  }
  if (input == Element::kI8 || input == Element::kI32) return false;  // int8 into floats is not imitated
  if (compute == CUBLAS_COMPUTE_64F || compute == CUBLAS_COMPUTE_64F_PEDANTIC) {
    return input == Element::kF64 && output == Element::kF64;
  }
  if (compute == CUBLAS_COMPUTE_32F || compute == CUBLAS_COMPUTE_32F_PEDANTIC) {
    return input != Element::kF64 && (output == input || output == Element::kF32);
  }
  return false;
}

bool is_operation(cublasOperation_t operation) {
  return operation == CUBLAS_OP_N || operation == CUBLAS_OP_T || operation == CUBLAS_OP_C;
}

// The stored matrix for which op(matrix) has these rows and columns.
Matrix stored(const void* data, Element element, cublasOperation_t operation, int rows, int columns,
              int stride, s64 step) {
  bool transposed = operation != CUBLAS_OP_N;
  auto bytes = static_cast<u8*>(const_cast<void*>(data));
  return {bytes, transposed ? columns : rows, transposed ? rows : columns, stride, element, transposed, step};
}

// The rules of the int8 kernels for tensor cores. Some cards take other layouts slowly, and others not at all.
bool suits_int8(const Gemm& gemm) {
  for (const Matrix& matrix : {gemm.a, gemm.b}) {
    if (u64(matrix.data) % 4 || matrix.stride % 4 || matrix.step % 4 || matrix.rows % 4) return false;
  }
  return gemm.a.transposed && !gemm.b.transposed && gemm.c.rows % 4 == 0;
}

// The real library picks a kernel by all of these, and each kernel sums in its own order.
u64 choose_algorithm(const cublasContext& handle, const Gemm& gemm) {
  u64 hash = 0;
  auto mix = [&](std::initializer_list<u64> values) {
    for (u64 value : values) {
      hash = (hash + value + 1) * 0x9e3779b97f4a7c15;
      hash ^= hash >> 29;
    }
  };
  for (const Matrix& matrix : {gemm.a, gemm.b, gemm.c}) {
    u64 alignment = std::countr_zero(u64(matrix.data) | 256);
    mix({u64(matrix.rows), u64(matrix.columns), u64(matrix.stride), u64(matrix.element), matrix.transposed,
         alignment});
  }
  mix({gemm.beta == 0, u64(handle.capability), handle.workspace_size, u64(handle.math_mode)});
  if (gemm.count > 1) mix({u64(gemm.count), u64(gemm.a.step), u64(gemm.b.step), u64(gemm.c.step)});
  return hash;
}

}  // namespace

EXPORT void emulator_connect_cublas(decltype(open_handle) on_create, decltype(submit) on_gemm) {
  open_handle = on_create;
  submit = on_gemm;
}

cublasStatus_t cublasCreate_v2(cublasHandle_t* handle) {
  if (!handle) return CUBLAS_STATUS_INVALID_VALUE;
  int capability = open_handle ? open_handle() : 0;
  if (!capability) return CUBLAS_STATUS_NOT_INITIALIZED;
  *handle = new cublasContext{capability};
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy_v2(cublasHandle_t handle) {
  if (!handle) return CUBLAS_STATUS_NOT_INITIALIZED;
  delete handle;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGetVersion_v2(cublasHandle_t, int* version) {
  if (!version) return CUBLAS_STATUS_INVALID_VALUE;
  *version = CUBLAS_VERSION;
  return CUBLAS_STATUS_SUCCESS;
}

// As documented, this goes back to the default workspace even when the stream stays the same.
cublasStatus_t cublasSetStream_v2(cublasHandle_t handle, cudaStream_t stream) {
  if (!handle) return CUBLAS_STATUS_NOT_INITIALIZED;
  *handle = {.capability = handle->capability, .stream = stream, .math_mode = handle->math_mode};
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace_v2(cublasHandle_t handle, void* workspace, size_t size) {
  if (!handle) return CUBLAS_STATUS_NOT_INITIALIZED;
  if (u64(workspace) % 256) return CUBLAS_STATUS_INVALID_VALUE;
  handle->workspace = u64(workspace);
  handle->workspace_size = size;
  handle->has_own_workspace = true;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
  if (!handle) return CUBLAS_STATUS_NOT_INITIALIZED;
  switch (mode & ~CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION) {
    case CUBLAS_DEFAULT_MATH:
    case CUBLAS_PEDANTIC_MATH: handle->math_mode = mode; return CUBLAS_STATUS_SUCCESS;
    case CUBLAS_TENSOR_OP_MATH:
    case CUBLAS_TF32_TENSOR_OP_MATH:  // legal, but these round the inputs in ways that are not imitated
      return CUBLAS_STATUS_NOT_SUPPORTED;
    default: return CUBLAS_STATUS_INVALID_VALUE;
  }
}

const char* cublasGetStatusString(cublasStatus_t status) {
  switch (status) {
    case CUBLAS_STATUS_SUCCESS: return "success";
    case CUBLAS_STATUS_NOT_INITIALIZED: return "the handle is not initialized";
    case CUBLAS_STATUS_INVALID_VALUE: return "an argument has an invalid value";
    case CUBLAS_STATUS_ARCH_MISMATCH: return "the card lacks a feature that the call needs";
    case CUBLAS_STATUS_EXECUTION_FAILED: return "the work failed to launch";
    case CUBLAS_STATUS_NOT_SUPPORTED: return "this combination of arguments is not supported";
    default: return "unknown status";
  }
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t transa, cublasOperation_t transb, int m,
                            int n, int k, const void* alpha, const void* a, cudaDataType a_type, int lda,
                            const void* b, cudaDataType b_type, int ldb, const void* beta, void* c,
                            cudaDataType c_type, int ldc, cublasComputeType_t compute,
                            cublasGemmAlgo_t algo) {
  return cublasGemmStridedBatchedEx(handle, transa, transb, m, n, k, alpha, a, a_type, lda, 0, b, b_type, ldb,
                                    0, beta, c, c_type, ldc, 0, 1, compute, algo);
}

cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t handle, cublasOperation_t transa,
                                          cublasOperation_t transb, int m, int n, int k, const void* alpha,
                                          const void* a, cudaDataType a_type, int lda, long long a_step,
                                          const void* b, cudaDataType b_type, int ldb, long long b_step,
                                          const void* beta, void* c, cudaDataType c_type, int ldc,
                                          long long c_step, int count, cublasComputeType_t compute,
                                          cublasGemmAlgo_t algo) {
  if (count < 0) return CUBLAS_STATUS_INVALID_VALUE;
  if (!handle) return CUBLAS_STATUS_NOT_INITIALIZED;
  if (!is_operation(transa) || !is_operation(transb) || m < 0 || n < 0 || k < 0 || !alpha || !beta) {
    return CUBLAS_STATUS_INVALID_VALUE;
  }
  auto input = element_of(a_type), output = element_of(c_type);
  if (!input || !output || a_type != b_type || !is_supported(*input, *output, compute) ||
      (algo != CUBLAS_GEMM_DEFAULT && algo != CUBLAS_GEMM_DEFAULT_TENSOR_OP)) {
    return CUBLAS_STATUS_NOT_SUPPORTED;
  }
  if (input == Element::kBf16 && handle->capability < 80) return CUBLAS_STATUS_ARCH_MISMATCH;
  if (allocation_at(u64(alpha)) || allocation_at(u64(beta))) return CUBLAS_STATUS_INVALID_VALUE;

  auto scalar = [&](const void* value) -> f64 {
    if (input == Element::kI8) return *static_cast<const s32*>(value);
    return input == Element::kF64 ? *static_cast<const f64*>(value) : *static_cast<const f32*>(value);
  };
  Gemm gemm{.a = stored(a, *input, transa, m, k, lda, a_step),
            .b = stored(b, *input, transb, k, n, ldb, b_step),
            .c = stored(c, *output, CUBLAS_OP_N, m, n, ldc, c_step),
            .count = count,
            .alpha = scalar(alpha),
            .beta = scalar(beta),
            .workspace = handle->workspace,
            .workspace_size = handle->workspace_size};
  for (const Matrix& matrix : {gemm.a, gemm.b, gemm.c}) {
    if (matrix.stride < 1 || matrix.stride < matrix.rows || u64(matrix.data) % size_of(matrix.element)) {
      return CUBLAS_STATUS_INVALID_VALUE;
    }
  }
  if (input == Element::kI8 && !suits_int8(gemm)) return CUBLAS_STATUS_NOT_SUPPORTED;
  if (m == 0 || n == 0 || count == 0) return CUBLAS_STATUS_SUCCESS;

  gemm.algorithm = choose_algorithm(*handle, gemm);
  gemm.rounds_partials =
      size_of(*output) == 2 && !(handle->math_mode & CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION);
  bool accepted = submit(handle->stream, &gemm, sizeof gemm, handle->has_own_workspace);
  return accepted ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_EXECUTION_FAILED;
}
