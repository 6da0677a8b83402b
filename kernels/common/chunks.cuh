// Flat buffers are worked on one block a chunk. A chunk never straddles two parameters.
#pragma once
#include "common/pack.cuh"

constexpr int CHUNK_THREADS = 512;

struct Chunk { i64 start, length, decays; };  // a row of the host's table
