#include <cmath>

#include "suite.h"

namespace fxq::tests {
namespace {

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

struct Step {
  const float *driven, *own;
  std::vector<float> state;
  int64_t n;

  Step(Trial& trial, Random& random, int64_t n, int gates, Mix mix)
      : driven(trial.input(random.floats(gates * n, mix))),
        own(trial.input(generate(gates * n, [&] { return random.uniform(-3, 3); }))),
        state(generate(n, [&] { return random.uniform(-1, 1); })),
        n(n) {}

  double gate(int number, int64_t i) const { return driven[number * n + i] + own[number * n + i]; }
};

void expect_near(Trial& trial, float got, double want) {
  const bool agree = std::isnan(want) ? std::isnan(got) : std::abs(got - want) < 1e-5;
  trial.expect(agree, "differs from the formula");
}

}  // namespace

void test_gates(Suite& suite) {
  for (const Mix mix : kMixes) {
    for (const int64_t n : kLengths) {
      suite.check("lstm gates", {mix, n}, [&](Trial& trial, Random& random) {
        const Step s(trial, random, n, 4, mix);
        float *cell = trial.output_from(s.state), *y = trial.output<float>(n);
        trial.call(trial.table.lstm_gates, s.driven, s.own, n, cell, y);
        for (int64_t i = 0; i < n; ++i) {
          const double c =
              sigmoid(s.gate(1, i)) * s.state[i] + sigmoid(s.gate(0, i)) * std::tanh(s.gate(2, i));
          expect_near(trial, cell[i], c);
          expect_near(trial, y[i], sigmoid(s.gate(3, i)) * std::tanh(c));
        }
      });
      suite.check("gru gates", {mix, n}, [&](Trial& trial, Random& random) {
        const Step s(trial, random, n, 3, mix);
        float* h = trial.output_from(s.state);
        trial.call(trial.table.gru_gates, s.driven, s.own, n, h);
        for (int64_t i = 0; i < n; ++i) {
          const double fresh =
              std::tanh(s.driven[2 * n + i] + sigmoid(s.gate(0, i)) * s.own[2 * n + i]);
          const double keep = sigmoid(s.gate(1, i));
          expect_near(trial, h[i], (1 - keep) * fresh + keep * s.state[i]);
        }
      });
    }
  }
}

}  // namespace fxq::tests
