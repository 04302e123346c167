// Correct kernels that differ from the CPU kernel as real ones do. A finding on one is a false alarm.
#pragma once

#include "kernels/cpu/listing.hpp"

namespace attncheck::kernels {

void add_schedule_variants(Catalogue& catalogue);
void add_rounding_variants(Catalogue& catalogue);
void add_tensor_core_variants(Catalogue& catalogue);
void add_declared_variants(Catalogue& catalogue);
void add_shipped_variants(Catalogue& catalogue);
void add_convention_variants(Catalogue& catalogue);
void add_sink_variants(Catalogue& catalogue);
void add_serving_variants(Catalogue& catalogue);
void add_fp8_variants(Catalogue& catalogue);

// Attention alone, so that every case exercises the changed step.
template <class Kernel>
Listing attention_variant(const char* name, const char* description, uint32_t precision = 0) {
  Listing listing = also_declaring(kOptionalFeatures, cpu_listing<Kernel>(name, description));
  listing.rope = nullptr;
  listing.attention_declaration.precision = precision;
  return listing;
}

// For a kernel that needs a row's keys all at once, or whose LSE the ring's merge cannot read.
inline Listing without_ring(Listing listing) {
  listing.attention_declaration.exchanges &= ~uint32_t{ATTNCHECK_EXCHANGE_RING};
  return listing;
}

// A gradient flows in only through an LSE that is in base e and holds the sink.
inline Listing without_d_lse(Listing listing) {
  listing.attention_declaration.features &= ~uint64_t{ATTNCHECK_D_LSE};
  return listing;
}

inline Listing only_for_types(uint32_t dtypes, Listing listing) {
  listing.attention_declaration.dtypes = dtypes;
  return listing;
}

}  // namespace attncheck::kernels
