// Device memory: host pages that cost nothing until touched, with a record of which bytes are written.
#pragma once

#include "fault.h"

namespace emulator {

enum ByteState : u8 { kUnwritten = 0, kWritten = 1, kInFlight = 2 };

struct Allocation {
  u8* data;
  u8* state;  // one ByteState a byte
  u64 size;
};

// Zeroed pages that take up memory only once they are touched.
u8* map_sparse(u64 size);

// memset that keeps a large range sparse.
void fill_sparse(u8* begin, u8 value, u64 size);

// The allocation that holds `address`, or null.
const Allocation* allocation_at(u64 address);

// The states of a range, which must lie inside one allocation. `what` names the range in a fault.
u8* states_of(u64 address, u64 size, const char* what);

void require_written(const u8* states, u64 size, u64 offset, const char* what);

}  // namespace emulator
