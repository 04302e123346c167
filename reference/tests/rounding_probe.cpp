// Lets the NumPy tests call the reference's rounding.
#include "reference/formats.hpp"

extern "C" __attribute__((visibility("default"))) void attncheck_round(int type, float* values,
                                                                       int64_t count) {
  attncheck::round_in_place(static_cast<attncheck::DType>(type), {values, static_cast<size_t>(count)});
}
