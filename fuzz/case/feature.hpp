// An optional part of attention. Its file in features/ holds all that the harness knows of it, and
// reference/ holds its equation. docs/architecture.md has the recipe for a new one.
#pragma once

#include "fuzz/case/dice.hpp"
#include "fuzz/case/field_builder.hpp"
#include "fuzz/case/mistake.hpp"

namespace attncheck {

// A Python kernel declares a feature by having a parameter of this name.
struct Parameter {
  std::string_view name;
  uint64_t declares;                                // bits of the plug-in header
  std::vector<std::string_view> fields;             // what `compiles_on` means by it
  std::vector<std::string_view> synonyms{};         // what other libraries call it
  std::string_view needs{};                         // another parameter
  std::string_view operand = name;                  // or option
  std::vector<std::string_view> in_transformers{};  // its keywords in a call of an attention function there
  bool is_always_learnt = false;                    // so that its gradient is judged by default
};

// A flag among its options, on which correct kernels differ. It is true unless the kernel declares that bit.
struct FeatureConvention {
  std::string_view name;
  uint64_t bit;
};

// Cases on which the values of a convention give different results. `probe` asks a kernel with them.
struct TellingCases {
  std::string_view convention;
  std::vector<std::string> conditions;
  bool of_fewest_keys = false;
};

// A model's config.json.
class ModelKeys {
 public:
  using Names = std::initializer_list<const char*>;

  virtual bool is_one_of(Names model_types) const = 0;
  virtual bool is_true(const char* key) const = 0;
  // Of the first that it has. Nothing for null and for 0, which turn an option off.
  virtual std::optional<double> positive(Names keys) const = 0;

 protected:
  ~ModelKeys() = default;
};

// How --model finds a feature that all of a model's layers share.
struct ModelOption {
  void (*read)(const ModelKeys&, Case&);  // sets its first field
  std::string_view needed_as{};           // in words, if a kernel that lacks it cannot serve such a model
  uint64_t stand_ins = 0;                 // features that can take its place in a kernel
  bool replaces_rope = false;
};

struct FeatureInterface {
  enum class Kind : uint8_t { kWeights, kVisibility, kGradient, kStorage };  // what it changes

  std::string_view name;
  Kind kind;
  uint64_t bits;  // any of which declares it
  std::vector<Parameter> parameters;
  std::vector<Field> fields;  // their defaults turn it off
  std::vector<Operand> operands;
  std::vector<Option> options;
  std::vector<std::pair<const char*, uint64_t>>
      flags{};                               // further bits, which a decorator's arguments declare
  std::string_view needs{};                  // in words: what else a kernel must declare
  std::vector<std::string_view> excludes{};  // fields that must have their defaults beside it
};

class Feature : public FeatureInterface {
 public:
  explicit Feature(FeatureInterface interface);
  virtual ~Feature() = default;

  virtual bool is_used(const Case& c) const = 0;

  // Sets its fields, in about `chance` percent of the cases. It is declared, and the sizes have been drawn.
  virtual void draw(Dice& dice, const OpDeclaration& declared, Index chance, Case& c) const = 0;

  // Gives the problem its options and tensors, for a case that uses it. These bits never change.
  virtual void build(const Case& c, AttentionProblem& problem) const = 0;

  // Changes its fields, if that kind of priming call is to differ in them.
  virtual void vary(Priming priming, Case& c) const = 0;

  // How kernels get it wrong, for a case that uses it. fuzz/probe/mistakes.cpp adds what any feature invites:
  // to be ignored, stale, rounded or scaled, or indexed by the wrong batch or head.
  virtual Mistakes mistakes(const Case& c) const = 0;

  virtual bool is_declared(const OpDeclaration& declared) const { return declared.has(bits); }
  // Whether the kernel takes that case only with it.
  virtual bool is_required(const OpDeclaration& /*declared*/, const Case& /*c*/) const { return false; }
  // Of a case that uses it.
  virtual const char* undeclared_field(const OpDeclaration& declared, const Case& /*c*/) const {
    return is_declared(declared) ? nullptr : name.data();  // NOLINT(*-stringview-data-usage): a literal
  }
  virtual const char* contradiction(const Case& /*c*/) const { return nullptr; }
  // Changes Q, K and V, once a family has drawn them, for a case that uses it. These bits never change.
  virtual void adjust_values(const Case& /*c*/, AttentionProblem& /*problem*/) const {}
  // What the case has of it that a model would hardly give a kernel, if anything.
  virtual Statement unusual_input(const Case& /*c*/) const { return {}; }
  // Changes the fields that kernels differ on to this kernel's.
  virtual void take_conventions(const OpDeclaration& /*declared*/, Case& /*c*/) const {}
  virtual std::vector<FeatureConvention> conventions() const { return {}; }
  // For those, and for the conventions of attention itself that it shows.
  virtual std::vector<TellingCases> telling_cases() const { return {}; }
  virtual std::optional<ModelOption> model_option() const { return std::nullopt; }

  // Mistakes of other kinds, for the probes. Each is tried on cases that use it.
  virtual std::vector<CountedMistake> counted_mistakes() const { return {}; }
  virtual std::vector<BackwardMistake> backward_mistakes() const { return {}; }
  virtual std::vector<RangeMistake> range_mistakes() const { return {}; }
  virtual FeatureArithmetic arithmetic() const { return {}; }
  // For a case without it: the mistakes that act as if it were there.
  virtual Mistakes imitations(const Case& /*c*/) const { return {}; }
  // Gives its tensors values under which equal scores give equal weights, that sum to 1.
  virtual void make_neutral(AttentionProblem& problem) const;
  // If it adds to the scores by position: turns it off, and adds as much to the bias.
  virtual void turn_into_bias(AttentionProblem& /*problem*/) const {}

  bool uses_positions() const { return (bits & kPositionalFeatures) != 0; }
  void turn_off(Case& c) const;
  void turn_off(AttentionProblem& problem) const { copy({}, problem); }
  // Its inputs and options.
  void copy(const AttentionProblem& from, AttentionProblem& to) const;
  // For a case that uses it: why a field that it excludes cannot stay, or nullptr.
  const char* conflict(const Case& c) const;

 private:
  std::vector<std::string> conflicts_;  // for each of `excludes`
};

// In the order of their fields.
std::span<const Feature* const> features();

// The case's feature that adds to the scores by position, or nullptr.
const Feature* term_by_position(const Case& c);

// The gradient of a feature's tensor. It sums those of the scores over all that shares the tensor.
bool is_side_gradient(size_t output);

// The case's options and side tensors, without Q, K, V and dO.
AttentionProblem problem_with_features(const Case& c);

}  // namespace attncheck
