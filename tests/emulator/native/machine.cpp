#include "machine.h"

#include <map>
#include <string>

namespace emulator {
namespace {

// A function, because the constructors of other files may run before this file's.
std::map<std::string, Handler>& handlers() {
  static std::map<std::string, Handler> table;
  return table;
}

constexpr Row kLaneBit = [] {
  Row bits{};
  for (int lane = 0; lane < kLanes; ++lane) bits.lane[lane] = Mask(1) << lane;
  return bits;
}();

}  // namespace

void Warp::write_active(u32 row, const Row& values) {
  Row& target = rows[row];
  Mask lanes = active;
#pragma GCC ivdep
  for (int lane = 0; lane < kLanes; ++lane) {
    target[lane] ^= (target[lane] ^ values[lane]) & -u32((lanes & kLaneBit[lane]) != 0);
  }
}

Mask lanes_set(const Row& row) {
  Mask lanes = 0;
  for (int lane = 0; lane < kLanes; ++lane) lanes |= kLaneBit[lane] & -u32(row[lane] != 0);
  return lanes;
}

void define(std::initializer_list<const char*> parts, Handler handler) {
  std::string name;
  for (const char* part : parts) name.append(name.empty() ? "" : ".").append(part);
  handlers()[name] = handler;
}

EXPORT Handler emulator_handler(const char* name) {
  auto found = handlers().find(name);
  return found == handlers().end() ? nullptr : found->second;
}

}  // namespace emulator
