// A series of op calls that runs with no Python between them. fxq/executor writes them.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <optional>
#include <string>
#include <vector>

namespace fxq::ops {

// Values have numbers, which start with the inputs. Constant i has the number ~i.
struct Step {
  std::string op, overload;  // an op with no namespace is one of the program's own
  std::vector<int> arguments, results;
};

enum class Outcome {
  kDone,
  kUnlike,    // a check failed before any op had run
  kDiverged,  // one failed later
  kRaised,
};

// It holds no tensor but its constants, and threads may share it.
class Program {
 public:
  // `undoing` has, for each step that writes to an input, its index and a step that reverses it.
  // If it writes to one or returns a view of one, it must keep autograd's count of writes.
  Program(int values, std::vector<c10::IValue> constants, const std::vector<Step>& steps,
          const std::vector<std::pair<size_t, Step>>& undoing, const std::vector<int>& results,
          bool counts_writes);

  int size() const { return size_; }

  // `values` has `size()` items. Unless this finishes, the inputs are left as they were.
  Outcome run(c10::IValue* values) const;

 private:
  class Arguments;
  using Builtin = bool (*)(const Arguments& arguments, c10::IValue& result);

  struct Call {
    explicit Call(const Step& step);

    Builtin builtin = nullptr;
    std::optional<c10::OperatorHandle> op;
    c10::SmallVector<int, 4> arguments, results, last_uses;
  };

  static Builtin builtin_named(const std::string& name);
  bool run(const Call& call, c10::IValue* values, c10::Stack& stack) const;

  int size_;
  bool counts_writes_;
  std::vector<c10::IValue> constants_;
  std::vector<Call> calls_;
  std::vector<std::pair<size_t, Call>> undoing_;
  size_t first_op_;
};

}  // namespace fxq::ops
