#pragma once

// The compiled form of a JSON schema: nodes for words, strings, arrays and objects. GrammarBuilder makes it, and the
// ByteMachine matches output against it.

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "text/grammar/automaton.h"

namespace nybble {

// The deepest nesting of arrays and objects in the output.
inline constexpr int32_t kMaxNesting = 64;

using NodeId = int32_t;
// A set of nodes, any of which may stand in some place.
using ValueId = int32_t;

// Markup on both sides of something. It points to constants.
struct Frame {
  std::string_view open;
  std::string_view close;
};

// In the place of JSON's brackets and commas. The opener is not empty, and each key brings its own colon. The other two
// are values, since they may start like an item or a key.
struct Punctuation {
  std::string opener;
  std::optional<ValueId> separator;
  std::optional<ValueId> closer;
};

// Bytes as they are: a number, true, false, null, or one of some texts.
struct WordNode {
  std::shared_ptr<const Automaton> bytes;
  Frame frame;
};

// A JSON string, or raw text. Lengths count characters.
struct StringNode {
  // What the content leaves open.
  enum class Freedom {
    kNone,
    kAnyStart,  // it refuses some texts, but no start of a text
    kAnyText,
  };
  // Text with no escapes. The first of the stops closes it, and it holds none of them.
  struct Raw {
    std::string_view open;
    std::array<std::string_view, 4> stops;
  };

  std::shared_ptr<const Automaton> content;
  Freedom freedom = Freedom::kNone;
  int32_t min_length = 0;
  int32_t max_length = kUnbounded;
  // At [n - 1][state], the length of the shortest way to an accepting state that has at least n characters.
  std::vector<std::vector<int32_t>> long_distances;
  std::optional<Raw> raw;
  bool has_one_spelling = false;  // for each text: \u and \/ are left out

  // Whether the string can be completed within its bounds.
  bool can_finish(int32_t state, int32_t length) const;
};

struct ArrayNode {
  std::vector<ValueId> first_items;
  ValueId other_items = 0;
  int32_t min_items = 0;
  int32_t max_items = kUnbounded;
  std::optional<Punctuation> punctuation;
  // The first items are choices, of which each may come once: in any order if they are few, and else in their own.
  bool is_set = false;
  // The other items are scalars that must all differ. No automaton can see to that, so a SetTracker does.
  bool is_open_set = false;

  ValueId item(int32_t index) const { return index < first_items.size() ? first_items[index] : other_items; }
};

struct ObjectNode {
  struct Member {
    ValueId key;
    ValueId value;
    bool required = false;
  };

  std::vector<Member> members;  // in the order of the output
  std::vector<Member> others;   // any number of these follow
  std::optional<Punctuation> punctuation;
  int32_t min_properties = 0;  // to which all the others count as one, since their keys may repeat
  int32_t max_properties = kUnbounded;
};

// The outermost node: a value with up to so many line feeds around it.
struct RootNode {
  ValueId value;
  int32_t feeds_before = 0;
  int32_t feeds_after = 0;
};

using Node = std::variant<WordNode, StringNode, ArrayNode, ObjectNode, RootNode>;

// The shapes that an output may take. Nodes refer to values and values to nodes, perhaps in cycles.
class Grammar {
 public:
  NodeId add_node(Node node, CompileBudget& budget);
  ValueId add_value(std::vector<NodeId> options = {});
  void set_options(ValueId value, std::vector<NodeId> options) { values_[value].options = std::move(options); }
  // Finds the heights of all that was added since the last call.
  void measure();

  bool has_open_sets() const { return has_open_sets_; }
  const Node& node(NodeId id) const { return nodes_[id].node; }
  const std::vector<NodeId>& options(ValueId value) const { return values_[value].options; }
  // The least nesting with which it can be written, or kUnbounded if there is no way within kMaxNesting.
  int32_t node_height(NodeId id) const { return nodes_[id].height; }
  int32_t value_height(ValueId value) const { return values_[value].height; }
  // The values that every instance of the node holds.
  const std::vector<ValueId>& needs(NodeId id) const { return nodes_[id].needs; }

 private:
  struct NodeEntry {
    Node node;
    std::vector<ValueId> needs;
    int32_t height = kUnbounded;
  };
  struct ValueEntry {
    std::vector<NodeId> options;
    int32_t height = kUnbounded;
  };

  std::vector<NodeEntry> nodes_;
  std::vector<ValueEntry> values_;
  size_t measured_nodes_ = 0;
  size_t measured_values_ = 0;
  bool has_open_sets_ = false;
};

}  // namespace nybble
