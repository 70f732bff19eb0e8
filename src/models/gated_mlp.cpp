#include "models/gated_mlp.h"

#include <fmt/core.h>

#include "checkpoint/config.h"
#include "models/decoder.h"

namespace nybble {
namespace {

std::optional<GatedProjection> gated_rows(Model& model, const MlpParts& parts, Range rows, const RmsNorm& norm,
                                          const Gating& gating) {
  if (rows.size() == 0) return std::nullopt;
  return GatedProjection(model, {parts.gate_and_up(rows)}, rows.size(), norm, gating);
}

std::vector<int> rows_from(int first, int count, int step) {
  std::vector<int> rows(count);
  for (int i = 0; i < count; ++i) rows[i] = first + i * step;
  return rows;
}

}  // namespace

GatedProjection::GatedProjection(Model& model, const std::vector<std::vector<Part>>& members, int width,
                                 const RmsNorm& norm, const Gating& gating, const std::optional<Routing>& routing)
    : gate_up_(
          model, members,
          {Epilogue::kGated, norm, gating, routing ? LinearSlot::Role::kExperts : LinearSlot::Role::kBlock, routing}),
      gating_(gating),
      width_(width),
      pairs_a_token_(routing ? routing->top_k : 1) {
  model.workspace.reserve(Workspace::kMixed, width_, pairs_a_token_);
  if (!fused()) model.workspace.reserve(Workspace::kProjected, 2 * width_, pairs_a_token_);
}

Matrix GatedProjection::apply(Backend& backend, const Workspace& workspace, const Matrix& residual, int tokens) const {
  const Matrix mixed = workspace.matrix(Workspace::kMixed, width_);
  const Matrix projected = fused() ? mixed : workspace.matrix(Workspace::kProjected, 2 * width_);
  gate_up_.apply(residual, projected, tokens);
  if (!fused()) backend.gate(gating_, projected, mixed, tokens * pairs_a_token_);
  return mixed;
}

GatedMlp::GatedMlp(Model& model, const MlpParts& parts, const RmsNorm& norm, const Gating& gating)
    : own_(model.placement.rank.share(parts.width(), cut_unit(parts.down).value_or(kLeastUnit))),
      gate_up_(gated_rows(model, parts, own_, norm, gating)),
      down_(model, parts.down, own_) {}

void GatedMlp::apply(Backend& backend, const Workspace& workspace, const Matrix& residual, int rows) const {
  down_.apply(backend, workspace, gate_up_ ? gate_up_->apply(backend, workspace, residual, rows) : Matrix{}, residual,
              rows);
}

Gating Decoder::silu() const {
  const std::string activation = config()["hidden_act"].keyword("silu");
  if (activation != "silu" && activation != "swish") {
    config()["hidden_act"].reject(fmt::format("is '{}'; only silu is supported", activation));
  }
  return {};
}

Gating Decoder::clamped_swiglu() const {
  // Their configs call it silu too.
  if (config()["hidden_act"]) is_one_of(config()["hidden_act"], {"silu", "swish", "swiglu", "swigluoai"}, {});
  return {read_positive(config()["swiglu_alpha"], 1.702F), read_positive(config()["swiglu_limit"], 7), 1};
}

MlpParts Decoder::read_mlp(const std::string& name, int width, const MlpStyle& style) {
  const int hidden = stack_->hidden_size;
  const bool numbered = checkpoint_.stores(name + ".w2");
  const auto read = [&](const char* module, int outputs, int inputs) {
    return read_part({name + module, outputs, inputs}, style.biased);
  };
  MlpParts parts;
  if (style.interleaved || checkpoint_.stores(name + ".gate_up_proj")) {
    const Part both = read(".gate_up_proj", 2 * width, hidden);
    parts.gate = both.select(rows_from(0, width, style.interleaved ? 2 : 1));
    parts.up = both.select(style.interleaved ? rows_from(1, width, 2) : rows_from(width, width, 1));
  } else {
    parts.gate = read(numbered ? ".w1" : ".gate_proj", width, hidden);
    parts.up = read(numbered ? ".w3" : ".up_proj", width, hidden);
  }
  parts.down = read(numbered ? ".w2" : ".down_proj", hidden, width);
  return parts;
}

void Decoder::add_gated_mlp(int layer, int width, const MlpStyle& style) {
  const RmsNorm norm = read_norm(name_in(layer, "post_attention_layernorm"), stack_->hidden_size);
  // One release of transformers saves MiniMax-M3's dense layers under the name of its others.
  const std::string name = checkpoint_.first_stored({name_in(layer, "mlp"), name_in(layer, "block_sparse_moe")});
  stack_->blocks.push_back(std::make_unique<GatedMlp>(model_, read_mlp(name, width, style), norm, style.gating));
}

}  // namespace nybble
