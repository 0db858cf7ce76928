// A part of a file as memory, which the system reads when it is touched. Python's own mmap keeps
// a file descriptor for each mapping, and a large model has more tensors than a process may have
// of those.
#pragma once

#include <pybind11/pybind11.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>

namespace fxq {

class Mapping {
 public:
  // Writes stay in this process. No swap is set aside for them, so it may be larger than memory.
  Mapping(int descriptor, int64_t offset, int64_t size)
      : lead_(offset % sysconf(_SC_PAGESIZE)),
        size_(size),
        base_(mmap(nullptr, lead_ + size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE,
                   descriptor, offset - lead_)) {
    if (base_ == MAP_FAILED) {
      PyErr_SetFromErrno(PyExc_OSError);
      throw pybind11::error_already_set();
    }
  }
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping() { munmap(base_, lead_ + size_); }

  pybind11::buffer_info buffer() const { return {static_cast<uint8_t*>(base_) + lead_, size_}; }

  // Takes its pages out of the process, and with them whatever has been written to them.
  void release() const { madvise(base_, lead_ + size_, MADV_DONTNEED); }

 private:
  int64_t lead_, size_;
  void* base_;
};

}  // namespace fxq
