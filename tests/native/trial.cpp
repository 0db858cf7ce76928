#include "trial.h"

#include <sys/mman.h>

#include <bit>
#include <cmath>
#include <cstring>
#include <sstream>
#include <stdexcept>

namespace fxq::tests {
namespace {

constexpr std::size_t kInputBytes = 1 << 20;
constexpr std::size_t kFenceBytes = 1 << 16;  // a whole number of pages on any system
constexpr int64_t kMargin = 128;
constexpr uint8_t kUntouched = 0xa5;

// The end of the memory for a trial's nth input. It is kept, because mapping is slow under qemu.
uint8_t* fence(std::size_t n) {
  static std::vector<uint8_t*> fences;
  while (fences.size() <= n) {
    void* start =
        mmap(nullptr, kInputBytes + kFenceBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED || mprotect(start, kInputBytes, PROT_READ | PROT_WRITE) != 0) {
      throw std::runtime_error("cannot map memory for an input");
    }
    fences.push_back(static_cast<uint8_t*>(start) + kInputBytes);
  }
  return fences[n];
}

bool is_untouched(const uint8_t* from, int64_t bytes) {
  return std::all_of(from, from + bytes, [](uint8_t byte) { return byte == kUntouched; });
}

bool is_nan(uint64_t bits) { return std::isnan(std::bit_cast<float>(uint32_t(bits))); }

}  // namespace

const void* Trial::fenced_copy(const void* data, std::size_t bytes) {
  if (bytes > kInputBytes) throw std::length_error("an input is larger than kInputBytes");
  uint8_t* copy = fence(inputs_++) - bytes;
  std::copy_n(static_cast<const uint8_t*>(data), bytes, copy);
  return copy;
}

void* Trial::add_output(Shape shape, int64_t element_size, bool is_float) {
  const int64_t bytes = shape.size() * element_size + 2 * kMargin;
  outputs_.push_back({shape, element_size, is_float, std::vector<uint8_t>(bytes, kUntouched)});
  return outputs_.back().memory.data() + kMargin;
}

bool Trial::Output::is_fenced_in() const {
  const uint8_t* data = memory.data() + kMargin;
  for (int64_t row = 0; row + 1 < shape.rows; ++row) {
    const uint8_t* gap = data + (row * shape.stride + shape.columns) * element_size;
    if (!is_untouched(gap, (shape.stride - shape.columns) * element_size)) return false;
  }
  return is_untouched(memory.data(), kMargin) &&
         is_untouched(data + shape.size() * element_size, kMargin);
}

std::string Trial::Output::difference(const Output& reference) const {
  if (memory == reference.memory) return {};
  for (int64_t i = 0; i < shape.size(); ++i) {
    uint64_t got = 0, wanted = 0;
    std::memcpy(&got, &memory[kMargin + i * element_size], element_size);
    std::memcpy(&wanted, &reference.memory[kMargin + i * element_size], element_size);
    if (got == wanted || (is_float && is_nan(got) && is_nan(wanted))) continue;
    std::ostringstream text;
    text << "has 0x" << std::hex << got << " for 0x" << wanted << " at element " << std::dec << i;
    return text.str();
  }
  return {};
}

std::string Trial::fault(const Trial& reference) const {
  if (!complaint_.empty()) return complaint_;
  if (outputs_.size() != reference.outputs_.size()) return "recorded another number of outputs";
  for (std::size_t i = 0; i < outputs_.size(); ++i) {
    const std::string wrong = outputs_[i].is_fenced_in()
                                  ? outputs_[i].difference(reference.outputs_[i])
                                  : "was written out of bounds";
    if (!wrong.empty()) return "output " + std::to_string(i) + " " + wrong;
  }
  return {};
}

}  // namespace fxq::tests
