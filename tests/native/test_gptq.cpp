#include <cmath>

#include "suite.h"

namespace fxq::tests {

void test_gptq(Suite& suite) {
  for (const int64_t inputs : {int64_t{1}, int64_t{5}, kGptqTile}) {
    for (const int64_t outputs : {1, 7, 16, 33, 64, 71}) {
      suite.check("round in turn", {inputs, outputs}, [&](Trial& trial, Random& random) {
        const Shape shape{inputs, outputs, outputs + 3};
        const auto between = [&](int64_t n, float least, float most) {
          return trial.input(generate(n, [&] { return random.uniform(least, most); }));
        };
        const int64_t n = shape.size();
        const GptqTile tile{inputs,
                            outputs,
                            shape.stride,
                            between(n, -2, 2),
                            between(n, -2, 2),
                            between(n, 0.1f, 0.3f),
                            trial.input(std::vector<float>(n, -8)),
                            trial.input(std::vector<float>(n, 7)),
                            between(inputs * inputs, -0.1f, 0.1f),
                            trial.output<float>(shape),
                            trial.output<float>(shape)};
        trial.call(trial.table.round_in_turn, tile);
        for (int64_t i = 0; i < inputs; ++i) {
          for (int64_t at = i * shape.stride, c = 0; c < outputs; ++c, ++at) {
            float target = tile.targets[at];
            for (int64_t j = 0; j < i; ++j) {
              target += tile.errors[j * shape.stride + c] * tile.feedback[i * inputs + j];
            }
            const float steps = std::clamp(std::nearbyint(target / tile.step[at]), -8.0f, 7.0f);
            trial.expect(tile.steps[at] == steps, "is not the nearest step");
            trial.expect(tile.errors[at] == tile.weight[at] - steps * tile.step[at],
                         "has another error");
          }
        }
      });
    }
  }
}

}  // namespace fxq::tests
