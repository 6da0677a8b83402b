// An NVTX injection library, loaded as Nsight's is, through NVTX_INJECTION64_PATH.
// It prints a line for each range that opens or closes: `push`, the domain and the name, or `pop` and the domain.
// The declarations are those of NVTX 3's binary interface, whose headers the test extra does not bring.
#include <cstdint>
#include <cstdio>
#include <cstring>

namespace {

constexpr uint32_t kCallbacksTable = 1;
constexpr int kDomainModule = 5;
enum Slot { kPush = 4, kPop = 5, kRegisterString = 10, kCreateDomain = 12 };

using Function = void (*)();
struct Callbacks {
  size_t size;
  int (*functions_of)(int module, Function*** table, unsigned* count);
};

struct Attributes {
  unsigned char before_the_message[40];
  const char* message;
};

// A handle is the text itself, so a registered message reads like a plain one.
const char* create_domain(const char* name) { return strdup(name); }
const char* register_string(const char*, const char* text) { return strdup(text); }

int push(const char* domain, const Attributes* range) {
  printf("push\t%s\t%s\n", domain, range->message);
  return 0;
}

int pop(const char* domain) {
  printf("pop\t%s\n", domain);
  return 0;
}

}  // namespace

extern "C" int InitializeInjectionNvtx2(const void* (*table_of)(uint32_t)) {
  Function** slots;
  unsigned count;
  if (!static_cast<const Callbacks*>(table_of(kCallbacksTable))->functions_of(kDomainModule, &slots, &count)) return 0;
  *slots[kPush] = reinterpret_cast<Function>(push);
  *slots[kPop] = reinterpret_cast<Function>(pop);
  *slots[kRegisterString] = reinterpret_cast<Function>(register_string);
  *slots[kCreateDomain] = reinterpret_cast<Function>(create_domain);
  return 1;
}
