#include "ops/program.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <set>
#include <unordered_map>

#include "ops/checks.h"
#include "ops/locks.h"

namespace fxq::ops {
namespace {

constexpr Check check("run");

struct Call {
  explicit Call(const Step& step)
      : op(c10::Dispatcher::singleton().findSchemaOrThrow(step.op.c_str(), step.overload.c_str())),
        tensors(step.tensors.begin(), step.tensors.end()),
        tensor_lists(step.tensor_lists) {
    for (const c10::Argument& argument : op.schema().arguments()) {
      arguments.push_back(argument.default_value().value_or(c10::IValue()));
    }
    for (const auto& [position, constant] : step.constants) {
      const auto boxed = [](const auto& value) { return c10::IValue(value); };
      arguments.at(position) = constant ? std::visit(boxed, *constant) : c10::IValue();
    }
  }

  std::vector<size_t> reads() const {
    std::vector<size_t> all;
    for (const auto& [_, number] : tensors) all.push_back(number);
    for (const auto& [_, numbers] : tensor_lists)
      all.insert(all.end(), numbers.begin(), numbers.end());
    return all;
  }

  Tensor operator()(const std::vector<Tensor>& values, c10::Stack& stack) const {
    stack = arguments;
    for (const auto& [position, number] : tensors) stack.at(position) = values.at(number);
    for (const auto& [position, numbers] : tensor_lists) {
      c10::List<Tensor> list;
      for (const size_t number : numbers) list.push_back(values.at(number));
      stack.at(position) = std::move(list);
    }
    op.callBoxed(stack);
    return std::move(stack.at(0)).toTensor();
  }

  c10::OperatorHandle op;
  c10::Stack arguments;
  std::vector<std::pair<size_t, size_t>> tensors;
  std::map<size_t, std::vector<size_t>> tensor_lists;
  std::vector<size_t> last_reads;
};

struct Calls {
  size_t given;
  std::vector<Call> all;
  std::vector<size_t> results;
};

struct Registry {
  std::unordered_map<int64_t, std::shared_ptr<const Calls>> programs;
  int64_t next_id = 0;
};

// Never destroyed: models may outlive static objects.
Registry& registry() {
  static Registry* const instance = new Registry;
  return *instance;
}

std::shared_ptr<const Calls> find(int64_t id) {
  const std::lock_guard lock(mutex_of(Lock::kPrograms));
  const auto found = registry().programs.find(id);
  check.that(found != registry().programs.end(), "there is no program ", id);
  return found->second;
}

std::vector<Tensor> run(int64_t id, at::TensorList given) {
  const std::shared_ptr<const Calls> calls = find(id);
  check.that(given.size() == calls->given, "it takes ", calls->given, " tensors, not ",
             given.size());
  std::vector<Tensor> values = given.vec(), results;
  c10::Stack stack;
  for (const Call& call : calls->all) {
    values.push_back(call(values, stack));
    for (const size_t number : call.last_reads) values.at(number).reset();
  }
  for (const size_t number : calls->results) results.push_back(values.at(number));
  return results;
}

}  // namespace

Program::Program(size_t given, const std::vector<Step>& steps, std::vector<size_t> results) {
  std::vector<Call> all(steps.begin(), steps.end());
  std::set<size_t> needed(results.begin(), results.end());
  for (auto call = all.rbegin(); call != all.rend(); ++call) {
    for (const size_t number : call->reads()) {
      if (number >= given && needed.insert(number).second) call->last_reads.push_back(number);
    }
  }
  const std::lock_guard lock(mutex_of(Lock::kPrograms));
  id_ = registry().next_id++;
  registry().programs[id_] =
      std::make_shared<Calls>(Calls{given, std::move(all), std::move(results)});
}

Program::~Program() {
  const std::lock_guard lock(mutex_of(Lock::kPrograms));
  registry().programs.erase(id_);
}

TORCH_LIBRARY(fxq_private, library) { library.def("run(int id, Tensor[] given) -> Tensor[]", run); }

}  // namespace fxq::ops
