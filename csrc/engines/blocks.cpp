#include "engines/blocks.h"

#include <algorithm>

#include "engines/sharing.h"

namespace fxq::engines {

std::vector<Columns> panels_of(int64_t outputs, int64_t lanes, int64_t vectors) {
  const Pieces pieces = pieces_of(divide_up(outputs, lanes), vectors);
  std::vector<Columns> panels;
  for (int64_t i = 0; i < pieces.count; ++i) {
    const int64_t first = pieces.first(i) * lanes;
    panels.push_back({first, std::min(pieces.size(i) * lanes, outputs - first)});
  }
  return panels;
}

Blocks::Blocks(const Weights& weights, int64_t lanes, int64_t vectors) {
  const int64_t group_outputs = weights.outputs / weights.groups;
  int64_t joined = std::max<int64_t>(1, lanes / group_outputs);
  while (weights.groups % joined != 0) --joined;
  inputs = joined * weights.group_inputs;
  const int64_t outputs = joined * group_outputs;
  const std::vector<Columns> panels = panels_of(outputs, lanes, vectors);
  for (int64_t group = 0; group < weights.groups / joined; ++group) {
    for (const auto [first, count] : panels) {
      all.push_back({group * inputs, {group * outputs + first, count}});
    }
  }
}

void Blocks::copy_column(const Weights& weights, const Block& block, int64_t column,
                         int8_t* to) const {
  const int64_t output = block.columns.first + column;
  const int64_t group = output / (weights.outputs / weights.groups);
  to += group * weights.group_inputs - block.first_input;
  for (int64_t tap = 0; tap < weights.taps(); ++tap) {
    std::copy_n(weights.data + output * weights.depth() + tap * weights.group_inputs,
                weights.group_inputs, to + tap * inputs);
  }
}

}  // namespace fxq::engines
