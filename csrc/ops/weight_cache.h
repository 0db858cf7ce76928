// Packed weights, kept outside the model so that a model holds nothing specific to an engine.
//
// An entry belongs to a weight's storage, and does not keep it alive. Any write to the storage
// drops it.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "engines/engine.h"
#include "ops/checks.h"

namespace fxq::ops {

struct Packed {
  std::unique_ptr<engines::Conv> conv;
  std::vector<int32_t> sums;  // of each output's weights
};

// `weight` is int8 [outputs, inputs / groups, kernel...], for a call with these windows.
// With `taps`, only those are packed: for each axis the first tap, the step to the next, which may
// be negative, and their count. An axis with none gives a kernel of one zero.
std::shared_ptr<const Packed> packed_for(const Check& check, const Tensor& weight,
                                         const kernels::Windows& windows, std::string_view engine,
                                         at::IntArrayRef taps = {});

// Drops what was packed from the storage at this address, which is only compared.
void forget_packed(uintptr_t storage);

// How the storage at this address is packed, oldest first.
std::vector<std::string> packed_methods(uintptr_t storage);

// How many live weights have a packed form.
int64_t packed_count();

}  // namespace fxq::ops
