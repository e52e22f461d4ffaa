// The interface between a compiled kernel and the emulator. Each type has a twin in the Rust sources.
#pragma once

namespace emulator {

using Size = decltype(sizeof 0);

struct Place {
  unsigned thread, block, threads, blocks;
  unsigned char* shared;
};

enum class Instruction : unsigned {
  SHUFFLE,
  VOTE,
  SYNC_WARP,
  LOAD_MATRICES,
  LOAD_MATRICES_TRANSPOSED,
  MMA_M16N8K8_F16,
  MMA_M16N8K16_F16,
  MMA_M16N8K4_TF32,
  MMA_M8N8K16_S8,
  MMA_M16N8K16_S8,
  MMA_M16N8K32_S8,
  SYNC_BLOCK,
};

struct Registers {
  unsigned long long wide;
  unsigned index, a[4], b[2], sums[4];
};

struct Host {
  const Place* (*place)();
  void (*meet)(Instruction, Registers*);
  void (*start_copy)(void* to, const void* from);
  void (*commit_copies)();
  void (*land_copies)(unsigned pending);
  void (*fail)(const char* what, const char* file, unsigned line);
};

struct Exports {
  const char* name;
  void (*enter)(const void* arguments);
  Size parameter_bytes;
  void* (*start_of_statics)();
};

inline Host host;

// Marks the platform's own functions, which are compiled once and need no UBSan checks.
#define EMULATOR_CALL [[gnu::noinline, gnu::no_sanitize_undefined]] inline

// A fiber's place never changes, so the compiler may ask once.
[[gnu::const]] EMULATOR_CALL Place place() { return *host.place(); }

[[noreturn]] EMULATOR_CALL void fail(const char* what, const char* file, unsigned line) {
  host.fail(what, file, line);
  __builtin_trap();
}

inline void require(bool holds, const char* otherwise, const char* file = __builtin_FILE(),
                    unsigned line = __builtin_LINE()) {
  if (!holds) fail(otherwise, file, line);
}

// Waits for the other threads of the warp or the block, and returns how many of them pass true.
EMULATOR_CALL int count(Instruction instruction, bool yes) {
  Registers registers = {.index = yes};
  host.meet(instruction, &registers);
  return registers.index;
}

// This is the only initialised thread-local variable, so the linker puts it before the `__shared__` ones.
alignas(16) inline thread_local char anchor[16] = {1};

template <class Kernel>
Exports connect(const Host& to, const char* name) {
  host = to;
  const auto enter = [](const void* kernel) { static_cast<const Kernel*>(kernel)->run(); };
  return {name, enter, sizeof(Kernel), []() -> void* { return anchor; }};
}

// The source location with which the data of each UBSan check begins.
struct Site {
  const char* file;
  unsigned line;
};

}  // namespace emulator

#define ON_FAILED_CHECK(check, what)                                           \
  extern "C" void __ubsan_handle_##check##_abort(const emulator::Site* site) { \
    emulator::fail(what, site->file, site->line);                              \
  }

ON_FAILED_CHECK(type_mismatch_v1, "a misaligned access")
ON_FAILED_CHECK(out_of_bounds, "an index beyond its array")
ON_FAILED_CHECK(shift_out_of_bounds, "a shift by more than its type's bits")
