#pragma once

// A model as data: a list of ops over named values. A family builds it once, for the whole model and for no device, and
// compile/ turns it into what one rank runs. Values are registers: a later node may add to one, or write more columns.

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ops/op.h"
#include "ops/step.h"

namespace nybble {

// What the ranks share out in one layer.
struct ShardAxis {
  enum class Kind {
    kChannels,  // of an MLP
    kHeads,     // in groups that each share a key head
    kExperts,   // the units are the channels of each expert, and the groups are the experts
  };

  Kind kind = Kind::kChannels;
  int units = 0;
  int groups = 1;
};

// Columns of a value: so many for each unit of its axis, or for each group, or once.
struct Run {
  enum class Per { kUnit, kGroup, kOnce };

  Per per = Per::kOnce;
  int columns = 0;
};

enum class ValueType {
  kActivation,  // of the back end's activation type
  kFloat32,
  kRoutes,  // each token's experts, which the back end keeps
};

struct Value {
  std::string name;
  ValueType type = ValueType::kActivation;
  int columns = 0;
  // It has `rows_each` rows for each token of the step, or for each output: one for each choice of an expert.
  int rows_each = 1;
  bool of_outputs = false;
  int axis = -1;          // if it is sharded
  std::vector<Run> runs;  // then, all its columns
  bool is_dense = false;  // rows follow each other with no gap
  bool on_host = false;   // beside a GPU
};

// Some columns of a value. Those of a sharded one start and end where its runs do.
struct View {
  int value = -1;
  Range columns;
  // For compile/: each row is taken as `fold` rows before the columns are cut, or the rows are one of `rows_each`
  // planes.
  int fold = 1;
  std::optional<int> plane;

  int size() const { return columns.size(); }
  View slice(Range part) const { return {value, {columns.begin + part.begin, columns.begin + part.end}}; }
};

// A set of the passes that run a node.
using Passes = unsigned;
constexpr Passes only(Pass pass) { return 1U << static_cast<unsigned>(pass); }
inline constexpr Passes kDraftPasses = only(Pass::kFollow) | only(Pass::kContinue);

struct Node {
  std::shared_ptr<const Op> op;
  std::vector<View> inputs;
  View output;
  std::string module;  // of the checkpoint, for `explain` and for errors
  Passes passes = only(Pass::kMain);
  bool is_of_experts = false;  // from a router to the sum of its experts, which --cpu-offload-gb may move together

  // Null unless its op is a T.
  template <typename T>
  const T* as() const {
    return dynamic_cast<const T*>(op.get());
  }
  bool reads(int value) const;
};

// One way from tokens to logits: the model's own, or a drafter's.
struct Stack {
  int hidden_size = 0;
  int vocabulary = 0;
  View residual;
  View logits;
  std::shared_ptr<const Op> embedding;
  std::vector<size_t> layer_starts;     // the first node of each layer, and then the one after the last
  bool reads_hidden_states = false;     // a drafter that pairs each token with the model's state before it
  std::vector<int32_t> token_of_logit;  // empty if they are the same
  std::string module_prefix;            // of a drafter from another checkpoint
};

class Program {
 public:
  View add_value(Value value);
  View add_value(std::string name, ValueType type, int columns) { return add_value({std::move(name), type, columns}); }
  int add_axis(const ShardAxis& axis);
  View add_sharded(std::string name, int axis, std::vector<Run> runs, ValueType type = ValueType::kActivation);
  void set_rows_each(const View& whole, int rows);
  // The columns of some of the runs of a sharded value.
  View runs_of(View whole, Range runs) const;
  // How many units or groups a run has.
  int count_of(int axis, Run::Per per) const;

  // Appends a node for the current passes, and returns its output.
  template <typename T>
  View add(T op, std::vector<View> inputs, View output, std::string module = "") {
    nodes.push_back({std::make_shared<const T>(std::move(op)), std::move(inputs), output, std::move(module), passes});
    return output;
  }

  // The index of the kind of KV with this window, which is added if it is new.
  int kv_kind(int window);
  Value& value_of(const View& view) { return values[view.value]; }
  const Value& value_of(const View& view) const { return values[view.value]; }
  bool is_whole(const View& view) const { return view.size() == value_of(view).columns; }

  std::string architecture;
  int layers = 0;
  int max_context = 0;
  Stack main;
  std::optional<Stack> drafter;

  std::vector<Value> values;
  std::vector<ShardAxis> axes;
  std::vector<Node> nodes;
  std::vector<int> kv_windows;  // one a kind of KV; 0 keeps every token
  Passes passes = only(Pass::kMain);
};

}  // namespace nybble
