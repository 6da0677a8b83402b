// Tile products in which every index and every matrix instruction comes from NVIDIA's CuTe.
//
// C (32 x 32, row-major) = A (32 x 32) times the transpose of B (32 x 32), by one warp. A and B are stored
// with k contiguous for the plain ldmatrix forms, and with k outermost for the transposing ones.
#include <cute/tensor.hpp>

using namespace cute;

template <class Atom, class Load, bool kTransposed, class Element>
__device__ void multiply_tiles(float* c, const Element* a, const Element* b) {
  using Square = Shape<_32, _32>;
  using RowMajor = Layout<Square, Stride<_32, _1>>;
  using Operand = conditional_t<kTransposed, Layout<Square, Stride<_1, _32>>, RowMajor>;

  __shared__ alignas(16) Element staged[2][32 * 32];
  for (int i = threadIdx.x; i < 32 * 32; i += 32) {
    staged[0][i] = a[i];
    staged[1][i] = b[i];
  }
  __syncthreads();
  auto tile_a = make_tensor(make_smem_ptr(staged[0]), Operand{});
  auto tile_b = make_tensor(make_smem_ptr(staged[1]), Operand{});

  auto mma = make_tiled_mma(Atom{}, Layout<Shape<_1, _1, _1>>{}, Tile<_16, _16, _16>{});
  auto mine = mma.get_slice(threadIdx.x);
  auto fragment_a = mine.partition_fragment_A(tile_a);
  auto fragment_b = mine.partition_fragment_B(tile_b);
  auto load = [](auto loader, auto& tile, auto& fragment) {
    auto slice = loader.get_slice(threadIdx.x);
    auto target = slice.retile_D(fragment);
    copy(loader, slice.partition_S(tile), target);
  };
  load(make_tiled_copy_A(Copy_Atom<Load, Element>{}, mma), tile_a, fragment_a);
  load(make_tiled_copy_B(Copy_Atom<Load, Element>{}, mma), tile_b, fragment_b);

  auto result = mine.partition_C(make_tensor(make_gmem_ptr(c), RowMajor{}));
  auto sums = mine.make_fragment_C(result);
  for (int i = 0; i < size(sums); ++i) sums(i) = result(i);
  gemm(mma, fragment_a, fragment_b, sums);
  for (int i = 0; i < size(sums); ++i) result(i) = sums(i);
}

#define PRODUCT(name, Element, Atom, Load, transposed)                            \
  extern "C" __global__ void name(float* c, const Element* a, const Element* b) { \
    multiply_tiles<Atom, Load, transposed>(c, a, b);                              \
  }

PRODUCT(k16_bf16_x4, bfloat16_t, SM80_16x8x16_F32BF16BF16F32_TN, SM75_U32x4_LDSM_N, false)
PRODUCT(k16_bf16_x4_trans, bfloat16_t, SM80_16x8x16_F32BF16BF16F32_TN, SM75_U16x8_LDSM_T, true)
PRODUCT(k16_f16_x2, half_t, SM80_16x8x16_F32F16F16F32_TN, SM75_U32x2_LDSM_N, false)
PRODUCT(k8_f16_x2_trans, half_t, SM80_16x8x8_F32F16F16F32_TN, SM75_U16x4_LDSM_T, true)
PRODUCT(k8_f16_x1, half_t, SM80_16x8x8_F32F16F16F32_TN, SM75_U32x1_LDSM_N, false)
PRODUCT(k8_bf16_x1_trans, bfloat16_t, SM80_16x8x8_F32BF16BF16F32_TN, SM75_U16x2_LDSM_T, true)
