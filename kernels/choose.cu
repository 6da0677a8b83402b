// The choice of each row's next token from its logits [rows, vocab], with the bits of gpudrop/backend/cpu/decoding.py.
// A token's odds are a whole number, 2^40 * 2^(factor * (logit - the largest)), so their sums are exact in any order.
// Its rank is its logit's bits, in an order that compares as the logits do, above `id_bits` that favour the lower id.
// Top-k and top-p each find a least rank to keep, and the draw an id, by one search that needs no sort.
// A block takes a row, and each thread the same packs of it in every pass.
#include "common/softmax_rows.cuh"

constexpr int CHOOSE_THREADS = 512, DIGITS = 16;
enum Stage { TOP_K, TOP_P, DRAW };

template <class W> struct Logits {
  const W* row;
  int vocab, id_bits;
  float factor, top;

  DEVICE u64 rank(int token, float logit) const {
    const u32 bits = __float_as_uint(logit + 0.0f);  // -0 ties with +0
    return u64(bits >> 31 ? ~bits : bits | 1u << 31) << id_bits | u32(vocab - 1 - token);
  }

  DEVICE u64 odds(float logit) const {
    const float x = fmaxf((logit - top) * factor, -63.0f), whole = rintf(x), f = x - whole;
    const float power = 1.0f + f * (0.693147181f + f * (0.240226507f + f * (0.0555041087f + f * (0.00961812911f +
                        f * (0.00133335581f + f * 0.000154035304f)))));
    return u64(int(power * 16777216.0f)) << 16 >> int(-whole);
  }

  template <class Visit> DEVICE void each(Visit visit) const {
#pragma unroll 1
    FOR_EACH_PACK(column, W, vocab) {
      const auto logits = load<PACK<W>>(row + column, vocab - column);
      FOR_EACH(i, PACK<W>) if (column + i < vocab) visit(column + i, float(logits[i]));
    }
  }

  template <class Weight> DEVICE u64 total(Weight weight) const {
    u64 sum = 0;
    each([&](int token, float logit) { sum += weight(token, logit); });
    return block_sum(sum);
  }

  // With the tokens in falling order of the last `bits` of their ranks, those bits of the first one at which the sum
  // of the weights passes `target`. Each pass settles four bits.
  template <class Weight> DEVICE u64 search(int bits, u64 target, Weight weight) const {
    const u64 mask = (u64(1) << bits) - 1;
    u64 found = 0;
    for (int shift = bits - 4; shift >= 0; shift -= 4) {
      u64 sums[DIGITS] = {};
      each([&](int token, float logit) {
        const u64 digit = ((rank(token, logit) & mask) >> shift) - found * DIGITS;
        if (digit >= DIGITS) return;
        const u64 its = weight(token, logit);
        FOR_EACH(d, DIGITS) sums[d] += d == int(digit) ? its : 0;
      });
      int digit = DIGITS - 1;
#pragma unroll 1
      for (; digit > 0; --digit) {
        u64 own = 0;  // an index that is not constant would put the sums in local memory
        FOR_EACH(d, DIGITS) own |= d == digit ? sums[d] : 0;
        const u64 sum = block_sum(own);
        if (sum > target) break;
        target -= sum;
      }
      found = found * DIGITS + digit;
    }
    return found;
  }
};

DEVICE u64 larger(u64 a, u64 b) { return a > b ? a : b; }

DEVICE u64 block_max(u64 x) {
  __shared__ u64 of_warp[WARP];
  for (int distance = 1; distance < WARP; distance *= 2) x = larger(x, __shfl_xor_sync(ALL_LANES, x, distance));
  if (lane_index() == 0) of_warp[warp_index()] = x;
  __syncthreads();
  for (int warp = 0; warp < blockDim.x / WARP; ++warp) x = larger(x, of_warp[warp]);
  return x;
}

// A `factor` of 0 takes the likeliest token. `top_p` and `words` are fractions of 2^64.
template <class W>
__global__ void __launch_bounds__(CHOOSE_THREADS, 1)
choose(W* all_logits, const u64* words, int* tokens, float* log_probabilities, unsigned char* seen, int vocab,
       int id_bits, float factor, int top_k, u64 top_p, u64 least_odds, float penalty) {
  const i64 start = i64(blockIdx.x) * vocab;
  W* row = all_logits + start;
  Logits<W> logits{row, vocab, id_bits, factor};
  constexpr u64 NOT_FINITE = ~u64(0);
  u64 best = 0;
  logits.each([&](int token, float logit) {
    if (!isfinite(logit)) best = NOT_FINITE;
    else if (seen && seen[start + token]) {
      logit = logit < 0 ? fmaxf(logit * penalty, masked<float>()) : fminf(logit / penalty, -masked<float>());
      row[token] = logit;
    }
    best = larger(best, logits.rank(token, logit));
  });
  best = block_max(best);
  int chosen = vocab - 1 - int(best % (u64(1) << id_bits));
  float log_probability = 0;
  if (best == NOT_FINITE) {
    chosen = 0, log_probability = __uint_as_float(0x7fc00000);
  } else if (factor > 0) {
    logits.top = row[chosen];
    u64 least_rank = 0, total;
#pragma unroll 1  // one copy of the search, which is slow to compile
    for (int stage = TOP_K; stage <= DRAW; ++stage) {
      if ((stage == TOP_K && !top_k) || (stage == TOP_P && !top_p)) continue;
      const auto weight = [&](int token, float logit) -> u64 {
        if (stage == TOP_K) return 1;
        if (logits.rank(token, logit) < least_rank) return 0;
        const u64 odds = logits.odds(logit);
        return stage == DRAW && odds < least_odds ? 0 : odds;
      };
      u64 target = top_k - 1;
      if (stage != TOP_K) {
        total = logits.total(weight);
        target = stage == TOP_P ? __umul64hi(total - 1, top_p) : __umul64hi(total, words[blockIdx.x]);
      }
      const u64 found = logits.search(stage == DRAW ? id_bits : 32 + id_bits, target, weight);
      if (stage == DRAW) chosen = vocab - 1 - int(found);
      else least_rank = found;
    }
    log_probability = logf(float(logits.odds(row[chosen])) / float(total));
  }
  if (threadIdx.x > 0) return;
  tokens[blockIdx.x] = chosen;
  log_probabilities[blockIdx.x] = log_probability;
  if (seen) seen[start + chosen] = 1;
}
