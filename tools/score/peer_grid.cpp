#include <fmt/format.h>

#include "tools/score/score.hpp"

namespace attncheck {

std::vector<Case> peer_grid() {
  constexpr std::array kShapes{
      R"("dtype": "bf16", "q_len": 128, "head_dim": 64)", R"("dtype": "fp16", "q_len": 128, "head_dim": 128)",
      R"("dtype": "bf16", "q_len": 256, "head_dim": 64)", R"("dtype": "fp16", "q_len": 113, "head_dim": 40)"};
  constexpr std::array kOptions{
      R"("heads": 2)",
      R"("heads": 2, "causal": true)",
      R"("heads": 2, "causal": true, "causal_align": "bottom-right", "kv_len": 203)",
      R"("heads": 2, "window_left": 48, "window_right": 16)",
      R"("heads": 2, "causal": true, "window_left": 32)",
      R"("heads": 2, "causal": true, "prefix": 32)",
      R"("heads": 4, "kv_heads": 2)",
      R"("heads": 2, "alibi": "standard")",
      R"("heads": 2, "softcap": 30)",
      R"("heads": 2, "scale": 0.25)",
      R"("heads": 2, "kv_lens": "random")",
      R"("heads": 2, "segments": "packed", "segment_len": 50)",
      R"("heads": 2, "mask": "random")",
      R"("heads": 2, "bias": "normal")",
      R"("heads": 2, "causal": true, "mesh": 4, "block_q": 32, "block_kv": 32)"};
  std::vector<Case> grid;
  const auto add = [&](const char* shape, const std::string& rest) {
    const Case c =
        parse_case_file(fmt::format(R"({{"batch": 2, "seed": {}, {}, {}}})", grid.size(), shape, rest))
            .subject;
    if (c.q_len % c.mesh == 0) grid.push_back(c);  // those suites shard only lengths that divide
  };
  for (const char* shape : kShapes) {
    for (const char* option : kOptions)
      add(shape, fmt::format(R"("backward": true, "return_lse": true, {})", option));
    add(shape, R"("op": "rope", "heads": 32)");
  }
  return grid;
}

}  // namespace attncheck
