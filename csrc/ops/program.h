// A series of op calls that one call from Python runs. runtime/executor.py writes them.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace fxq::ops {

// Tensors have numbers: first those that a run is given, and then the result of each step.
struct Step {
  using Constant = std::optional<std::variant<bool, int64_t, std::string, std::vector<int64_t>>>;

  std::string op, overload;
  // By position. Arguments that are in none of these have their defaults.
  std::map<size_t, Constant> constants;
  std::map<size_t, size_t> tensors;
  std::map<size_t, std::vector<size_t>> tensor_lists;
};

// While it lives, torch.ops.fxq_private.run(id, tensors) runs it. It holds no tensor itself.
class Program {
 public:
  Program(size_t given, const std::vector<Step>& steps, std::vector<size_t> results);
  Program(const Program&) = delete;
  ~Program();

  int64_t id() const { return id_; }

 private:
  int64_t id_;
};

}  // namespace fxq::ops
