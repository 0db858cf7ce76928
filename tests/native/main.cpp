// Compares every kernel of every instruction set that this CPU supports with the portable one.
//
//   test_kernels [INSTRUCTION_SET...]
//
// The arguments, if any, are exactly the sets that must run besides the portable one, best first.
// Without them, a dispatcher that found nothing would pass by comparing portable with itself.
#include <iostream>
#include <string_view>
#include <vector>

#include "kernels/dispatch.h"
#include "suite.h"

int main(int argc, char** argv) {
  using namespace fxq::tests;

  std::vector<std::string_view> found;
  std::cout << "instruction sets:";
  for (const Kernels* table : supported()) std::cout << ' ' << found.emplace_back(table->name);
  std::cout << std::endl;

  std::vector<std::string_view> expected(argv + 1, argv + argc);
  expected.push_back("portable");
  if (argc == 1) expected = found;

  Suite suite;
  suite.check("dispatch", {}, [&](Trial& trial, Random&) {
    trial.expect(found == expected, "the sets found are not those on the command line");
  });
  test_elementwise(suite);
  test_epilogue(suite);
  test_fake_quantize(suite);
  test_fused(suite);
  test_gates(suite);
  test_gptq(suite);
  test_layout(suite);
  test_multiply(suite);
  test_observe(suite);
  test_pool(suite);
  test_slide(suite);
  test_weight_only(suite);
  for (const std::string_view name : expected) suite.require_covered(name);
  return suite.report() ? 0 : 1;
}
