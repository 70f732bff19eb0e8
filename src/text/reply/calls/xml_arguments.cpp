#include "text/reply/calls/xml_arguments.h"

#include <utility>

#include "text/reply/calls/json_text.h"

namespace nybble {

void XmlArguments::start_call(std::string_view function, ValueSchema parameters) {
  end_call();
  writer_.start_call(function);
  open_.push_back({"", std::move(parameters)});
}

void XmlArguments::open_element(std::string_view name) {
  // A string has no elements, so the model has left out its closing tag.
  if (open_.back().shape == Shape::kString) close_innermost();
  Element& parent = open_.back();
  if (parent.shape == Shape::kUndecided) {
    parent.shape = in_element() && name == "item" && parent.schema.allows_array() ? Shape::kArray : Shape::kObject;
    writer_.write_arguments(parent.shape == Shape::kArray ? "[" : "{");
  } else {
    writer_.write_arguments(", ");
  }
  if (parent.shape == Shape::kObject) writer_.write_arguments(json_quote(name) + ": ");
  ValueSchema schema =
      parent.shape == Shape::kObject ? parent.schema.property(name) : parent.schema.item(parent.items++);
  open_.push_back({std::string(name), std::move(schema)});
}

void XmlArguments::write_text(std::string_view bytes) {
  if (!in_element()) return;
  Element& element = open_.back();
  if (element.shape == Shape::kUndecided && element.schema.is_string()) {
    element.shape = Shape::kString;
    writer_.write_arguments("\"");
  }
  if (element.shape == Shape::kString) writer_.write_arguments(json_escape(bytes));
  if (element.shape != Shape::kUndecided) return;
  element.text += bytes;
  if (element.schema.allows_string()) return;
  for (const char byte : bytes) {
    // No string has a line break, so a quotation mark was missing. Then the scanner starts anew, as after each value.
    if (byte == '\n' || element.json.finished()) element.json = {};
    if (byte == '"' || element.json.in_string()) element.json.read(byte);
  }
}

void XmlArguments::close_element() {
  if (in_element()) close_innermost();
}

void XmlArguments::end_call() {
  while (in_call()) close_innermost();
}

void XmlArguments::close_innermost() {
  const Element& element = open_.back();
  if (element.shape == Shape::kUndecided) {
    writer_.write_arguments(in_element() ? element.schema.to_json(element.text) : "{}");
  } else {
    writer_.write_arguments(element.shape == Shape::kString ? "\"" : element.shape == Shape::kArray ? "]" : "}");
  }
  open_.pop_back();
}

}  // namespace nybble
