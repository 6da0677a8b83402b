// A chunk's checksum: the wrapping sum of its 32-bit words, word i times (word(0, i) | 1).
// An odd multiplier loses no bit, so any change to one word shows.
#pragma once
#include "common/random.cuh"
#include "common/sums.cuh"

struct Checksum {
  u64 own = 0;  // this thread's share

  // `first` is the pack's place in its chunk, and `left` the elements from there to the chunk's end.
  template <class W> DEVICE void add(const Pack<W, PACK<W>>& values, int first, int left) {
    constexpr int WORDS = sizeof(W) / sizeof(u32);
    const uint4 bytes = repack<W>(values.values);
    const u32 words[4] = {bytes.x, bytes.y, bytes.z, bytes.w};
    FOR_EACH(i, 4) if (i < left * WORDS) own += words[i] * (word(0, first * WORDS + i) | 1);
  }

  // Every thread of the chunk's block must call it.
  DEVICE void write(u64* sums) const {
    const u64 sum = block_sum(own);
    if (threadIdx.x == 0) sums[blockIdx.x] = sum;
  }
};
