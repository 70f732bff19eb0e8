#pragma once

// Compiles OpenCL programs on first use, and caches them in memory and on disk. The launchers of queue.h ask it for
// theirs.

#include <map>
#include <mutex>

#include "backends/opencl/devices.h"

namespace nybble::opencl {

// A device's context and its programs, which all back ends of the process share. Programs are kept on disk too.
class Compiler {
 public:
  // It is never destroyed, since drivers unload in any order.
  static Compiler& of(const DeviceFacts& device);

  cl_context context() const { return context_; }
  // From any thread.
  cl_program program(std::string_view kernel, const std::string& defines, const Extensions& extensions,
                     const std::string& given_source);

 private:
  explicit Compiler(const DeviceFacts& device);

  Owned<cl_program> load(const std::string& binary, const std::string& options) const;
  Owned<cl_program> compile(std::string_view kernel, const std::string& source, const std::string& options) const;

  const DeviceFacts& device_;
  cl_context context_ = nullptr;
  std::mutex mutex_;
  std::map<std::string, Owned<cl_program>> programs_;
};

}  // namespace nybble::opencl
