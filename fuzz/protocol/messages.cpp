#include "fuzz/protocol/messages.hpp"

#include <sys/socket.h>
#include <unistd.h>

#include "fuzz/case/case_file.hpp"
#include "fuzz/case/json_text.hpp"
#include "fuzz/protocol/errors.hpp"
#include "fuzz/protocol/statement_json.hpp"

namespace attncheck {
namespace {

// The binding does not compile unless it names as many members as the struct has.
#define ATTNCHECK_ALL_MEMBERS(...) \
  auto& [__VA_ARGS__] = value;     \
  return std::tie(__VA_ARGS__)

// Both ends are one build, so a struct travels as the list of its members.
template <class T>
auto members(T& value) {
  using Plain = std::remove_const_t<T>;
  if constexpr (std::is_same_v<Plain, SizeSet>) {
    ATTNCHECK_ALL_MEMBERS(ranges);
  } else if constexpr (std::is_same_v<Plain, OpDeclaration>) {
    ATTNCHECK_ALL_MEMBERS(offered, backward, features, dtypes, side_dtypes, head_dims, v_head_dims, q_lengths,
                          kv_lengths, meshes, layouts, causal_aligns, roundings, pairings, exchanges,
                          shard_orders, strided, align, empty_rows, empty_lse, lse_base, precision, sharding,
                          configs, compiles_on, where, q_storages, kv_storages, page_sizes, plain_dtypes,
                          q_dtypes, out_dtype, kv_dtypes, scales, scales_q, lengths_divide, merged_heads,
                          forms);
  } else if constexpr (std::is_same_v<Plain, Declaration>) {
    ATTNCHECK_ALL_MEMBERS(name, description, on_gpu, deterministic, zeroed_outputs, attention, rope, rope_qk,
                          merge, in_python, processes, versions);
  } else if constexpr (std::is_same_v<Plain, GpuRoom>) {
    ATTNCHECK_ALL_MEMBERS(gpus, free_bytes, exclusive);
  } else if constexpr (std::is_same_v<Plain, CheckOptions>) {
    // A request holds the other three by name, if it has them.
    auto& [task, explain, draw, peer_rules, stays_near, threads, unshrunk, script, copy_source, call,
           redeclared] = value;
    return std::tie(task, explain, draw, peer_rules, stays_near, threads, copy_source, redeclared);
  } else if constexpr (std::is_same_v<Plain, Picture>) {
    ATTNCHECK_ALL_MEMBERS(kind, output, batch, head, rows, columns, row_step, column_step, row_shard,
                          column_shard, cells, fits);
  } else if constexpr (std::is_same_v<Plain, Verdict>) {
    ATTNCHECK_ALL_MEMBERS(outcome, failure, pass, detail, explanation, cause, pictures, error_over_bound,
                          unjudged_share, relative_error, judged_share, forward_path, backward_path, seconds,
                          peer_rejections);
  }
}

#undef ATTNCHECK_ALL_MEMBERS

template <class T>
constexpr bool kHasMembers = !std::is_void_v<decltype(members(std::declval<T&>()))>;

template <class T>
constexpr bool kIsPackedList = std::is_same_v<T, std::vector<Picture>> || std::is_same_v<T, Statements>;

template <class T>
Json pack(const T& value) {
  if constexpr (kHasMembers<T>) {
    return std::apply([](const auto&... member) { return Json::array({pack(member)...}); }, members(value));
  } else if constexpr (kIsPackedList<T>) {
    Json items = Json::array();
    for (const auto& item : value) items.push_back(pack(item));
    return items;
  } else if constexpr (std::is_same_v<T, Statement>) {
    return statement_json(value);
  } else if constexpr (std::is_same_v<T, DeclaredConditions>) {
    return value.texts();
  } else {
    return value;
  }
}

template <class T>
void unpack(const Json& json, T& value) {
  if constexpr (kHasMembers<T>) {
    size_t n = 0;
    std::apply([&](auto&... member) { (unpack(json.at(n++), member), ...); }, members(value));
  } else if constexpr (kIsPackedList<T>) {
    for (const Json& item : json) unpack(item, value.emplace_back());
  } else if constexpr (std::is_same_v<T, Statement>) {
    value = statement_from(json);
  } else if constexpr (std::is_same_v<T, DeclaredConditions>) {
    value = DeclaredConditions(json.get<std::vector<std::string>>());
  } else {
    json.get_to(value);
  }
}

// A path need not be UTF-8, which JSON text must be.
std::vector<uint8_t> as_bytes(const std::string& text) { return {text.begin(), text.end()}; }

std::string as_text(const Json& bytes) {
  const auto values = bytes.get<std::vector<uint8_t>>();
  return {values.begin(), values.end()};
}

std::string line_of(const Json& json) { return json_text(json) + "\n"; }

}  // namespace

std::string encode_line(const Setup& setup) {
  return line_of({{"library", as_bytes(setup.kernel.library)},
                  {"name", as_bytes(setup.kernel.name)},
                  {"in_python", setup.kernel.in_python},
                  {"exact", setup.exact_allocations},
                  {"gpus", setup.visible_gpus},
                  {"version", ATTNCHECK_VERSION}});
}

Setup decode_setup(std::string_view line) {
  const Json json = Json::parse(line);
  if (json.at("version") != ATTNCHECK_VERSION) {
    throw Unavailable("this Python has attncheck " ATTNCHECK_VERSION ", but the command is version " +
                      json["version"].get<std::string>() + ": run the command that came with the package");
  }
  return {{as_text(json.at("library")), as_text(json.at("name")), json.at("in_python").get<bool>()},
          json.at("exact").get<bool>(),
          json.at("gpus").get<std::string>()};
}

std::string encode_line(const Request& request) {
  Json json{{"case", to_json(CaseFile{request.subject})}, {"options", pack(request.options)}};
  if (request.options.unshrunk) json["unshrunk"] = to_json(CaseFile{*request.options.unshrunk});
  if (request.options.call) {
    json["call"] = saved_call_json(*request.options.call);
    json["call_path"] = as_bytes(request.options.call->path);
  }
  if (!request.options.script.empty()) json["script"] = as_bytes(request.options.script);
  return line_of(json);
}

Request decode_request(std::string_view line) {
  const Json json = Json::parse(line);
  Request request{case_file_from(json.at("case")).subject};
  unpack(json.at("options"), request.options);
  if (json.contains("unshrunk")) request.options.unshrunk = case_file_from(json["unshrunk"]).subject;
  if (json.contains("call")) {
    request.options.call = saved_call_from(json["call"], request.subject);
    request.options.call->path = as_text(json["call_path"]);
  }
  if (json.contains("script")) request.options.script = as_text(json["script"]);
  return request;
}

// An error keeps these names, since a worker of another version must be able to say so.
std::string encode_line(const Reply& reply) {
  Json json{{"kind", reply.kind},
            {"text", reply.text},
            {"spoiled", reply.spoiled},
            {"may_compile", reply.may_compile}};
  if (reply.kind == Reply::Kind::kReady)
    json.update({{"declaration", pack(reply.declaration)}, {"room", pack(reply.room)}});
  if (!reply.notes.empty()) json["notes"] = reply.notes;
  if (reply.kind == Reply::Kind::kVerdict) json["verdict"] = pack(reply.verdict);
  return line_of(json);
}

Reply decode_reply(std::string_view line) {
  const Json json = Json::parse(line);
  Reply reply{.kind = json.at("kind").get<Reply::Kind>(),
              .text = json.at("text").get<std::string>(),
              .spoiled = json.at("spoiled").get<bool>(),
              .may_compile = json.at("may_compile").get<bool>()};
  if (json.contains("notes")) unpack(json["notes"], reply.notes);
  if (json.contains("room")) unpack(json["room"], reply.room);
  if (json.contains("declaration")) unpack(json["declaration"], reply.declaration);
  if (reply.kind == Reply::Kind::kVerdict) unpack(json.at("verdict"), reply.verdict);
  return reply;
}

bool send_line(int descriptor, std::string_view line) {
  while (!line.empty()) {
    const ssize_t sent = send(descriptor, line.data(), line.size(), MSG_NOSIGNAL);
    if (sent < 0 && errno != EINTR) return false;
    line.remove_prefix(static_cast<size_t>(std::max<ssize_t>(sent, 0)));
  }
  return true;
}

bool LineReader::read_from(int descriptor) {
  std::array<char, 1 << 14> chunk;
  const ssize_t count = read(descriptor, chunk.data(), chunk.size());
  if (count > 0) pending_.append(chunk.data(), static_cast<size_t>(count));
  return count > 0 || (count < 0 && errno == EINTR);
}

std::optional<std::string> LineReader::next_line() {
  const size_t end = pending_.find('\n');
  if (end == std::string::npos) return std::nullopt;
  std::string line = pending_.substr(0, end);
  pending_.erase(0, end + 1);
  return line;
}

}  // namespace attncheck
