#pragma once

#include "kernels/common/publish.hpp"
#include "kernels/common/serving_listings.hpp"
#include "kernels/cpu/flash.hpp"
#include "kernels/cpu/host_mover.hpp"
#include "kernels/cpu/rope.hpp"
#include "kernels/cpu/serving.hpp"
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

// std::make_shared would be compiled anew for each of hundreds of faults, which takes longer than they do.
template <class Base, class Part, class... Arguments>
std::shared_ptr<const Base> shared_as(Arguments... arguments) {
  static_assert(std::has_virtual_destructor_v<Base>);
  const Base* const part = new Part(std::move(arguments)...);
  return std::shared_ptr<const Base>(part);
}

}  // namespace detail

// The whole CPU kernel, less its optional features. A fault or a variant swaps one part for a subclass.
template <class... Parts>
Listing cpu_listing(const char* name, const char* description) {
  using Local = typename detail::PartFor<Flash, Parts...>::type;
  using Ranks = typename detail::PartFor<Mesh, Parts...>::type;
  using Movement = typename detail::PartFor<HostMover, Parts...>::type;
  return {.name = name,
          .description = description,
          .attention = detail::shared_as<AttentionKernel, Ranks>(detail::shared_as<AttentionKernel, Local>(),
                                                                 detail::shared_as<Mover, Movement>()),
          .rope = detail::shared_as<RopeKernel, typename detail::PartFor<Rope, Parts...>::type>()};
}

// The same behind Serving, or the part that replaces it. `features` are declared too.
template <class... Parts>
Listing ragged_listing(const char* name, const char* description, uint64_t features = 0) {
  using Front = typename detail::PartFor<Serving, Parts...>::type;
  Listing listing = cpu_listing<Parts...>(name, description);
  listing.attention =
      detail::shared_as<AttentionKernel, Front>(listing.attention, (features & ATTNCHECK_APPENDS) != 0);
  return with_ragged_batches(also_declaring(features, listing));
}

// A kernel of an inference server: every kind of cache, with sinks, in the forward pass on one device.
template <class... Parts>
Listing cache_listing(const char* name, const char* description, uint64_t features = 0) {
  return for_inference(with_caches(ragged_listing<Parts...>(name, description, features | ATTNCHECK_SINKS)));
}

}  // namespace attncheck::kernels
