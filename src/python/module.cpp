// nybble._native, which the package's own modules wrap.

#include <nanobind/nanobind.h>

#include "base/error.h"
#include "base/strings.h"
#include "bindings.h"
#include "ops/device_error.h"
#include "options/usage_error.h"
#include "serving/request_error.h"

namespace nb = nanobind;

NB_MODULE(_native, module) {     // NOLINT(performance-unnecessary-value-param): the macro's own.
  nb::set_leak_warnings(false);  // the default contexts live as long as the process
  module.attr("__version__") = NYBBLE_VERSION;
  // Of one request alone.
  const nb::object request_failed =
      nb::steal(PyErr_NewException("nybble._native.RequestFailed", PyExc_RuntimeError, nullptr));
  module.attr("RequestFailed") = request_failed;
  const auto translate = [](const std::exception_ptr& failure, void* failed_type) {
    // A message may quote a checkpoint or a request, and Python prints it as it is.
    const auto raise = [](PyObject* type, const std::exception& error) {
      PyErr_SetString(type, nybble::escape_controls(error.what()).c_str());
    };
    try {
      std::rethrow_exception(failure);
    } catch (const nybble::options::UsageError& error) {
      raise(PyExc_ValueError, error);
    } catch (const nybble::RequestError& error) {
      if (error.kind() == nybble::RequestError::Kind::kInternal)
        return raise(static_cast<PyObject*>(failed_type), error);
      raise(error.is_callers_fault() ? PyExc_ValueError : PyExc_RuntimeError, error);
    } catch (const nybble::DeviceError& error) {
      raise(PyExc_RuntimeError, error);
    } catch (const nybble::Error& error) {
      raise(PyExc_ValueError, error);
    }
  };
  nb::register_exception_translator(translate, request_failed.ptr());
  nybble::python::bind_engine(module);
  nybble::python::bind_ops(module);
}
