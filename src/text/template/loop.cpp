#include "text/template/loop.h"

#include "base/error.h"

namespace nybble::jinja {

bool Loop::reaches(size_t count) {
  while (accepted_.size() < count && tested_ < sequence_.items().size()) {
    Budget::spend(1);
    const size_t position = tested_++;
    if (condition_(sequence_.items()[position])) accepted_.push_back(position);
  }
  return accepted_.size() >= count;
}

std::optional<Value> Loop::next() {
  if (!reaches(visited_ + 1)) return std::nullopt;
  return accepted(visited_++);
}

void Loop::finish() {
  finished_ = true;
  condition_ = nullptr;
}

Value Loop::attribute(const Value& name) {
  if (finished_) fail("reading 'loop' after its end is not supported");
  const std::string_view key = name.view();
  const auto length = [&] {
    reaches(SIZE_MAX);
    return accepted_.size();
  };
  if (key == "index") return Value::from_integer(visited_);
  if (key == "index0") return Value::from_integer(visited_ - 1);
  if (key == "first") return visited_ == 1;
  if (key == "last") return !reaches(visited_ + 1);
  if (key == "length") return Value::from_integer(length());
  if (key == "revindex") return Value::from_integer(length() - visited_ + 1);
  if (key == "revindex0") return Value::from_integer(length() - visited_);
  if (key == "previtem") return visited_ > 1 ? accepted(visited_ - 2) : Value::undefined(name);
  if (key == "nextitem") return reaches(visited_ + 1) ? accepted(visited_) : Value::undefined(name);
  if (key == "depth" || key == "depth0") return Value::from_integer(key == "depth" ? 1 : 0);
  if (key == "cycle" || key == "changed") fail("the method 'loop.{}' is not supported", key);
  return Value::undefined(name);
}

}  // namespace nybble::jinja
