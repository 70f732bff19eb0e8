#pragma once

// Why a request got no reply, in no protocol's words. The server makes a status of it, C a code, and Python an
// exception.

#include <string>

#include "base/error.h"

namespace nybble {

class RequestError : public Error {
 public:
  enum class Kind {
    kInvalid,      // it would fail again
    kContextFull,  // likewise, until the client shortens the prompt
    kUnknownModel,
    kUnknownResponse,  // it names an earlier response that is not stored
    kBusy,             // it may fit later
    kUnavailable,      // the engine is shutting down, has stopped, or is out of memory
    kInternal,         // the model's fault, or ours
  };

  RequestError(Kind kind, const std::string& message) : Error(message), kind_(kind) {}
  // Of the exception that is being handled. Any other Error that a request causes makes it invalid.
  static RequestError current();

  Kind kind() const { return kind_; }
  bool is_callers_fault() const { return kind_ != Kind::kUnavailable && kind_ != Kind::kInternal; }

 private:
  Kind kind_;
};

}  // namespace nybble
