#pragma once

// The error of a failed GPU or a lost rank. Back ends and ranks/ throw it; serving/'s EngineLoop recovers from other
// errors, but stops for good on this one.

#include "base/error.h"

namespace nybble {

// A failure after which the device cannot be trusted with another step.
class DeviceError : public Error {
 public:
  using Error::Error;
};

}  // namespace nybble
