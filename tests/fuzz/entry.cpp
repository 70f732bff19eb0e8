#include "base/error.h"
#include "fuzz/target.h"

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer names it.
extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  try {
    nybble::fuzz::run({data, size});
  } catch (const nybble::Error& error) {
    nybble::fuzz::require(*error.what() != 0, "an error names its cause");
  }
  return 0;
}
