#pragma once

#include <string>

#include "base/error.h"
#include "base/json.h"
#include "server/json_text.h"
#include "server/recipient.h"

namespace nybble::server {

HttpResponse json_response(const Json& value);

// An error in OpenAI's shape. Any other Error that a request causes is a 400.
class ApiError : public Error {
 public:
  ApiError(int status, const std::string& message, std::string param = "")
      : Error(message), status_(status), param_(std::move(param)) {}
  // Of the exception that is being handled.
  static ApiError current();

  int status() const { return status_; }
  Json json() const;
  HttpResponse response() const;

 private:
  int status_;
  std::string param_;
};

}  // namespace nybble::server
