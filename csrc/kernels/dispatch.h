// Chooses a kernel table from what the CPU reports at run time.
#pragma once

#include <span>
#include <string_view>

#include "kernels/kernels.h"

namespace fxq::kernels {

// The tables that this CPU can run, best first. The last is the portable one.
std::span<const Kernels* const> supported();

const Kernels& active();

// Makes the named table active for the whole process. False if this CPU has no such table.
bool force(std::string_view name);

}  // namespace fxq::kernels
