// A layer's weights as matrices, each for some neighbouring outputs.
#pragma once

#include "engines/engine.h"

namespace fxq::engines {

struct Columns {
  int64_t first;
  int64_t count;
};

// Whole vectors of `lanes`, at most `vectors` to a panel, and as evenly as they go.
std::vector<Columns> panels_of(int64_t outputs, int64_t lanes, int64_t vectors);

struct Block {
  int64_t first_input;
  Columns columns;
};

// Groups narrower than a vector are joined into one block-diagonal matrix, to fill it.
struct Blocks {
  Blocks(const Weights& weights, int64_t lanes, int64_t vectors);

  // One output's weights as [tap][inputs], in memory that was zero.
  void copy_column(const Weights& weights, const Block& block, int64_t column, int8_t* to) const;

  int64_t inputs;  // channels that one block reads
  std::vector<Block> all;
};

}  // namespace fxq::engines
