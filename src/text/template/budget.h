#pragma once

// The limits on rendering one chat template: steps, memory and depth of recursion. ChatTemplate sets up a Budget, and
// the interpreter and every container spend from it.

#include <cstddef>
#include <memory>
#include <vector>

namespace nybble::jinja {

// Bounds the time and memory of the rendering that this thread does while the budget lives. A template comes with a
// download, so it may be hostile. The budget is found through the thread so that allocators can reach it.
class Budget {
 public:
  Budget();
  Budget(const Budget&) = delete;
  Budget& operator=(const Budget&) = delete;
  ~Budget();

  // A step is about the work of one node of the syntax tree.
  static void spend(size_t steps);
  static void spend_on_bytes(size_t bytes) { spend(bytes / kBytesPerStep); }
  static void hold(size_t bytes);
  static void release(size_t bytes);

 private:
  static constexpr size_t kBytesPerStep = 16;

  size_t steps_ = 0;
  size_t bytes_ = 0;
};

// The allocator of everything that a template can make grow.
template <typename T>
struct Metered {
  using value_type = T;

  Metered() = default;
  template <typename U>
  Metered(const Metered<U>& /*other*/) {}

  // NOLINTNEXTLINE(bugprone-sizeof-expression): T may be a pointer.
  static size_t bytes(size_t count) { return count * sizeof(T); }

  T* allocate(size_t count) {
    Budget::hold(bytes(count));
    return std::allocator<T>().allocate(count);
  }
  void deallocate(T* data, size_t count) {
    Budget::release(bytes(count));
    std::allocator<T>().deallocate(data, count);
  }
  bool operator==(const Metered&) const = default;
};

template <typename T>
using MeteredVector = std::vector<T, Metered<T>>;

template <typename T>
std::shared_ptr<T> make_metered(T object) {
  return std::allocate_shared<T>(Metered<T>(), std::move(object));
}

// One level of a recursion, which fails instead of overflowing the stack.
class Nesting {
 public:
  Nesting(int& depth, int limit);
  Nesting(const Nesting&) = delete;
  Nesting& operator=(const Nesting&) = delete;
  ~Nesting() { --depth_; }

 private:
  int& depth_;
};

}  // namespace nybble::jinja
