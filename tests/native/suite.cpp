#include "suite.h"

#include <unistd.h>

#include <csignal>
#include <iostream>

#include "kernels/dispatch.h"

namespace fxq::tests {
namespace {

constexpr int kFailuresShown = 40;

// A kernel that reads past an input crashes, and this is all that says which one did.
std::string last_words;

void report_crash(int) {
  [[maybe_unused]] const auto written = write(STDOUT_FILENO, last_words.data(), last_words.size());
  _exit(1);
}

// Walks the table's memory, so that an entry added to `Kernels` fails here until it has a test.
std::string uncalled_entry(const Kernels& table, const Entries& called) {
  for (std::size_t at = offsetof(Kernels, of); at < sizeof table; at += sizeof table.dense) {
    const char* entry = reinterpret_cast<const char*>(&table) + at;
    const bool is_absent = at == offsetof(Kernels, slide) && !table.slide;
    if (!called.contains(entry) && !is_absent) {
      return "no case calls the entry at byte " + std::to_string(at) + " of Kernels";
    }
  }
  return {};
}

}  // namespace

Suite::Suite() {
  for (const int signal : {SIGSEGV, SIGBUS, SIGILL}) std::signal(signal, report_crash);
}

void Suite::check(std::string name, std::initializer_list<int64_t> parameters, const Case& run) {
  for (const int64_t parameter : parameters) name.append(" ").append(std::to_string(parameter));
  std::vector<Trial> trials;
  for (const Kernels* table : supported()) {
    last_words = std::string("CRASHED ") + table->name + ": " + name + "\n";
    Random random(name);
    run(trials.emplace_back(*table, called_), random);
  }
  for (const Trial& trial : trials) count(trial.table.name, name, trial.fault(trials.back()));
}

void Suite::require_covered(std::string_view instruction_set) {
  std::string fault = "did not run on this CPU";
  for (const Kernels* table : supported()) {
    if (instruction_set == table->name) fault = uncalled_entry(*table, called_);
  }
  count(instruction_set, "coverage", fault);
}

void Suite::count(std::string_view instruction_set, std::string_view name, std::string_view fault) {
  if (fault.empty()) {
    ++passed_;
  } else if (++failed_ <= kFailuresShown) {
    std::cout << "FAILED " << instruction_set << ": " << name << ": " << fault << std::endl;
  }
}

bool Suite::report() const {
  std::cout << passed_ << " passed, " << failed_ << " failed" << std::endl;
  return failed_ == 0;
}

}  // namespace fxq::tests
