#pragma once

// A non-owning reference to a callable, like C++26's std::function_ref. Interfaces use it for callbacks that they do
// not keep, above all inside a step, where nothing may be allocated.

#include <type_traits>
#include <utility>

namespace nybble {

// A callable that is borrowed for the length of a call. Unlike std::function it never allocates.
template <typename Signature>
class FunctionRef;

template <typename Result, typename... Args>
class FunctionRef<Result(Args...)> {
 public:
  template <typename Callable>
    requires std::is_invocable_r_v<Result, const Callable&, Args...>
  FunctionRef(const Callable& callable)
      : callable_(&callable), call_([](const void* erased, Args... args) -> Result {
          return (*static_cast<const Callable*>(erased))(std::forward<Args>(args)...);
        }) {}

  Result operator()(Args... args) const { return call_(callable_, std::forward<Args>(args)...); }

 private:
  const void* callable_;
  Result (*call_)(const void*, Args...);
};

}  // namespace nybble
