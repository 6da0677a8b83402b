#include "access.h"

namespace emulator {

void fail_misaligned(Place place, u32 size) {
  fail("misaligned access", place.thread, "%u bytes at offset %lu of %s, an address that is %lu modulo %u",
       size, place.offset, place.region->name, (place.region->begin + place.offset) % size, size);
}

void fail_unready(Place place, u32 size) {
  if (memchr(place.region->state + place.offset, kInFlight, size)) {
    fail("async copy not awaited", place.thread, "offset %lu of %s is the target of a cp.async in flight",
         place.offset, place.region->name);
  }
  fail("unwritten memory", place.thread, "%u bytes at offset %lu of %s include some never written", size,
       place.offset, place.region->name);
}

void fail_race(Place place, const char* conflict, Stamp earlier, Stamp block_start) {
  char who[48] = "another block";
  if (earlier >= block_start && scope_of(earlier) != kGrid) {
    snprintf(who, sizeof who, "thread %u%s", thread_of(earlier), scope_of(earlier) ? " and others" : "");
  }
  fail(place.region->space == Space::kShared ? "shared-memory race" : "global-memory race", place.thread,
       "%s by %s, at offset %lu of %s", conflict, who, place.offset, place.region->name);
}

}  // namespace emulator
