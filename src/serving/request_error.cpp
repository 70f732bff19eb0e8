#include "serving/request_error.h"

#include "base/log.h"
#include "base/work_pool.h"

namespace nybble {

RequestError RequestError::current() {
  try {
    throw;
  } catch (const RequestError& error) {
    return error;
  } catch (const Error& error) {
    return {Kind::kInvalid, error.what()};
  } catch (const Cancelled&) {
    return {Kind::kUnavailable, "the server has shut down"};
  } catch (const std::bad_alloc&) {
    return {Kind::kUnavailable, std::string(kOutOfMemory)};
  } catch (const std::exception& error) {
    warning("a request failed: {}", error.what());
    return {Kind::kInternal, error.what()};
  }
}

}  // namespace nybble
