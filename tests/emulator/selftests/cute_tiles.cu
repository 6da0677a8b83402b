// Tile products in which every matrix instruction and every index comes from NVIDIA's CuTe.
//
// One warp adds A (16 x K) times the transpose of B (8 x K) to C (16 x 8). All three are column-major.
// CuTe's traits say which cell belongs in which register of which lane, for mma and for ldmatrix.
#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>

using namespace cute;

// Fills a fragment by way of shared memory, with as many ldmatrix as that takes.
template <class Load, class FragmentLayout, int kRegisters>
__device__ void load_fragment(const uint16_t* matrix, uint32_t (&fragment)[kRegisters]) {
  using Traits = Copy_Traits<Load>;  // its layouts count bits
  constexpr int kEach = extent<typename Load::DRegisters>::value;
  __shared__ alignas(16) uint16_t staged[64 * kEach];
  int lane = threadIdx.x;

  for (int first = 0; first < kRegisters; first += kEach) {
    for (int cell = 0; cell < 2 * kEach; ++cell) {
      int bit = typename Traits::DstLayout{}(lane, 16 * cell);
      staged[bit / 16] = matrix[FragmentLayout{}(lane, 2 * first + cell)];
    }
    __syncwarp();
    auto row = reinterpret_cast<const uint128_t*>(staged + typename Traits::SrcLayout{}(lane, 0) / 16);
    uint32_t* loaded = fragment + first;
    detail::explode(Load::copy, row, make_int_sequence<1>{}, loaded, make_int_sequence<kEach>{});
    __syncwarp();
  }
}

template <class Mma, class LoadA, class LoadB>
__device__ void multiply_tiles(float* c, const uint16_t* a, const uint16_t* b) {
  using Traits = MMA_Traits<Mma>;
  typename Mma::ARegisters fragment_a;
  typename Mma::BRegisters fragment_b;
  load_fragment<LoadA, typename Traits::ALayout>(a, fragment_a);
  load_fragment<LoadB, typename Traits::BLayout>(b, fragment_b);

  float sums[4];
  int lane = threadIdx.x;
  for (int i = 0; i < 4; ++i) sums[i] = c[typename Traits::CLayout{}(lane, i)];
  detail::explode(Mma::fma, sums, make_int_sequence<4>{},
                  fragment_a, make_int_sequence<extent<decltype(fragment_a)>::value>{},
                  fragment_b, make_int_sequence<extent<decltype(fragment_b)>::value>{},
                  sums, make_int_sequence<4>{});
  for (int i = 0; i < 4; ++i) c[typename Traits::CLayout{}(lane, i)] = sums[i];
}

#define PRODUCT(name, Mma, LoadA, LoadB)                                            \
  extern "C" __global__ void name(float* c, const uint16_t* a, const uint16_t* b) { \
    multiply_tiles<Mma, LoadA, LoadB>(c, a, b);                                     \
  }

PRODUCT(k16_bf16, SM80_16x8x16_F32BF16BF16F32_TN, SM75_U32x4_LDSM_N, SM75_U16x4_LDSM_T)
PRODUCT(k16_f16, SM80_16x8x16_F32F16F16F32_TN, SM75_U16x8_LDSM_T, SM75_U32x2_LDSM_N)
PRODUCT(k8_bf16, SM80_16x8x8_F32BF16BF16F32_TN, SM75_U32x2_LDSM_N, SM75_U16x2_LDSM_T)
PRODUCT(k8_f16, SM80_16x8x8_F32F16F16F32_TN, SM75_U16x4_LDSM_T, SM75_U32x1_LDSM_N)
