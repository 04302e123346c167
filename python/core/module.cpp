#include "python/core/module.hpp"

#include "fuzz/machine/cores.hpp"
#include "fuzz/protocol/messages.hpp"
#include "reference/bad_input.hpp"

NB_MODULE(_core, module) {
  using namespace attncheck;
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const BadInput& error) {
      PyErr_SetString(PyExc_ValueError, error.what());
    }
  });
  module.attr("__version__") = ATTNCHECK_VERSION;
  module.attr("channel_descriptor") = kChannelDescriptor;
  module.def("check_conditions",
             [](std::vector<std::string> texts) { (void)DeclaredConditions(std::move(texts)); });
  module.def("usable_cores", [] { return usable_cores(); });
  bind_tables(module);
  bind_serving(module);
  bind_judging(module);
  bind_rope_qk(module);
  bind_shard_plan(module);
}
