#include "text/grammar/schema_document.h"

#include <charconv>

#include "base/json_value.h"
#include "base/strings.h"

namespace nybble {
namespace {

constexpr size_t kMaxShownKeyBytes = 80;

// Errors are rare, so a path is searched for when it is needed.
bool append_path(const Json& from, const Json& part, std::string& path) {
  if (&from == &part) return true;
  if (!from.is_structured()) return false;
  const size_t size = path.size();
  for (const auto& [key, child] : from.items()) {
    const std::string shown = key.size() > kMaxShownKeyBytes ? "(a long name)" : escape_controls(key);
    path += from.is_array() ? "[" + shown + "]" : "." + shown;
    if (append_path(child, part, path)) return true;
    path.resize(size);
  }
  return false;
}

std::string percent_decoded(std::string_view text) {
  std::string decoded;
  for (size_t i = 0; i < text.size(); ++i) {
    uint8_t byte = 0;
    const bool escaped = text[i] == '%' && i + 2 < text.size() &&
                         std::from_chars(&text[i + 1], &text[i + 1] + 2, byte, 16).ptr == &text[i + 1] + 2;
    decoded += escaped ? static_cast<char>(byte) : text[i];
    if (escaped) i += 2;
  }
  return decoded;
}

}  // namespace

const Json& SchemaDocument::resolve(const Json& reference, CompileBudget& budget) {
  if (!reference.is_string()) reject(reference, "must be a string");
  const std::string_view text = reference.get_ref<const std::string&>();
  budget.spend(1 + text.size() / 64);
  const Json*& target = resolved_[text];
  if (target != nullptr) return *target;
  if (!text.starts_with('#')) reject(reference, "is not supported: it must point into the schema itself, with '#'");
  try {
    const Json::json_pointer pointer(percent_decoded(text.substr(1)));
    target = &root_.at(pointer);
    // Objects are searched from their start.
    budget.spend(root_.at(pointer.parent_pointer()).size() / 32);
  } catch (const Json::exception&) {
    reject(reference, "points at nothing");
  }
  return *target;
}

const Json* SchemaDocument::derive(Json schema, Derivation derivation) {
  mark_derived(derived_.emplace_back(std::move(schema)), derivation);
  return &derived_.back();
}

const Derivation* SchemaDocument::derivation_of(const Json& schema) const {
  const auto found = derivations_.find(&schema);
  return found == derivations_.end() ? nullptr : &found->second;
}

void SchemaDocument::reject(const Json& part, std::string_view problem) const {
  std::string path = name_;
  append_path(root_, part, path);
  fail("{} {}", path, problem);
}

const Json* find_keyword(const Json& object, std::string_view keyword) {
  if (!object.is_object()) return nullptr;
  for (const auto& [key, value] : object.get_ref<const Json::object_t&>()) {
    if (key == keyword) return value.is_null() ? nullptr : &value;
  }
  return nullptr;
}

}  // namespace nybble
