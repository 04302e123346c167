#include "fuzz/shrink/guesses.hpp"

#include <set>

#include "fuzz/shrink/neighbours.hpp"

namespace attncheck {
namespace {

// Of a view's place and a tensor's contents, which mean nothing without it.
bool is_detail(const Field& field) { return field.condition && !field.name.ends_with("_view"); }

}  // namespace

std::vector<Case> shrink_guesses(const Case& c, const Scope& scope, bool in_backward) {
  // Two queries and two keys, since one of each leaves most masks and strides without effect. With one query,
  // Q has a stride only if the batch or the heads have two.
  const Case plain = shrink(c, scope, [&](const Case& smaller) {
    const auto rows = [](const Case& one) { return std::min<Index>(one.batch * one.heads * one.q_len, 2); };
    return smaller.q_len >= std::min<Index>(c.q_len, 2) && smaller.kv_len >= std::min<Index>(c.kv_len, 2) &&
           rows(smaller) == rows(c) && (smaller.backward || !in_backward);
  });
  std::vector<const Field*> options;
  for (const Field& field : case_fields()) {
    if (field.matters(c) && !is_shape_field(field) && !is_detail(field) && field.get(c) != field.get(plain) &&
        field.name != "seed" && field.name != "judged_rows")
      options.push_back(&field);
  }

  std::vector<Case> guesses;
  const auto with = [&](std::span<const Field* const> kept, Case guess) {
    for (const Field& field : case_fields()) {
      if (std::ranges::count(kept, &field) > 0 ||
          (is_detail(field) && !field.matters(plain) && !field.is_default(c)))
        guess = with_field(guess, field, field.get(c));
    }
    return canonical(guess);
  };
  const auto add = [&](const Case& guess) {
    if (guess != c && scope.admits(guess) && std::ranges::count(guesses, guess) == 0)
      guesses.push_back(guess);
  };
  add(with({}, plain));
  for (const Field* const option : options) add(with(std::array{option}, plain));
  std::set<std::string> compiled;
  for (const Case& guess : guesses) compiled.insert(compile_key(scope.declaration, guess));
  for (size_t a = 0; a < options.size(); ++a) {
    for (size_t b = 0; b < a; ++b) {
      const Case guess = with(std::array{options[a], options[b]}, plain);
      if (compiled.empty() || compiled.contains(compile_key(scope.declaration, guess))) add(guess);
    }
  }
  add(with(options, plain));

  using Sizes = std::array<Index Case::*, 2>;
  Case unshrunk = plain;
  for (const Sizes sizes : {Sizes{&Case::q_len, &Case::kv_len}, Sizes{&Case::head_dim, &Case::v_head_dim},
                            Sizes{&Case::heads, &Case::kv_heads}, Sizes{&Case::batch, &Case::batch}}) {
    Case sized = plain;
    for (Index Case::*size : sizes) sized.*size = unshrunk.*size = c.*size;
    add(with({}, sized));
    add(with(options, sized));
  }
  add(with({}, unshrunk));

  // Each axis is still there, and sizes that differed still do.
  const auto form = [](const Case& one) {
    return std::array{one.batch > 1,  one.kv_heads > 1,        one.heads > one.kv_heads,      one.q_len > 1,
                      one.kv_len > 1, one.q_len != one.kv_len, one.head_dim != one.v_head_dim};
  };
  const Case outline = shrink(c, scope, [&](const Case& smaller) {
    return form(smaller) == form(c) && (smaller.backward || !in_backward);
  });
  for (const Field* const option : options) add(with(std::array{option}, outline));
  return guesses;
}

}  // namespace attncheck
