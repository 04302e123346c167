// Judges a call of attention on a user's own tensors, and draws the page of a watched model.
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>

#include "fuzz/case/call_file.hpp"
#include "fuzz/machine/cores.hpp"
#include "fuzz/probe/locate.hpp"
#include "fuzz/probe/one_call.hpp"
#include "fuzz/probe/pictures.hpp"
#include "python/core/given_calls.hpp"
#include "reports/html/watch_page.hpp"

namespace attncheck {
namespace {

// The bits of each element, and the name of their format.
using TypedArray = std::pair<nb::ndarray<nb::ro, nb::device::cpu>, std::string>;

RawTensor raw_tensor_of(const TypedArray& typed) {
  const auto& [array, type] = typed;
  const auto* const format = std::ranges::find(kFormats, type, &Format::name);
  if (format == kFormats.end() || std::cmp_not_equal(format->bytes, array.itemsize()))
    throw nb::type_error(("no kernel takes a tensor of " + type).c_str());
  return {static_cast<const std::byte*>(array.data()),
          format->type,
          {array.shape_ptr(), array.shape_ptr() + array.ndim()},
          {array.stride_ptr(), array.stride_ptr() + array.ndim()}};
}

// What is told of a failure.
enum class Depth : uint8_t { kVerdict, kLocation, kCause };

struct CallVerdict {
  Verdict verdict;
  std::string description;
  std::vector<std::string> judged;  // outputs
};

CallVerdict judge_call(const CallOptions& options, const std::map<std::string, TypedArray>& arrays,
                       const nb::dict& conventions, bool sample, Depth depth) {
  std::map<std::string, RawTensor> tensors;
  for (const auto& [name, array] : arrays) tensors.emplace(name, raw_tensor_of(array));
  OpDeclaration declared;
  declared.precision = item<uint32_t>(conventions, "precision");
  declared.empty_rows = item<uint32_t>(conventions, "empty_rows");
  const Conventions own{declared.model(), item<bool>(conventions, "lse_base_2")};

  const nb::gil_scoped_release unlocked;
  static const int threads = usable_cores();
  const GivenCall call = given_call(options, tensors);
  JudgedCall judged = judge_given(call, own, sample ? kWatchedPairs : kAllPairs, threads);
  CallVerdict result{judged.verdict, describe(call.subject), {}};
  for (size_t output = 0; output < kOutputs.size(); ++output) {
    if (!each_output(judged.results)[output]->empty()) result.judged.emplace_back(kOutputNames[output]);
  }
  Verdict& verdict = result.verdict;
  if (!verdict.failed() || depth == Depth::kVerdict) return result;
  const AttentionEvidence failure = as_evidence(call.subject, own, std::move(judged));
  Diagnosis found = depth == Depth::kCause ? causes_in_call(call, failure) : Diagnosis();
  verdict.cause = std::move(found.cause);
  verdict.explanation = std::move(found.lines);
  verdict.explanation.insert(verdict.explanation.begin(), locate(failure, Unwritten::kNever).where);
  verdict.pictures = draw_errors(failure);
  return result;
}

using LayerRow = std::tuple<std::string, std::string, int64_t, int64_t, int64_t, std::optional<double>>;
using FailureRow = std::tuple<std::string, std::vector<std::string>, std::optional<Verdict>>;

std::string page_of_watch(std::string verdict, std::string summary, const std::vector<LayerRow>& layers,
                          const std::vector<FailureRow>& failures, std::vector<std::string> notes) {
  WatchReport report{std::move(verdict), std::move(summary), {}, {}, std::move(notes)};
  for (const auto& [name, op, calls, failed, unjudged, ratio] : layers)
    report.layers.push_back({name, op, calls, failed, unjudged, ratio});
  for (const auto& [title, lines, seen] : failures)
    report.failures.push_back({title, lines, seen ? seen->pictures : std::vector<Picture>()});
  return watch_page(report);
}

}  // namespace

void bind_given_calls(nb::module_& module) {
  // Whatever holds a result until Python ends, as a notebook or pytest does, would be reported as a leak.
  nb::set_leak_warnings(false);
  nb::enum_<Depth>(module, "Depth")
      .value("VERDICT", Depth::kVerdict)
      .value("LOCATION", Depth::kLocation)
      .value("CAUSE", Depth::kCause);
  nb::class_<CallVerdict>(module, "CallVerdict")
      .def_ro("verdict", &CallVerdict::verdict)
      .def_ro("description", &CallVerdict::description)
      .def_ro("judged", &CallVerdict::judged);
  module.attr("call_format_version") = kCallFormatVersion;
  module.def("judge_call", judge_call);
  module.def("watch_page", page_of_watch);
}

}  // namespace attncheck
