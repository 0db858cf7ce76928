#include <cmath>

#include "suite.h"

namespace fxq::tests {
namespace {

float multiplier(Random& random, bool extreme, float typical) {
  return extreme ? random.extreme_multiplier() : random.multiplier(typical);
}

void test_quantize(Suite& suite, int64_t n, bool extreme) {
  for (const FloatType type : kTypes) {
    for (const Mix mix : kMixes) {
      suite.check("quantize", {type, mix, n, extreme}, [&](Trial& trial, Random& random) {
        const uint8_t* x = trial.input(random.encoded(type, n, mix));
        const float inverse_scale = multiplier(random, extreme, 1);
        trial.call(trial.table.of[type].quantize, x, n, inverse_scale, random.target(),
                   trial.output<uint8_t>(n));
      });
    }
  }
}

void test_scale(Suite& suite, int64_t n) {
  for (const FloatType type : kTypes) {
    for (const Mix mix : kMixes) {
      suite.check("scale", {type, mix, n}, [&](Trial& trial, Random& random) {
        const uint8_t* x = trial.input(random.encoded(type, n, mix));
        const float* factors = trial.input(random.floats(n, mix));
        trial.call(trial.table.of[type].scale, x, n, factors, trial.output<float>(n));
      });
    }
  }
}

void test_quantize_normalized(Suite& suite, int64_t columns) {
  for (const FloatType type : kTypes) {
    for (const Mix mix : kMixes) {
      suite.check("quantize normalized", {type, mix, columns}, [&](Trial& trial, Random& random) {
        const Shape out{random.between(1, 3), columns, columns + random.pick({0, 5})};
        const auto gain = generate(columns, [&] { return random.uniform(-2, 2); });
        Range range;
        trial.call(
            trial.table.of[type].quantize_normalized,
            {trial.input(random.encoded(type, out.rows * columns, mix)), out.rows, columns,
             trial.input(gain), trial.input(random.floats(columns, mix)), random.multiplier(0.5f),
             random.target(), trial.output<uint8_t>(out), out.stride},
            range);
        // Adding zero makes both zeros one.
        trial.output_from(std::vector{range.min + 0.0f, range.max + 0.0f, float(range.skipped)});
      });
      suite.check("quantize columns", {type, mix, columns}, [&](Trial& trial, Random& random) {
        const int64_t rows = random.between(1, 3);
        trial.call(trial.table.of[type].quantize_columns,
                   {trial.input(random.encoded(type, rows * columns, mix)),
                    rows,
                    columns,
                    trial.input(generate(columns, [&] { return random.multiplier(0.5f); })),
                    trial.input(generate(columns, [&] { return float(random.byte()); })),
                    {0, random.between(0, 3), random.between(127, 255)},
                    trial.output<uint8_t>(rows * columns)});
      });
    }
  }
}

void test_quantize_every_pattern(Suite& suite, FloatType type) {
  for (const int exponent : {-120, -9, 0, 7, 20, 127}) {
    suite.check("quantize every pattern", {type, exponent}, [&](Trial& trial, Random&) {
      const auto x = all_16_bit_patterns();
      trial.call(trial.table.of[type].quantize, trial.input(x), x.size(),
                 std::ldexp(1.0f, exponent), {127, 0, 255}, trial.output<uint8_t>(x.size()));
    });
  }
}

void test_dequantize(Suite& suite, int64_t n, bool extreme) {
  suite.check("dequantize", {n, extreme}, [&](Trial& trial, Random& random) {
    const Operand x{trial.input(random.bytes(n)), random.byte(), multiplier(random, extreme, 1)};
    trial.call(trial.table.dequantize, x, n, trial.output<float>(n));
  });
}

// `typical` is a multiplier that keeps most results off the ends of the grid.
void test_binary(Suite& suite, const std::string& name, decltype(&Kernels::add) entry,
                 float typical) {
  const auto run = [&](Trial& trial, Random& random, const std::vector<uint8_t>& left,
                       const std::vector<uint8_t>& right, bool extreme) {
    const Operand a{trial.input(left), random.byte(), multiplier(random, extreme, typical)};
    const Operand b{trial.input(right), random.byte(), multiplier(random, extreme, typical)};
    trial.call(trial.table.*entry, a, b, left.size(), random.target(),
               trial.output<uint8_t>(left.size()));
  };
  for (const int64_t n : kLengths) {
    for (const bool extreme : {false, true}) {
      suite.check(name, {n, extreme}, [&](Trial& trial, Random& random) {
        const auto left = random.bytes(n), right = random.bytes(n);
        run(trial, random, left, right, extreme);
      });
    }
  }
  std::vector<uint8_t> low, high;
  for (const uint16_t pair : all_16_bit_patterns()) {
    low.push_back(pair & 0xff);
    high.push_back(pair >> 8);
  }
  for (int draw = 0; draw < 16; ++draw) {
    suite.check(name + " every pair", {draw},
                [&](Trial& trial, Random& random) { run(trial, random, low, high, draw >= 12); });
  }
}

void test_gate(Suite& suite, int64_t n, bool extreme) {
  for (const int function : {0, 1, 2}) {
    suite.check("gate", {n, function, extreme}, [&](Trial& trial, Random& random) {
      const auto floats = [&](auto draw) {
        return trial.input(generate(n, [&] { return float(draw()); }));
      };
      const float* zero_points = floats([&] { return random.byte(); });
      const float* gates = floats([&] { return (random.byte() - 128) / 20.0f; });
      const float* ratios = floats([&] { return multiplier(random, extreme, 1); });
      trial.call(trial.table.gate,
                 Gating{trial.input(random.bytes(3 * n)), 3, n, zero_points, gates, ratios,
                        GateFunction(function), trial.output<float>(n), random.target(),
                        trial.output<uint8_t>(3 * n)});
    });
  }
}

void test_lookup(Suite& suite, int64_t n) {
  suite.check("lookup", {n}, [&](Trial& trial, Random& random) {
    // An odd step visits every entry of the table.
    uint8_t next = random.byte();
    const auto x = generate(n, [&] { return next += 37; });
    const auto table = random.bytes(256);
    uint8_t* y = trial.output<uint8_t>(n);
    trial.call(trial.table.lookup, trial.input(x), n, trial.input(table), y);
    for (int64_t i = 0; i < n; ++i) trial.expect(y[i] == table[x[i]], "differs from table[x]");
  });
}

void test_length(Suite& suite, int64_t n) {
  for (const bool extreme : {false, true}) {
    test_quantize(suite, n, extreme);
    test_dequantize(suite, n, extreme);
    test_gate(suite, n, extreme);
  }
  test_scale(suite, n);
  if (n > 0) test_quantize_normalized(suite, n);
  test_lookup(suite, n);
}

}  // namespace

void test_elementwise(Suite& suite) {
  test_length(suite, 0);
  for (const int64_t n : kLengths) test_length(suite, n);
  test_quantize_every_pattern(suite, kBFloat16);
  test_quantize_every_pattern(suite, kFloat16);
  test_binary(suite, "add", &Kernels::add, 0.5f);
  test_binary(suite, "multiply", &Kernels::multiply, 1 / 128.0f);
}

}  // namespace fxq::tests
