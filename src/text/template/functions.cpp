#include <ctime>
#include <string>

#include "base/error.h"
#include "text/template/builtins.h"
#include "text/template/printing.h"

namespace nybble::jinja {
namespace {

// The limit of Jinja's sandbox.
constexpr size_t kMaxRange = 100'000;
constexpr size_t kMaxDateBytes = 1024;

Value range(const Value& /*subject*/, Arguments& arguments) {
  const Integer bound = arguments.take("stop").integer();
  const Integer start = arguments.has_positional() ? bound : 0;
  const Integer stop = arguments.take_integer("", bound);
  const Integer step = arguments.take_integer("", 1);
  if (step == 0) fail("a range cannot have a step of zero");
  Items numbers;
  for (Integer i = start; step > 0 ? i < stop : i > stop; i += step) {
    if (numbers.size() == kMaxRange) fail("a range has more than {} numbers", kMaxRange);
    numbers.push_back(Value::from_integer(i));
  }
  return {std::move(numbers), Kind::kRange};
}

Value dict(const Value& /*subject*/, Arguments& arguments) {
  const Value source = arguments.take("", Items());
  if (source.is(Kind::kUndefined)) source.reject("a dict");
  const Value entries = source.is(Kind::kDict) ? source.dict().entries() : source.iterate();
  Dict result;
  for (const Value& entry : entries.items()) {
    if (!entry.is_list_or_tuple() || entry.length() != 2) entry.reject("a key and a value");
    result.set(entry.items()[0], entry.items()[1]);
  }
  for (const auto& [name, value] : arguments.take_named_rest()) result.set(name, value);
  return result;
}

Value raise_exception(const Value& /*subject*/, Arguments& arguments) {
  fail("{}", to_string(arguments.take("message")).view());
}

Value strftime_now(const Value& /*subject*/, Arguments& arguments) {
  const Value format = arguments.take("format");
  const std::string pattern(format.view());
  if (pattern.size() > kMaxDateBytes || pattern.find('\0') != std::string::npos)
    fail("'strftime_now' has a bad format");
  // Python fills these in by itself.
  for (const char* field : {"%f", "%z", "%:z", "%Z"}) {
    if (pattern.find(field) != std::string::npos) fail("'strftime_now' does not support {}", field);
  }
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  ::localtime_r(&now, &local);
  std::string date(kMaxDateBytes, '\0');
  Budget::spend(date.size());
  date.resize(std::strftime(date.data(), date.size(), pattern.c_str(), &local));
  if (date.empty() && !pattern.empty()) fail("the format of 'strftime_now' is too long");
  const Prompt spans = format.text().spans();
  return Text(date, {spans.size() == 1 ? spans.front().author : Author::kUser});
}

constexpr Builtin<Value> kFunctions[] = {
    {"range", range},
    {"dict", dict},
    {"namespace", dict},
    {"raise_exception", raise_exception},
    {"strftime_now", strftime_now},
};

}  // namespace

bool is_function(std::string_view name) {
  return find_builtin(kFunctions, name) != nullptr || name == "cycler" || name == "joiner" || name == "lipsum";
}

Value call_function(std::string_view name, Arguments& arguments) {
  const Builtin<Value>* function = find_builtin(kFunctions, name);
  if (function == nullptr) fail("the function '{}' is not supported", name);
  return (*function)({}, arguments);
}

}  // namespace nybble::jinja
