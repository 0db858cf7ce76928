#include <limits>

#include "suite.h"

namespace fxq::tests {
namespace {

enum Residual { kNoResidual, kByteResidual, kFloatResidual };
enum Output { kBytes, kFloats, kFloatsPerToken, kBytesPerChannel };
enum Values {
  kTypical,
  kWrappingSums,  // any int32, most of which float32 has to round
  kExtremeFloats,
};

constexpr float kInfinity = std::numeric_limits<float>::infinity();

float draw_multiplier(Random& random, Values values, float typical) {
  const bool extreme = values == kExtremeFloats && random.one_in(2);
  return extreme ? random.extreme_multiplier() : random.multiplier(typical);
}

Mix mix_for(Values values) { return values == kExtremeFloats ? kWild : kTame; }

// Returns the sums.
const int32_t* set_terms(Epilogue& e, Trial& trial, Random& random, Values values, int64_t stride) {
  const bool wrapping = values == kWrappingSums;
  const auto sum = [&] { return wrapping ? int32_t(random.bits()) : random.between(-500, 500); };
  const auto multiplier = [&] {
    return draw_multiplier(random, values, wrapping ? 0x1p-24f : 0.125f);
  };
  e.offset = trial.input(generate(e.columns + kPanelColumns, sum));
  e.multiplier = trial.input(generate(e.columns + kPanelColumns, multiplier));
  return trial.input(generate(Shape{e.rows, e.columns, stride}.size() + kPanelColumns, sum));
}

void set_residual(Epilogue& e, Trial& trial, Random& random, Values values, Residual residual) {
  const int64_t size = Shape{e.rows, e.columns, e.stride}.size();
  e.residual = {nullptr, random.byte(), draw_multiplier(random, values, 0.5f)};
  if (residual == kByteResidual) e.residual.data = trial.input(random.bytes(size));
  if (residual == kFloatResidual) {
    e.float_residual = trial.input(random.floats(size, mix_for(values)));
  }
}

void set_output(Epilogue& e, Trial& trial, Random& random, Values values, Output output) {
  const Shape shape{e.rows, e.columns, e.stride};
  if (output == kBytes) {
    e.bytes = trial.output<uint8_t>(shape);
    e.target = random.target();
    return;
  }
  e.float_min = random.pick({-kInfinity, 0.0f});
  e.float_max = random.pick({kInfinity, 6.0f});
  if (output == kBytesPerChannel) {
    const int64_t room = e.columns + kPanelColumns;
    e.bytes = trial.output<uint8_t>(shape);
    e.target = {0, random.between(0, 3), random.between(127, 255)};
    e.curve = random.pick({kNoCurve, kSilu, kHardswish, kGelu});
    e.inverse_scale = trial.input(generate(room, [&] { return random.multiplier(8); }));
    e.zero_point = trial.input(generate(room, [&] { return float(random.byte()); }));
    return;
  }
  e.floats = trial.output<float>(shape);
  e.float_bias = trial.input(random.floats(e.columns + kPanelColumns, mix_for(values)));
  if (output == kFloatsPerToken) {
    e.curve = !e.residual.data && !e.float_residual && random.one_in(2) ? kGelu : kNoCurve;
    e.token_qparams = trial.input(generate(e.rows, [&] {
      return TokenQParams{draw_multiplier(random, values, 0.1f), random.byte()};
    }));
  }
}

void test_variant(Suite& suite, Residual residual, Output output, Values values) {
  for (const int64_t columns : kLengths) {
    for (const int64_t rows : {1, 5}) {
      suite.check("epilogue", {residual, output, values, rows, columns},
                  [&](Trial& trial, Random& random) {
                    Epilogue e{};
                    e.rows = rows;
                    e.columns = columns;
                    e.stride = columns + random.pick({0, 3});
                    const int64_t acc_stride = columns + random.pick({0, 7});
                    const int32_t* acc = set_terms(e, trial, random, values, acc_stride);
                    set_residual(e, trial, random, values, residual);
                    set_output(e, trial, random, values, output);
                    trial.call(trial.table.epilogue, e, acc, acc_stride);
                  });
    }
  }
}

// With `has_fault`, one column has a weight scale or a bias that cannot be used.
void test_terms(Suite& suite, int64_t columns, Output output, bool has_fault) {
  suite.check("terms", {columns, output, has_fault}, [&](Trial& trial, Random& random) {
    auto scales = generate(columns, [&] { return random.multiplier(0.01f); });
    const TokenQParams input{random.multiplier(0.1f), random.byte()};
    std::vector<float> bias;
    for (const float scale : scales) {
      const float most = random.pick({0.0f, 9.0f, 1e4f, 0x1p24f, kLargestBias / 2});
      bias.push_back(random.uniform(-1, 1) * most * input.scale * scale);
    }
    const auto sums = generate(columns, [&] { return int32_t(random.bits()); });
    const int64_t sound = has_fault ? random.between(0, int32_t(columns) - 1) : columns;
    const bool has_bias = !random.one_in(4);
    if (has_fault && has_bias && output == kBytes && random.one_in(2)) {
      bias[sound] = random.pick({1e20f, -kInfinity, kInfinity * 0});
    } else if (has_fault) {
      scales[sound] = random.pick({0.0f, -1.0f, kInfinity, kInfinity * 0});
    }
    std::vector<int32_t> offset(columns + kPanelColumns);
    std::vector<float> multiplier(offset.size()), float_bias(offset.size());
    const Terms terms{columns,
                      trial.input(scales),
                      trial.input(sums),
                      has_bias ? trial.input(bias) : nullptr,
                      input,
                      output == kBytes ? random.multiplier(0.1f) : 0,
                      offset.data(),
                      multiplier.data(),
                      float_bias.data()};
    trial.expect(trial.call(trial.table.terms, terms) == sound, "it names the wrong column");
    // What lies past the last column depends on the width of a vector.
    offset.resize(columns), multiplier.resize(columns), float_bias.resize(columns);
    trial.output_from(offset), trial.output_from(multiplier), trial.output_from(float_bias);
  });
}

void test_channel_terms(Suite& suite, int64_t columns, bool has_curve) {
  suite.check("channel terms", {columns, has_curve}, [&](Trial& trial, Random& random) {
    const auto scales = [&] {
      return trial.input(generate(columns, [&] { return random.multiplier(0.1f); }));
    };
    const auto qdata = [&] {
      return trial.input(generate(columns, [&] { return float(random.byte()); }));
    };
    std::vector<int32_t> offset(columns + kPanelColumns);
    std::vector<std::vector<float>> made(4, std::vector<float>(offset.size()));
    const Terms terms{columns,
                      scales(),
                      trial.input(generate(columns, [&] { return int32_t(random.bits()); })),
                      qdata(),
                      {1, 0},
                      1,
                      offset.data(),
                      made[0].data(),
                      made[1].data(),
                      {scales(), qdata()},
                      {scales(), qdata()},
                      made[2].data(),
                      made[3].data(),
                      has_curve};
    trial.expect(trial.call(trial.table.terms, terms) == columns, "it rejects a sound column");
    offset.resize(columns), trial.output_from(offset);
    for (auto& values : made) values.resize(columns), trial.output_from(values);
  });
}

}  // namespace

void test_epilogue(Suite& suite) {
  for (const Values values : {kTypical, kWrappingSums}) {
    test_variant(suite, kNoResidual, kBytesPerChannel, values);
  }
  for (const int64_t columns : kLengths) {
    for (const bool has_curve : {false, true}) test_channel_terms(suite, columns, has_curve);
    for (const Output output : {kBytes, kFloats}) {
      for (const bool has_fault : {false, true}) test_terms(suite, columns, output, has_fault);
    }
  }
  for (const Residual residual : {kNoResidual, kByteResidual, kFloatResidual}) {
    for (const Output output : {kBytes, kFloats, kFloatsPerToken}) {
      for (const Values values : {kTypical, kWrappingSums, kExtremeFloats}) {
        test_variant(suite, residual, output, values);
      }
    }
  }
}

}  // namespace fxq::tests
