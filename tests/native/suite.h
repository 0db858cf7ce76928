// Runs each case on every table that this CPU supports, and keeps the score.
#pragma once

#include <functional>
#include <initializer_list>
#include <string>
#include <string_view>

#include "trial.h"
#include "values.h"

namespace fxq::tests {

// Below, at and above each vector width (4 to 32), and the histogram's block of 256.
inline constexpr int64_t kLengths[] = {1,  2,  3,  4,  5,  6,  7,  8,   9,   15,  16,  17,
                                       31, 32, 33, 47, 63, 64, 65, 255, 256, 257, 1000};

class Suite {
 public:
  using Case = std::function<void(Trial&, Random&)>;

  Suite();

  // Counts one result per table, the portable one included: it too can write out of bounds or miss
  // an expectation. The name and `parameters` are the seed, so every table gets the same values,
  // and adding a case changes no other.
  void check(std::string name, std::initializer_list<int64_t> parameters, const Case& run);

  // Fails unless every entry of the named table has been called.
  void require_covered(std::string_view instruction_set);

  // Prints the totals, and returns whether everything passed.
  bool report() const;

 private:
  void count(std::string_view instruction_set, std::string_view name, std::string_view fault);

  Entries called_;
  int passed_ = 0;
  int failed_ = 0;
};

void test_elementwise(Suite& suite);
void test_epilogue(Suite& suite);
void test_fake_quantize(Suite& suite);
void test_fused(Suite& suite);
void test_gates(Suite& suite);
void test_gptq(Suite& suite);
void test_layout(Suite& suite);
void test_multiply(Suite& suite);
void test_observe(Suite& suite);
void test_pool(Suite& suite);
void test_slide(Suite& suite);
void test_weight_only(Suite& suite);

}  // namespace fxq::tests
