#include "text/template/harmony_tools.h"

#include <fmt/core.h>

#include <algorithm>
#include <optional>
#include <set>
#include <vector>

#include "base/json_value.h"
#include "base/strings.h"
#include "text/template/history.h"

namespace nybble {
namespace {

using MaybeText = std::optional<std::string>;

const Json* member_of_kind(const Json& schema, const char* key, Json::value_t kind) {
  const auto found = schema.find(key);
  return found != schema.end() && found->type() == kind ? &*found : nullptr;
}

const Json* list_member(const Json& schema, const char* key) {
  return member_of_kind(schema, key, Json::value_t::array);
}

MaybeText text_member(const Json& schema, const char* key) {
  const Json* text = member_of_kind(schema, key, Json::value_t::string);
  return text != nullptr ? MaybeText(text->get<std::string>()) : std::nullopt;
}

std::vector<std::string> strings_among(const Json* list) {
  std::vector<std::string> strings;
  if (list == nullptr) return strings;
  for (const Json& item : *list) {
    if (item.is_string()) strings.push_back(item.get<std::string>());
  }
  return strings;
}

// Rust's serde_json has an exponent only below 1e-5 and from 1e16, and writes it with no plus sign or leading zero.
std::string serde_text(const Json& value) {
  if (!value.is_number_float()) return value.dump();
  std::string text = fmt::format("{}", value.get<double>());
  const size_t mark = text.find('e');
  if (mark == std::string::npos) return text.find('.') == std::string::npos ? text + ".0" : text;
  const int exponent = std::stoi(text.substr(mark + 1));
  text.resize(mark);
  if (exponent != -5) return fmt::format("{}e{}", text, exponent);
  std::erase(text, '.');
  return text.insert(text.starts_with('-') ? 1 : 0, "0.0000");
}

// A text is quoted but not escaped. Beside an enum it is bare, or else JSON.
MaybeText default_remark(const Json& schema, bool bare_beside_enum) {
  const auto value = schema.find("default");
  if (value == schema.end()) return std::nullopt;
  const Json* listed = list_member(schema, "enum");
  const bool is_enum = listed != nullptr && !listed->empty();
  if (!value->is_string() || (is_enum && !bare_beside_enum)) return "default: " + serde_text(*value);
  return fmt::format("default: {1}{0}{1}", value->get_ref<const std::string&>(), is_enum ? "" : "\"");
}

std::string comment_line(const std::string& indent, const MaybeText& text) {
  return text ? fmt::format("{}// {}\n", indent, *text) : "";
}

std::string typescript_type(const Json& schema, const std::string& indent);

std::string nullable_type(const Json& schema, const std::string& indent) {
  const std::string type = typescript_type(schema, indent);
  const bool is_nullable = schema.contains("nullable") && schema["nullable"] == true;
  return is_nullable && type.find("null") == std::string::npos ? type + " | null" : type;
}

std::string variant_line(const Json& variant, const std::string& indent, const MaybeText& description,
                         bool of_property) {
  std::vector<std::string> remarks;
  if (description) remarks.push_back(*description);
  if (const MaybeText remark = default_remark(variant, of_property)) remarks.push_back(*remark);
  return fmt::format("\n{} | {}{}{}", indent, nullable_type(variant, indent + "   "), remarks.empty() ? "" : " // ",
                     join(remarks, " "));
}

// A description that the property shares with its first variant is left out of both.
std::string union_property(const std::string& label, const Json& schema, const Json& variants,
                           const std::string& indent) {
  const MaybeText description = text_member(schema, "description");
  const bool is_above =
      description && (variants.empty() || text_member(variants.front(), "description") != description);
  std::string text = comment_line(indent, is_above ? description : std::nullopt);
  text += comment_line(indent, default_remark(schema, true)) + label;
  for (const Json& variant : variants) {
    const MaybeText own = text_member(variant, "description");
    const bool is_hidden = own == description || (is_above && &variant == &variants.front());
    text += variant_line(variant, indent, is_hidden ? std::nullopt : own, true);
  }
  return fmt::format("{}\n{},\n", text, indent);
}

std::string property_lines(const std::string& label, const Json& schema, const std::string& indent) {
  const bool is_union = schema.contains("oneOf");
  std::string text = comment_line(indent, text_member(schema, "title"));
  if (!text.empty()) text += indent + "//\n";
  if (!is_union) text += comment_line(indent, text_member(schema, "description"));
  if (const Json* examples = list_member(schema, "examples"); examples != nullptr && !examples->empty()) {
    text += comment_line(indent, "Examples:");
    for (const std::string& example : strings_among(examples)) text += comment_line(indent, "- \"" + example + '"');
  }
  if (const Json* variants = list_member(schema, "oneOf"))
    return text + union_property(label, schema, *variants, indent);
  const MaybeText remark = is_union ? std::nullopt : default_remark(schema, true);
  return fmt::format("{}{} {},{}\n", text, label, nullable_type(schema, indent + "    "),
                     remark ? " // " + *remark : "");
}

std::string object_type(const Json& schema, const std::string& indent) {
  std::string text = comment_line(indent, text_member(schema, "description")) + "{\n";
  if (const Json* properties = member_of_kind(schema, "properties", Json::value_t::object)) {
    const std::vector<std::string> names = strings_among(list_member(schema, "required"));
    const std::set<std::string_view> required(names.begin(), names.end());
    for (const auto& [name, property] : properties->items())
      text += property_lines(indent + name + (required.contains(name) ? ":" : "?:"), property, indent);
  }
  return text + indent + '}';
}

std::string typescript_type(const Json& schema, const std::string& indent) {
  if (const Json* variants = list_member(schema, "oneOf")) {
    std::string text;
    for (const Json& variant : *variants)
      text += variant_line(variant, indent, text_member(variant, "description"), false);
    return text;
  }
  std::vector<std::string> types = strings_among(list_member(schema, "type"));
  std::ranges::replace(types, std::string("integer"), std::string("number"));
  if (!types.empty()) return join(types, " | ");
  const std::string_view type = text_in(schema, "type");
  if (type == "object") return object_type(schema, indent);
  if (type == "array") return schema.contains("items") ? typescript_type(schema["items"], indent) + "[]" : "Array<any>";
  if (type == "number" || type == "integer") return "number";
  if (type != "string") return type == "boolean" ? "boolean" : "any";
  const std::vector<std::string> listed = strings_among(list_member(schema, "enum"));
  return listed.empty() ? "string" : '"' + join(listed, "\" | \"") + '"';
}

}  // namespace

std::string harmony_declaration(const Json& function) {
  std::string text;
  for (std::string_view rest = text_in(function, "description"); !rest.empty();) {
    std::string_view line = rest.substr(0, rest.find('\n'));
    const bool is_ended = line.size() < rest.size();
    rest.remove_prefix(line.size() + (is_ended ? 1 : 0));
    if (is_ended && line.ends_with('\r')) line.remove_suffix(1);
    text += comment_line("", std::string(line));
  }
  const bool has_parameters = function.contains("parameters") && !function["parameters"].is_null();
  return fmt::format("{}type {} = ({}) => any;\n\n", text, text_in(function, "name"),
                     has_parameters ? "_: " + typescript_type(function["parameters"], "") : "");
}

}  // namespace nybble
