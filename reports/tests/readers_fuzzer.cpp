// libFuzzer's entry to the reader that ATTNCHECK_READER names.
#include <cstdint>

#include "reports/tests/readers.hpp"

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer chose it
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* bytes, size_t size) {
  attncheck::testing::try_reader(ATTNCHECK_READER, {reinterpret_cast<const char*>(bytes), size});
  return 0;
}
