#pragma once

// Opens a shared library at run time and finds its symbols. NCCL, MPI and OpenCL are reached this way.

#include <string>

namespace nybble {

// A library that only some uses need, so that the program starts without it. It stays loaded for good.
class SharedLibrary {
 public:
  // Turns into any pointer.
  struct Symbol {
    void* address;

    template <typename T>
    operator T*() const {  // NOLINT(google-explicit-constructor)
      return reinterpret_cast<T*>(address);
    }
  };

  // Failures start with `purpose`.
  SharedLibrary(const char* name, std::string purpose);

  Symbol operator[](const char* name) const;

 private:
  std::string purpose_;
  void* handle_;
};

}  // namespace nybble
