#include <nanobind/ndarray.h>

#include "fuzz/case/fields.hpp"
#include "python/core/module.hpp"
#include "reference/include/attncheck/shard_plan.hpp"

namespace attncheck {
namespace {

using sharding::Plan;
using Mask = nb::ndarray<const bool, nb::ndim<2>, nb::device::cpu>;

const Field& order_field() { return field_named("shard_order"); }

sharding::Order order_named(const std::string& name) {
  Case c;
  order_field().assign(c, order_field().checked(name));
  return static_cast<sharding::Order>(c.shard_order);
}

std::vector<std::vector<int>> block_map(const Plan& queries, Index rank, const Mask& mask, const Plan* keys) {
  if (keys == nullptr) keys = &queries;
  if (std::cmp_not_equal(mask.shape(0), queries.length()) ||
      std::cmp_not_equal(mask.shape(1), keys->length()))
    throw std::invalid_argument(
        "mask must have a row for each query and a column for each key, without padding");
  const sharding::BlockMap map =
      sharding::block_map(queries, *keys, rank, [&](int32_t query, int32_t key) { return mask(query, key); });
  std::vector<std::vector<int>> rows(static_cast<size_t>(map.rows));
  for (Index row = 0; row < map.rows; ++row) {
    for (Index column = 0; column < map.columns; ++column)
      rows[row].push_back(static_cast<int>(map.at(row, column)));
  }
  return rows;
}

}  // namespace

void bind_shard_plan(nb::module_& module) {
  using nb::arg;
  nb::class_<Plan>(module, "ShardPlan", "One sequence, padded to a mesh and dealt out to its ranks.")
      .def(
          "__init__",
          [](Plan* plan, Index length, Index mesh, Index block, const std::string& order) {
            new (plan) Plan(length, mesh, block, order_named(order));
          },
          arg("length"), arg("mesh"), arg("block") = 1, arg("order") = "contiguous")
      .def_prop_ro("length", &Plan::length)
      .def_prop_ro("mesh", &Plan::mesh)
      .def_prop_ro("block", &Plan::block)
      .def_prop_ro("order",
                   [](const Plan& plan) { return order_field().choices[static_cast<size_t>(plan.order())]; })
      .def_prop_ro("padded_length", &Plan::padded_length)
      .def_prop_ro("local_length", &Plan::local_length)
      .def_prop_ro("block_padded_length", &Plan::block_padded_length)
      .def("positions", &Plan::positions, arg("rank"))
      .def("gathered_positions", &Plan::gathered_positions)
      .def("valid_length", &Plan::valid_length, arg("rank"))
      .def(
          "locate",
          [](const Plan& plan, Index token) {
            const sharding::Place place = plan.locate(token);
            return nb::make_tuple(place.rank, place.slot);
          },
          arg("token"))
      .def("block_map", block_map, arg("rank"), arg("mask"), arg("keys").none() = nb::none());
}

}  // namespace attncheck
