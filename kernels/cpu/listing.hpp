#pragma once

#include "kernels/common/publish.hpp"
#include "kernels/cpu/flash.hpp"
#include "kernels/cpu/host_mover.hpp"
#include "kernels/cpu/rope.hpp"
#include "kernels/sharded/mesh.hpp"

namespace attncheck::kernels {

namespace detail {

// The first of the parts that derives from Base, or else Base.
template <class Base, class... Parts>
struct PartFor : std::type_identity<Base> {};

template <class Base, class First, class... Rest>
struct PartFor<Base, First, Rest...>
    : std::conditional_t<std::is_base_of_v<Base, First>, std::type_identity<First>, PartFor<Base, Rest...>> {
};

}  // namespace detail

// The whole CPU kernel, less its optional features. A fault or a variant swaps one part for a subclass.
template <class... Parts>
Listing cpu_listing(const char* name, const char* description) {
  using Local = typename detail::PartFor<Flash, Parts...>::type;
  using Ranks = typename detail::PartFor<Mesh, Parts...>::type;
  using Movement = typename detail::PartFor<HostMover, Parts...>::type;
  return {.name = name,
          .description = description,
          .attention = std::make_shared<Ranks>(std::make_shared<Local>(), std::make_shared<Movement>()),
          .rope = std::make_shared<typename detail::PartFor<Rope, Parts...>::type>()};
}

}  // namespace attncheck::kernels
