// The parts of attncheck._core. python/attncheck/_core.pyi gives their types.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

namespace attncheck {

namespace nb = nanobind;

void bind_tables(nb::module_& module);
void bind_serving(nb::module_& module);
void bind_judging(nb::module_& module);
void bind_rope_qk(nb::module_& module);
void bind_shard_plan(nb::module_& module);

template <class T>
T item(nb::handle mapping, const char* key) {
  return nb::cast<T>(mapping[key]);
}

}  // namespace attncheck
