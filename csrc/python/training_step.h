#pragma once

#include <Python.h>

namespace fxq {

// training_step(stock_observers, quantizer, x[, activation]), for an `Observing` or `FakeQuantize`.
// It does the work of the quantizer's `forward` in an ordinary training step, or else calls it.
PyObject* training_step(PyObject*, PyObject* const* arguments, Py_ssize_t count);

}  // namespace fxq
