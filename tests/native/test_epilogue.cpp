#include <limits>

#include "suite.h"

namespace fxq::tests {
namespace {

enum Residual { kNoResidual, kByteResidual, kFloatResidual };
enum Output { kBytes, kFloats, kFloatsOnRowGrids };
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
  e.floats = trial.output<float>(shape);
  e.float_bias = trial.input(random.floats(e.columns + kPanelColumns, mix_for(values)));
  e.float_min = random.pick({-kInfinity, 0.0f});
  e.float_max = random.pick({kInfinity, 6.0f});
  if (output == kFloatsOnRowGrids) {
    e.row_grids = trial.input(generate(
        e.rows, [&] { return RowGrid{draw_multiplier(random, values, 0.1f), random.byte()}; }));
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

}  // namespace

void test_epilogue(Suite& suite) {
  for (const Residual residual : {kNoResidual, kByteResidual, kFloatResidual}) {
    for (const Output output : {kBytes, kFloats, kFloatsOnRowGrids}) {
      for (const Values values : {kTypical, kWrappingSums, kExtremeFloats}) {
        test_variant(suite, residual, output, values);
      }
    }
  }
}

}  // namespace fxq::tests
