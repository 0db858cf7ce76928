// int8 conv and linear behind one interface. A linear layer is a conv with a kernel of one.
//
// Arguments have been checked by the time they get here. Images are channels-last.
#pragma once

#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "kernels/kernels.h"

namespace fxq::engines {

struct Shape {
  int64_t outputs;
  int64_t group_inputs;
  int64_t groups;
  int64_t kernel[3] = {1, 1, 1};

  int64_t taps() const { return kernel[0] * kernel[1] * kernel[2]; }
  int64_t depth() const { return taps() * group_inputs; }
  bool is_depthwise() const { return group_inputs == 1 && outputs == groups; }
};

struct Weights : Shape {
  const int8_t* data;  // [output][tap][input of its group]
};

// The epilogue of one tile of a whole output.
inline kernels::Epilogue part_of(kernels::Epilogue e, int64_t first_row, int64_t rows,
                                 int64_t first_column, int64_t columns) {
  const auto advance = [](int64_t by, auto*&... pointers) {
    ((pointers = pointers ? pointers + by : nullptr), ...);
  };
  advance(first_column, e.offset, e.multiplier, e.float_bias, e.inverse_scale, e.zero_point);
  advance(first_row, e.token_qparams);
  advance(first_row * e.stride + first_column, e.residual.data, e.float_residual, e.sums, e.bytes,
          e.floats);
  e.rows = rows;
  e.columns = columns;
  return e;
}

struct Call {
  kernels::Windows windows;
  const uint8_t* image;
  uint8_t zero_point;  // also the value of padding
  kernels::Epilogue output;
  // In place of `zero_point`, for each channel. Only where each group has one input.
  const uint8_t* zero_points = nullptr;

  int64_t pixels() const {
    const auto& [z, y, x] = windows.axes;
    return windows.batch * z.output * y.output * x.output;
  }
};

// Weights packed for one method. `run` is safe to call from several threads.
class Conv {
 public:
  virtual ~Conv() = default;
  virtual const char* method() const = 0;
  virtual void run(const Call& call) const = 0;
};

using Method = std::unique_ptr<Conv> (*)(const Weights& weights);

struct Engine {
  const char* name;
  // The fastest way for this call on this CPU. All give the same sums.
  Method (*choose)(const Shape& shape, const kernels::Windows& windows);
};

// The engines that this build and CPU can run, best first.
std::span<const Engine> usable();

// Whether it hands even a wide dense layer to fxq's own kernels, as they are the faster here.
bool uses_own_kernels(const Engine& engine);

// The empty name means the best. Null if there is no such usable engine.
const Engine* find(std::string_view name);

}  // namespace fxq::engines
