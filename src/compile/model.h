#pragma once

// One rank's Program, compiled: a slot for each kernel, and the list of calls that makes a step. The engine selects and
// loads the kernels, and then runs it.

#include <algorithm>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "compile/passes.h"
#include "formats/adapter.h"

namespace nybble {

class Model {
 public:
  Model() = default;
  explicit Model(Program program, const Placement& own = {}, const ChainTest& is_claimed = {},
                 const ExpansionTest& is_offered = {});
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;

  Placement placement;
  std::string architecture;
  int layers = 0;
  int max_context = 0;
  Stack main;
  std::optional<Stack> drafter;
  std::vector<int> kv_windows;   // one a kind of KV; 0 keeps every token
  bool has_state = false;        // on any rank
  uint64_t offloaded_bytes = 0;  // as stored
  bool uses_host = false;        // beside a GPU
  AdapterLimits adapter_limits;

  // Deques, so that calls can point into them.
  std::deque<LinearSlot> linears;
  std::deque<AttentionSlot> attentions;
  std::deque<RouterSlot> routers;
  std::deque<OpSlot> ops;

  bool has_experts() const { return std::ranges::count(linears, LinearSlot::Role::kExperts, &LinearSlot::role) > 0; }
  // An op on the host reads the step's tokens, so none may still be on the device.
  bool reads_tokens_on_host() const {
    return std::ranges::any_of(ops, [](const OpSlot& slot) { return slot.offloaded && slot.problem.op->mixes_rows(); });
  }

  uint64_t activation_bytes(const StepLimits& limits, Element activation_type) const;
  uint64_t adapter_bytes(Element activation_type) const;
  // `host` runs what is offloaded. Both outlive the model, whose kernels are loaded by now.
  void allocate_activations(Backend& device, Backend* host, const StepLimits& limits);
  // Where a value lies, once they are allocated. Other values use its memory before and after it.
  Matrix matrix_of(const View& view) const;

  // Copies this rank's part of an adapter that keeps to the limits. It waits for the steps before it.
  void load_adapter(int slot, const Adapter& adapter);

  // The calls of one step.
  void forward(const Step& step) { run({0, call_count()}, step.pass, step.rows(), step.outputs(), step.media); }
  int call_count() const { return static_cast<int>(calls_.size()); }
  // All calls, cut into stages with one attention at most. Every rank has as many stages, with the same collectives.
  struct Stage {
    Range calls;
    int attention = -1;  // which of this rank's it holds, if any
  };
  std::vector<Stage> stages() const;
  void run(Range calls, Pass pass, int tokens, int outputs, std::span<const MediaRows> media = {});

 private:
  // A node, with the slot that runs it.
  struct Call {
    enum class Kind {
      kGemm,
      kLookUp,
      kAttention,
      kExpandedMla,
      kRoute,
      kCombine,
      kOp,
      kMedia,
      kSample,
      kAllReduce,
      kAllGather,
      kTransfer
    };

    Kind kind = Kind::kOp;
    size_t slot = 0;
    int first_token = 0;       // of a look-up
    int encoder_output = 0;    // of media
    std::vector<View> inputs;  // without routes
    View output;
    Passes passes = 0;
    Neighbours neighbours;
    std::optional<size_t> mla;  // the attention slot of either form of MLA, if it has both
  };
  struct Links;

  Call add_slot(const Node& node, Links& links);
  Call add_expansion(const ExpandedMlaOp& expanded, const std::string& prefix);
  size_t table_of(const EmbeddingOp& embedding, Links& links);
  Backend& backend_of(const View& view) const { return values_[view.value].on_host ? *host_ : *device_; }
  Matrix matrix_of(const View& view, int count) const;
  void run(const Call& call, int count);
  void put_media(const Call& call, const MediaRows& media);

  std::vector<Value> values_;
  BufferLayout layout_;
  std::vector<Call> calls_;
  Backend* device_ = nullptr;
  Backend* host_ = nullptr;
  std::vector<Matrix> buffers_;
  std::vector<float> in_transit_;
};

}  // namespace nybble
