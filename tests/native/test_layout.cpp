#include "suite.h"

namespace fxq::tests {
namespace {

Axis draw_axis(Random& random) {
  Axis axis;
  axis.kernel = random.between(1, 3);
  axis.stride = random.between(1, 2);
  axis.dilation = random.pick({1, 1, 2});
  axis.pad = random.between(0, 2);
  const int64_t span = (axis.kernel - 1) * axis.dilation + 1;
  axis.input = std::max<int64_t>(1, span - 2 * axis.pad) + random.between(0, 3);
  axis.output = (axis.input + 2 * axis.pad - span) / axis.stride + 1;
  return axis;
}

// One byte of the matrix, worked out from its position alone.
uint8_t gathered(const Windows& windows, const Gather& gather, int64_t pixel, int64_t column) {
  int64_t tap = column / gather.channels, at = column % gather.channels, stride = windows.channels;
  for (int i = 2; i >= 0; --i) {
    const Axis& axis = windows.axes[i];
    const int64_t position =
        pixel % axis.output * axis.stride - axis.pad + tap % axis.kernel * axis.dilation;
    if (position < 0 || position >= axis.input) {
      return gather.channel_padding ? gather.channel_padding[column % gather.channels]
                                    : gather.padding;
    }
    at += position * stride;
    stride *= axis.input;
    pixel /= axis.output;
    tap /= axis.kernel;
  }
  return gather.image[pixel * stride + at];
}

void test_gather(Suite& suite, int rank, int64_t channels, int groups, int draw) {
  suite.check("gather", {rank, channels, groups, draw}, [&](Trial& trial, Random& random) {
    Windows windows{.batch = 2, .channels = groups * channels, .axes = {}};
    int64_t image_bytes = windows.batch * windows.channels;
    int64_t outputs = windows.batch, columns = channels;
    for (int i = 3 - rank; i < 3; ++i) {
      const Axis& axis = windows.axes[i] = draw_axis(random);
      image_bytes *= axis.input;
      outputs *= axis.output;
      columns *= axis.kernel;
    }
    const int64_t pixels = random.between(1, std::min<int64_t>(outputs, 20));
    const int64_t first = random.one_in(2) ? outputs - pixels : random.between(0, outputs - pixels);
    const Shape out{pixels, columns, columns + random.pick({0, 3})};
    const Gather gather{
        .image = trial.input(random.bytes(image_bytes)) + (groups - 1) * channels,
        .channels = channels,
        .padding = random.byte(),
        .first_pixel = first,
        .pixels = pixels,
        .rows = trial.output<uint8_t>(out),
        .row_stride = out.stride,
        .channel_padding = draw % 2 ? trial.input(random.bytes(channels)) : nullptr};
    trial.call(trial.table.gather, windows, gather);

    for (int64_t row = 0; row < pixels; ++row) {
      for (int64_t c = 0; c < columns; ++c) {
        trial.expect(gather.rows[row * out.stride + c] == gathered(windows, gather, first + row, c),
                     "differs from the plain loop");
      }
    }
  });
}

// Floats are held as integers, because a transpose has to keep even the payload of a NaN.
template <typename T>
void test_transpose(Suite& suite, decltype(&Kernels::transpose_bytes) entry, int64_t rows,
                    int64_t columns, int64_t gap) {
  suite.check("transpose", {sizeof(T), rows, columns, gap}, [&](Trial& trial, Random& random) {
    const Shape in{rows, columns, columns + gap}, out{columns, rows, rows + gap};
    const T* from = trial.input(generate(in.size(), [&] { return T(random.bits()); }));
    T* to = trial.output<T>(out);
    trial.call(trial.table.*entry, {from, in.stride, to, out.stride, rows, columns});

    for (int64_t r = 0; r < rows; ++r) {
      for (int64_t c = 0; c < columns; ++c) {
        trial.expect(to[c * out.stride + r] == from[r * in.stride + c], "is not the transpose");
      }
    }
  });
}

}  // namespace

void test_layout(Suite& suite) {
  for (const int rank : {1, 2, 3}) {
    for (const int64_t channels : {1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65}) {
      for (const int groups : {1, 2}) {
        for (int draw = 0; draw < 4; ++draw) test_gather(suite, rank, channels, groups, draw);
      }
    }
  }
  for (const int64_t rows : {1, 3, 4, 5, 15, 16, 17, 32, 33}) {
    for (const int64_t columns : kLengths) {
      for (const int64_t gap : {0, 3}) {
        test_transpose<uint8_t>(suite, &Kernels::transpose_bytes, rows, columns, gap);
        test_transpose<uint32_t>(suite, &Kernels::transpose_floats, rows, columns, gap);
      }
    }
  }
}

}  // namespace fxq::tests
