// A libnccl.so.2 with every function that CuPy's binding imports. Each hands its name and arguments to Python.
#include <cstdint>
#include <initializer_list>

#define EXPORT extern "C" __attribute__((visibility("default")))

extern "C" int Py_IsInitialized();

// An integer or a pointer, each passed in a word of its own. Python ignores those that a function does not have.
using Word = uint64_t;
using Answer = int (*)(const char* name, const Word* arguments);

struct UniqueId {
  char bytes[128];
};

namespace {

Answer answer;
const char* complaint;

int forward(const char* name, std::initializer_list<Word> arguments) {
  // CuPy destroys a communicator when it is collected, which may be while Python takes its modules apart.
  return Py_IsInitialized() ? answer(name, arguments.begin()) : 0;
}

}  // namespace

EXPORT void emulator_connect(Answer callback, const char* text) { answer = callback, complaint = text; }

EXPORT const char* ncclGetErrorString(int) { return complaint; }

EXPORT int ncclCommInitRankConfig(Word result, Word size, UniqueId id, Word rank, Word) {
  return forward("ncclCommInitRankConfig", {result, size, Word(id.bytes), rank});
}

#define FORWARD(name) \
  EXPORT int name(Word a, Word b, Word c, Word d, Word e, Word f) { return forward(#name, {a, b, c, d, e, f}); }

FORWARD(ncclAllGather)
FORWARD(ncclAllReduce)
FORWARD(ncclBcast)
FORWARD(ncclBroadcast)
FORWARD(ncclCommAbort)
FORWARD(ncclCommCount)
FORWARD(ncclCommCuDevice)
FORWARD(ncclCommDestroy)
FORWARD(ncclCommGetAsyncError)
FORWARD(ncclCommInitAll)
FORWARD(ncclCommSplit)
FORWARD(ncclCommUserRank)
FORWARD(ncclGetUniqueId)
FORWARD(ncclGetVersion)
FORWARD(ncclGroupEnd)
FORWARD(ncclGroupStart)
FORWARD(ncclRecv)
FORWARD(ncclReduce)
FORWARD(ncclReduceScatter)
FORWARD(ncclSend)
