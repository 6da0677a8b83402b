// Where heads lie in a row of `qkv`: all the query heads, then the key heads, then the value heads.
#pragma once
#include "common/ptx.cuh"

struct Heads {
  int query, kv, size;

  DEVICE int group() const { return query / kv; }  // neighbouring query heads share a key and a value head
  DEVICE int width() const { return (query + 2 * kv) * size; }
  DEVICE int out_width() const { return query * size; }
  DEVICE int kv_width() const { return kv * size; }  // also the distance from a key to its value
  DEVICE int key_column(int kv_head) const { return (query + kv_head) * size; }
};
