// The core's tables, so that the package keeps no list of its own.
#include <nanobind/stl/pair.h>

#include "fuzz/case/feature.hpp"
#include "fuzz/case/operation.hpp"
#include "fuzz/case/precisions.hpp"
#include "python/core/module.hpp"

namespace attncheck {
namespace {

constexpr std::array kDimNames{"",     "batch",    "heads",          "kv_heads", "queries",
                               "keys", "channels", "value_channels", "pairs"};

void bind_operands(nb::module_& module) {
  nb::class_<Operand>(module, "Operand")
      .def_ro("name", &Operand::name)
      .def_ro("follows_layout", &Operand::follows_layout)
      .def_prop_ro("is_output", [](const Operand& operand) { return operand.output.has_value(); })
      .def_prop_ro("in_backward", [](const Operand& operand) { return operand.pass == Pass::kBackward; })
      .def_prop_ro("is_shared", [](const Operand& operand) { return operand.own_axes != nullptr; })
      .def_prop_ro("dims",
                   [](const Operand& operand) {
                     nb::list names;
                     for (const Dim dim : operand.dims) names.append(kDimNames[static_cast<size_t>(dim)]);
                     return names;
                   })
      .def_prop_ro("dtype", [](const Operand& operand) {
        const DType* const fixed = std::get_if<DType>(&operand.type);
        return fixed != nullptr ? std::optional(format_of(*fixed).name) : std::nullopt;
      });
  nb::dict by_operation;
  const std::vector<std::string_view>& operations = field_named("op").choices;
  for (size_t op = 0; op < operations.size(); ++op) {
    nb::dict by_name;
    for (const Operand& operand : operation_of(static_cast<Op>(op)).operands())
      by_name[operand.name] = operand;
    by_operation[nb::cast(operations[op])] = by_name;
  }
  module.attr("operands") = by_operation;
}

void bind_parameters(nb::module_& module) {
  nb::class_<Parameter>(module, "Parameter")
      .def_ro("declares", &Parameter::declares)
      .def_ro("fields", &Parameter::fields)
      .def_ro("synonyms", &Parameter::synonyms)
      .def_ro("needs", &Parameter::needs)
      .def_ro("operand", &Parameter::operand)
      .def_ro("in_transformers", &Parameter::in_transformers)
      .def_ro("is_always_learnt", &Parameter::is_always_learnt)
      .def_prop_ro("uses_positions",
                   [](const Parameter& own) { return (own.declares & kPositionalFeatures) != 0; });
  nb::dict by_name, bits, excluded, conventions;
  for (const Feature* feature : features()) {
    bits[nb::cast(feature->name)] = feature->bits;
    for (const auto& [name, bit] : feature->flags) bits[name] = bit;
    excluded[nb::cast(feature->name)] = feature->excludes;
    for (const auto& [name, bit] : feature->conventions())
      conventions[nb::cast(name)] = std::pair(feature->parameters.front().operand, bit);
    for (const Parameter& parameter : feature->parameters) by_name[nb::cast(parameter.name)] = parameter;
  }
  by_name["return_lse"] = Parameter{"return_lse", ATTNCHECK_LSE, {"return_lse"}};
  module.attr("parameters") = by_name;
  module.attr("feature_bits") = bits;
  module.attr("excluded_fields") = excluded;
  module.attr("feature_conventions") = conventions;
}

}  // namespace

void bind_tables(nb::module_& module) {
  nb::dict choices, item_bytes;
  for (const Field& field : case_fields()) choices[nb::cast(field.name)] = nb::tuple(nb::cast(field.choices));
  for (const Format& format : kFormats) item_bytes[format.name] = format.bytes;
  nb::list precisions;
  for (const DeclarableRounding& rounding : kDeclarableRoundings) precisions.append(rounding.name);
  module.attr("case_fields") = choices;
  module.attr("item_bytes") = item_bytes;
  module.attr("precisions") = nb::tuple(precisions);
  bind_operands(module);
  bind_parameters(module);
}

}  // namespace attncheck
