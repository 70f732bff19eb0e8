#pragma once

#include "base/error.h"

namespace nybble {

// A failure after which the device cannot be trusted with another step.
class DeviceError : public Error {
 public:
  using Error::Error;
};

}  // namespace nybble
