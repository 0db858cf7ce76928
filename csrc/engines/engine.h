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

// Weights as [output][tap][input of its group].
struct Weights {
  const int8_t* data;
  int64_t outputs;
  int64_t taps;
  int64_t group_inputs;
  int64_t groups;

  int64_t depth() const { return taps * group_inputs; }
  bool is_depthwise() const { return group_inputs == 1 && outputs == groups; }
};

// Where finished tiles of sum(x * w) go.
struct Sink {
  kernels::Epilogue epilogue;  // describes the whole output; the tile's own fields are unset
  int32_t* raw = nullptr;      // if set, takes the sums in place of the epilogue

  void write(const int32_t* acc, int64_t acc_stride, int64_t first_pixel, int64_t pixels,
             int64_t first_output, int64_t outputs) const;
};

struct Call {
  kernels::Windows windows;
  const uint8_t* image;
  uint8_t zero_point;  // also the value of padding
  Sink sink;

  int64_t pixels() const {
    const auto& [z, y, x] = windows.axes;
    return windows.batch * z.output * y.output * x.output;
  }
};

// Weights packed for one engine. `run` is safe to call from several threads.
class Conv {
 public:
  virtual ~Conv() = default;
  virtual void run(const Call& call) const = 0;
};

struct Engine {
  const char* name;
  std::unique_ptr<Conv> (*pack)(const Weights& weights);
};

// The engines that this build and CPU can run, best first.
std::span<const Engine> usable();

// The empty name means the best. Null if there is no such usable engine.
const Engine* find(std::string_view name);

}  // namespace fxq::engines
