#include <fmt/core.h>

#include "checkpoint/config.h"
#include "models/decoder.h"
#include "models/projection.h"

namespace nybble {
namespace {

class GatedMlp : public Block {
 public:
  GatedMlp(Workspace& workspace, Projection gate_up, Projection down, int width)
      : gate_up_(std::move(gate_up)), down_(std::move(down)), width_(width) {
    workspace.reserve(Workspace::kMixed, width);
    if (!fused()) workspace.reserve(Workspace::kProjected, 2 * width);
  }

  void apply(Backend& backend, const Workspace& workspace, const Matrix& residual, int rows) const override {
    const Matrix mixed = workspace.matrix(Workspace::kMixed, width_);
    const Matrix projected = fused() ? mixed : workspace.matrix(Workspace::kProjected, 2 * width_);
    gate_up_.apply(residual, projected, rows);
    if (!fused()) backend.gate(projected, mixed, rows);
    down_.apply(mixed, residual, rows);
  }

 private:
  bool fused() const { return gate_up_.epilogue() == Epilogue::kGated; }

  Projection gate_up_;
  Projection down_;
  int width_;
};

}  // namespace

void Decoder::add_gated_mlp(int layer, bool biased) {
  if (const std::string activation = config()["hidden_act"].keyword("silu");
      activation != "silu" && activation != "swish") {
    config()["hidden_act"].reject(fmt::format("is '{}'; only silu is supported", activation));
  }
  const std::string name = name_in(layer, "mlp");
  const int hidden = model_->hidden_size;
  const int width = read_size(config()["intermediate_size"]);
  Projection gate_up(*model_, checkpoint_, {{name + ".gate_proj", width, hidden}, {name + ".up_proj", width, hidden}},
                     biased, Epilogue::kGated,
                     read_norm(checkpoint_, name_in(layer, "post_attention_layernorm"), hidden, epsilon_));
  Projection down(*model_, checkpoint_, {{name + ".down_proj", hidden, width}}, biased, Epilogue::kAccumulate);
  model_->blocks.push_back(std::make_unique<GatedMlp>(model_->workspace, std::move(gate_up), std::move(down), width));
}

}  // namespace nybble
