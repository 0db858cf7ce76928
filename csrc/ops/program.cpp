#include "ops/program.h"

#include <ATen/record_function.h>

#include <cmath>
#include <map>
#include <set>

namespace fxq::ops {

using c10::IValue;

class Program::Arguments {
 public:
  Arguments(c10::ArrayRef<int> numbers, const IValue* constants, const IValue* values)
      : numbers_(numbers), constants_(constants), values_(values) {}

  size_t size() const { return numbers_.size(); }
  const IValue& operator[](size_t i) const {
    return numbers_[i] < 0 ? constants_[~numbers_[i]] : values_[numbers_[i]];
  }

  bool are_whole() const { return (*this)[0].isInt() && (*this)[1].isInt(); }
  int64_t whole(size_t i) const { return (*this)[i].toInt(); }
  double real(size_t i) const { return (*this)[i].isInt() ? whole(i) : (*this)[i].toDouble(); }
  const at::Tensor& tensor() const { return (*this)[0].toTensor(); }

  template <typename Item>
  IValue list() const {
    c10::List<Item> items;
    items.reserve(size());
    for (size_t i = 0; i < size(); ++i) items.push_back((*this)[i].to<Item>());
    return items;
  }

 private:
  c10::ArrayRef<int> numbers_;
  const IValue *constants_, *values_;
};

namespace {

// Up to here a double holds every integer, so arithmetic in doubles is Python's.
constexpr double kLargestWhole = 0x1p52;

bool set(IValue& result, IValue value) { return result = std::move(value), true; }

bool set_number(IValue& result, double value, bool is_whole) {
  return std::abs(value) < kLargestWhole && set(result, is_whole ? IValue(int64_t(value)) : value);
}

int64_t floor_mod(int64_t a, int64_t b) { return (a % b + b) % b; }

}  // namespace

// Each returns false where the recorded path through the Python code no longer holds.
Program::Builtin Program::builtin_named(const std::string& name) {
#define FXQ_BUILTIN(name, ...)                                                       \
  {                                                                                  \
    name, [](const Arguments& a, [[maybe_unused]] IValue& y) { return __VA_ARGS__; } \
  }
  static const std::map<std::string, Builtin> all = {
      FXQ_BUILTIN("eq", a.real(0) == a.real(1)),
      FXQ_BUILTIN("ne", a.real(0) != a.real(1)),
      FXQ_BUILTIN("lt", a.real(0) < a.real(1)),
      FXQ_BUILTIN("le", a.real(0) <= a.real(1)),
      FXQ_BUILTIN("add", set_number(y, a.real(0) + a.real(1), a.are_whole())),
      FXQ_BUILTIN("sub", set_number(y, a.real(0) - a.real(1), a.are_whole())),
      FXQ_BUILTIN("mul", set_number(y, a.real(0) * a.real(1), a.are_whole())),
      FXQ_BUILTIN("truediv", set_number(y, a.real(0) / a.real(1), false)),
      FXQ_BUILTIN("mod", a.whole(1) && set(y, floor_mod(a.whole(0), a.whole(1)))),
      FXQ_BUILTIN(
          "floordiv",
          a.whole(1) && set(y, (a.whole(0) - floor_mod(a.whole(0), a.whole(1))) / a.whole(1))),
      FXQ_BUILTIN("trunc", set_number(y, std::trunc(a.real(0)), true)),
      FXQ_BUILTIN("floor", set_number(y, std::floor(a.real(0)), true)),
      FXQ_BUILTIN("size", set(y, a.tensor().size(a.whole(1)))),
      FXQ_BUILTIN("stride", set(y, a.tensor().stride(a.whole(1)))),
      FXQ_BUILTIN("numel", set(y, a.tensor().numel())),
      FXQ_BUILTIN("dim", set(y, a.tensor().dim())),
      FXQ_BUILTIN("is_contiguous",
                  set(y, int64_t{a.tensor().is_contiguous(a[1].toMemoryFormat())})),
      FXQ_BUILTIN("is_nonzero", set(y, int64_t{a.tensor().is_nonzero()})),
      FXQ_BUILTIN("len", set(y, std::ssize(a[0].toListRef()) + int64_t{0})),
      FXQ_BUILTIN("item", set(y, a[0].toListRef().at(a.whole(1)))),
      FXQ_BUILTIN("ints", set(y, a.list<int64_t>())),
      FXQ_BUILTIN("floats", set(y, a.list<double>())),
      FXQ_BUILTIN("tensors", set(y, a.list<at::Tensor>())),
      FXQ_BUILTIN("optional_tensors", set(y, a.list<std::optional<at::Tensor>>())),
  };
#undef FXQ_BUILTIN
  return all.at(name);
}

Program::Call::Call(const Step& step)
    : arguments(step.arguments.begin(), step.arguments.end()),
      results(step.results.begin(), step.results.end()) {
  if (step.op.find("::") == std::string::npos) {
    builtin = builtin_named(step.op);
  } else {
    op = c10::Dispatcher::singleton().findSchemaOrThrow(step.op.c_str(), step.overload.c_str());
  }
}

Program::Program(int values, std::vector<IValue> constants, const std::vector<Step>& steps,
                 const std::vector<std::pair<size_t, Step>>& undoing,
                 const std::vector<int>& results, bool counts_writes)
    : size_(values),
      counts_writes_(counts_writes),
      constants_(std::move(constants)),
      calls_(steps.begin(), steps.end()) {
  std::set<int> needed(results.begin(), results.end());
  for (auto undo = undoing.rbegin(); undo != undoing.rend(); ++undo) {
    undoing_.emplace_back(undo->first, Call(undo->second));
    needed.insert(undo->second.arguments.begin(), undo->second.arguments.end());
  }
  for (auto call = calls_.rbegin(); call != calls_.rend(); ++call) {
    for (const auto* numbers : {&call->results, &call->arguments}) {
      for (const int n : *numbers) {
        if (n >= 0 && needed.insert(n).second) call->last_uses.push_back(n);
      }
    }
  }
  first_op_ = std::ranges::find(calls_, nullptr, &Call::builtin) - calls_.begin();
}

bool Program::run(const Call& call, IValue* values, c10::Stack& stack) const {
  const Arguments arguments(call.arguments, constants_.data(), values);
  if (call.builtin) {
    IValue none;
    if (!call.builtin(arguments, call.results.empty() ? none : values[call.results[0]]))
      return false;
  } else {
    stack.clear();
    for (size_t i = 0; i < arguments.size(); ++i) stack.push_back(arguments[i]);
    call.op->callBoxed(stack);
    for (size_t i = 0; i < call.results.size(); ++i) values[call.results[i]] = std::move(stack[i]);
  }
  for (const int number : call.last_uses) values[number] = IValue();
  return true;
}

Outcome Program::run(IValue* values) const {
  RECORD_FUNCTION("fxq_private::executor", c10::ArrayRef<const IValue>());
  // No tensor here needs a gradient.
  const c10::impl::ExcludeDispatchKeyGuard below_autograd(
      counts_writes_ ? c10::autograd_dispatch_keyset
                     : c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  c10::Stack stack;
  stack.reserve(16);
  size_t done = 0;
  Outcome outcome = Outcome::kRaised;
  try {
    while (done < calls_.size() && run(calls_[done], values, stack)) ++done;
    if (done == calls_.size()) return Outcome::kDone;
    outcome = done < first_op_ ? Outcome::kUnlike : Outcome::kDiverged;
  } catch (const c10::NotImplementedError&) {
    outcome = Outcome::kDiverged;  // a fused op has declined
  } catch (const std::exception&) {
    // The Python code runs next, and raises it again where its author may be waiting for it.
  }
  for (const auto& [index, undo] : undoing_) {
    try {
      if (index <= done) run(undo, values, stack);
    } catch (const c10::Error&) {
      // It fails as the write did, such as for an inference tensor, after putting the values back.
    }
  }
  return outcome;
}

}  // namespace fxq::ops
