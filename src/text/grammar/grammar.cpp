#include "text/grammar/grammar.h"

#include <algorithm>

namespace nybble {
namespace {

constexpr size_t kStepsPerNode = 32;

void measure_long_distances(StringNode& string, CompileBudget& budget) {
  const std::vector<Automaton::State>& states = string.content->states();
  std::vector<std::vector<int32_t>>& rows = string.long_distances;
  while (rows.size() < string.min_length) {
    std::vector<int32_t> row(states.size(), kUnbounded);
    for (size_t id = 0; id < states.size(); ++id) {
      budget.spend(1 + states[id].edges.size() / 8);
      for (const Automaton::Edge& edge : states[id].edges) {
        const int32_t rest = rows.empty() ? states[edge.target].distance : rows.back()[edge.target];
        if (rest != kUnbounded) row[id] = std::min(row[id], rest + 1);
      }
    }
    rows.push_back(std::move(row));
  }
}

std::vector<ValueId> needs_of(const Node& node) {
  std::vector<ValueId> needs;
  if (const auto* array = std::get_if<ArrayNode>(&node)) {
    const int32_t distinct = std::min<int32_t>(array->min_items, array->first_items.size() + 1);
    for (int32_t index = 0; index < distinct; ++index) needs.push_back(array->item(index));
  } else if (const auto* object = std::get_if<ObjectNode>(&node)) {
    for (const ObjectNode::Member& member : object->members) {
      if (member.required) needs.push_back(member.value);
    }
  }
  return needs;
}

bool has_enough_members(const Node& node, const auto& is_possible) {
  const auto* object = std::get_if<ObjectNode>(&node);
  if (object == nullptr || object->min_properties == 0) return true;
  const auto counts = [&](const ObjectNode::Member& member) {
    return is_possible(member.key) && is_possible(member.value);
  };
  return std::ranges::count_if(object->members, counts) + std::ranges::any_of(object->others, counts) >=
         object->min_properties;
}

// Its height if the values in it had none.
int32_t own_height(const Node& node) {
  if (const auto* word = std::get_if<WordNode>(&node)) return word->bytes->accepts_nothing() ? kUnbounded : 0;
  if (const auto* string = std::get_if<StringNode>(&node)) return string->can_finish(0, 0) ? 0 : kUnbounded;
  if (const auto* object = std::get_if<ObjectNode>(&node)) {
    const int32_t required = std::ranges::count_if(object->members, &ObjectNode::Member::required);
    return std::max(required, object->min_properties) > object->max_properties ? kUnbounded : 1;
  }
  const auto* array = std::get_if<ArrayNode>(&node);
  return array != nullptr && array->min_items > array->max_items ? kUnbounded : 1;
}

}  // namespace

bool StringNode::can_finish(int32_t state, int32_t length) const {
  const int32_t lacking = std::max(min_length - length, 0);
  const int32_t rest = freedom == Freedom::kAnyText ? lacking
                       : lacking == 0               ? content->states()[state].distance
                                                    : long_distances[lacking - 1][state];
  return rest != kUnbounded && rest <= max_length - length;
}

NodeId Grammar::add_node(Node node, CompileBudget& budget) {
  budget.spend(kStepsPerNode);
  auto* string = std::get_if<StringNode>(&node);
  if (string != nullptr && string->freedom != StringNode::Freedom::kAnyText) measure_long_distances(*string, budget);
  if (const auto* array = std::get_if<ArrayNode>(&node); array != nullptr && array->is_open_set) has_open_sets_ = true;
  std::vector<ValueId> needs = needs_of(node);
  nodes_.push_back({std::move(node), std::move(needs)});
  return nodes_.size() - 1;
}

ValueId Grammar::add_value(std::vector<NodeId> options) {
  values_.push_back({std::move(options)});
  return values_.size() - 1;
}

void Grammar::measure() {
  for (int32_t height = 0; height <= kMaxNesting; ++height) {
    const auto is_lower = [&](ValueId value) { return values_[value].height < height; };
    for (NodeEntry& entry : std::span(nodes_).subspan(measured_nodes_)) {
      if (entry.height != kUnbounded || own_height(entry.node) > height) continue;
      if (std::ranges::all_of(entry.needs, is_lower) && has_enough_members(entry.node, is_lower)) entry.height = height;
    }
    for (ValueEntry& value : std::span(values_).subspan(measured_values_)) {
      if (value.height != kUnbounded) continue;
      if (std::ranges::any_of(value.options, [&](NodeId id) { return node_height(id) <= height; }))
        value.height = height;
    }
  }
  measured_nodes_ = nodes_.size();
  measured_values_ = values_.size();
}

}  // namespace nybble
