// How the native code reports a fault: thrown inside, and handed to Python at the boundary.
#pragma once

#include <cstdarg>
#include <cstdio>

#include "numbers.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace emulator {

// Mirrored by library.Fault. The position is -1 where it does not apply.
struct Fault {
  const char* kind;
  s64 block = -1;
  s32 thread = -1;
  s32 instruction = -1;
  char detail[320] = {};
};

constexpr int kHost = -1;  // stands for the thread in a fault outside any kernel

[[noreturn, gnu::cold, gnu::format(printf, 3, 4)]] inline void fail(const char* kind, int thread,
                                                                    const char* format, ...) {
  Fault fault{.kind = kind, .thread = thread};
  va_list values;
  va_start(values, format);
  vsnprintf(fault.detail, sizeof fault.detail, format, values);
  va_end(values);
  throw fault;
}

// Runs `work`, and returns its fault or null.
template <class Work>
const Fault* reporting(Work work) {
  static thread_local Fault last;
  try {
    work();
    return nullptr;
  } catch (const Fault& fault) {
    return &(last = fault);
  }
}

}  // namespace emulator
