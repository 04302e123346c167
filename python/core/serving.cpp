// Runs the worker's loop with a Python Session for its kernel.
#include <nanobind/ndarray.h>

#include "fuzz/case/feature.hpp"
#include "fuzz/protocol/errors.hpp"
#include "fuzz/worker/serve.hpp"
#include "python/core/declaring.hpp"
#include "reference/bad_input.hpp"
#include "tools/worker/checker.hpp"

namespace attncheck {
namespace {

// A Python string may hold what UTF-8 cannot.
std::string text_of(nb::handle text) {
  const nb::bytes encoded(text.attr("encode")("utf-8", "backslashreplace"));
  return {encoded.c_str(), encoded.size()};
}

// Throws what a Problem stands for, and returns if there is none.
void raise(nb::handle problem, const char* pass) {
  if (problem.is_none()) return;
  const std::string kind = text_of(problem.attr("kind"));
  const std::string text = text_of(problem.attr("text"));
  std::vector<std::string> notes;
  for (const nb::handle note : nb::tuple(problem.attr("notes"))) notes.push_back(text_of(note));
  if (kind == "bad-input") throw BadInput(text);
  if (kind == "unavailable") throw Unavailable(text, notes);
  const Failure failure = kind == "crash"    ? Failure::kCrash
                          : kind == "memory" ? Failure::kMemory
                                             : Failure::kError;
  Verdict verdict = kind == "unsupported" ? unsupported(text) : failed(failure, pass, text);
  std::ranges::transform(notes, std::back_inserter(verdict.explanation), verbatim);
  verdict.cause = verbatim(text_of(problem.attr("cause")));
  throw CutShort(verdict, nb::cast<bool>(problem.attr("spoils_process")));
}

nb::dict tensors_in(const void* call, Op op) {
  nb::dict tensors;
  for (const Operand& operand : operation_of(op).operands()) {
    const attncheck_tensor& tensor = operand.in_call(call);
    if (tensor.rank == 0) continue;
    const auto axes = [&](const int64_t* sizes) {
      return nb::tuple(nb::cast(std::vector(sizes, sizes + tensor.rank)));
    };
    tensors[operand.name] = nb::make_tuple(reinterpret_cast<uintptr_t>(tensor.data),
                                           kFormats[std::countr_zero(tensor.dtype)].name, axes(tensor.shape),
                                           axes(tensor.stride));
  }
  return tensors;
}

nb::dict described(const attncheck_attention& c) {
  nb::dict call = tensors_in(&c, Op::kAttention);
  for (const Feature* feature : features()) {
    for (const Option& option : feature->options) call[option.name] = option.read(c);
  }
  call["mesh"] = c.mesh;
  call["max_q_len"] = c.max_q_len;
  call["max_kv_len"] = c.max_kv_len;
  call["scales"] = field_named("scales").choices[std::bit_width(c.scales)];
  return call;
}

nb::dict described(const attncheck_rope& c) { return tensors_in(&c, Op::kRope); }
nb::dict described(const attncheck_merge& c) { return tensors_in(&c, Op::kMerge); }

nb::dict described(const attncheck_rope_qk& c) {
  nb::dict call = tensors_in(&c, Op::kRopeQk);
  call["rotary_dim"] = c.rotary_dim;
  call["interleaved"] = c.pairing == ATTNCHECK_PAIRING_INTERLEAVED;
  if (c.theta != 0) call["theta"] = c.theta;
  return call;
}

template <class Call, bool kBackward>
attncheck_status run_pass(const Call* call, attncheck_context* context) {
  const nb::gil_scoped_acquire locked;
  const char* pass = kBackward ? "backward" : "forward";
  nb::dict arguments = described(*call);
  arguments["config"] = call->config;
  arguments["stream"] = reinterpret_cast<uintptr_t>(context->stream);
  raise(nb::handle(static_cast<PyObject*>(context->user)).attr(pass)(arguments), pass);
  return ATTNCHECK_OK;
}

nb::object path_of(const std::string& path) { return nb::steal(PyUnicode_DecodeFSDefault(path.c_str())); }

nb::object copy_of(const Tensor<double>& tensor) {
  std::array<size_t, 4> shape{};
  std::ranges::copy(tensor.shape(), shape.begin());
  return nb::ndarray<nb::numpy, const double>(tensor.values().data(), shape.size(), shape.data())
      .cast(nb::rv_policy::copy);
}

void add_recording(Hooks& hooks, nb::handle session) {
  hooks.record_calls = [session](const std::string& path, bool copy_source) {
    const nb::gil_scoped_acquire locked;
    session.attr("record_calls")(path_of(path), copy_source);
  };
  hooks.record_expected = [session](const PerOutput<Expected>& expected, const std::vector<Index>& rows) {
    const nb::gil_scoped_acquire locked;
    nb::dict outputs;
    for (size_t output = 0; output < kOutputNames.size(); ++output) {
      const auto& [exact, bound] = *each_output(expected)[output];
      if (!exact.empty()) outputs[kOutputNames[output]] = nb::make_tuple(copy_of(exact), copy_of(bound));
    }
    session.attr("record_expected")(outputs, rows);
  };
}

Hooks hooks_of(nb::handle session) {
  Hooks hooks;
  add_recording(hooks, session);
  hooks.before_call = [session](const Case& c) {
    const nb::gil_scoped_acquire locked;
    session.attr("announce")(c.return_lse);
  };
  hooks.change_layout = [session](Layout layout) {
    const nb::gil_scoped_acquire locked;
    session.attr("change_layout")(field_named("layout").choices[static_cast<size_t>(layout)]);
  };
  hooks.before_capture = [session] {
    const nb::gil_scoped_acquire locked;
    session.attr("announce_capture")();
  };
  hooks.peak_bytes = [session] {
    const nb::gil_scoped_acquire locked;
    return nb::cast<double>(session.attr("framework").attr("peak_bytes")());
  };
  hooks.before_timing = [session] {
    const nb::gil_scoped_acquire locked;
    session.attr("announce_timing")();
  };
  if (session.attr("declared").attr("supports").is_none()) return hooks;
  hooks.require_support = [session](const Case& c) {
    const nb::gil_scoped_acquire locked;
    nb::dict fields;
    for (const Field& field : case_fields()) fields[nb::cast(field.name)] = field.get(c);
    raise(session.attr("refusal")(fields), "forward");
  };
  return hooks;
}

Plugin load_session(nb::handle open, const KernelAddress& address) {
  const nb::gil_scoped_acquire locked;
  // The session lasts as long as the process.
  const nb::handle session = open(path_of(address.library), path_of(address.name)).release();
  if (nb::isinstance<nb::tuple>(session)) raise(session, "");
  Plugin plugin =
      plugin_of(session, {run_pass<attncheck_attention, false>, run_pass<attncheck_attention, true>,
                          run_pass<attncheck_rope, false>, run_pass<attncheck_rope_qk, false>,
                          run_pass<attncheck_rope_qk, true>, run_pass<attncheck_merge, false>});
  plugin.hooks = hooks_of(session);
  return plugin;
}

}  // namespace

void bind_serving(nb::module_& module) {
  module.def("prepare_process", prepare_process);
  module.def("serve", [](nb::handle open) {
    const nb::gil_scoped_release unlocked;
    serve([open](const KernelAddress& address) { return load_session(open, address); }, ToolChecker());
  });
}

}  // namespace attncheck
