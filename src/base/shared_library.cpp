#include "base/shared_library.h"

#include <dlfcn.h>

#include "base/error.h"

namespace nybble {

// Global, since a library's own plug-ins may look for its symbols.
SharedLibrary::SharedLibrary(const char* name, std::string purpose)
    : purpose_(std::move(purpose)), handle_(::dlopen(name, RTLD_NOW | RTLD_GLOBAL)) {
  if (handle_ == nullptr) fail("{}: {}", purpose_, ::dlerror());
}

SharedLibrary::Symbol SharedLibrary::operator[](const char* name) const {
  void* address = ::dlsym(handle_, name);
  if (address == nullptr) fail("{}, and the one that was found lacks {}", purpose_, name);
  return {address};
}

}  // namespace nybble
