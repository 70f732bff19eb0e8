#include "engine/encoder_team.h"

#include <algorithm>

#include "engine/runner.h"

namespace nybble {

EncoderTeam::EncoderTeam(std::vector<EncoderPlan> plans, const Platform& platform, const KernelLoader& loader,
                         Runner& model)
    : model_(model), ranks_(model.ranks()) {
  if (plans.empty()) return;
  runners_.reserve(plans.size());
  model.between_steps([&] {
    for (EncoderPlan& plan : plans) runners_.emplace_back(std::move(plan), platform, loader, ranks_);
    if (ranks_ != nullptr) ranks_->meet();
  });
  if (ranks_ != nullptr && !runners_.front().is_shard()) batch_size_ = ranks_->rank().count;
}

bool EncoderTeam::takes(Modality modality) const {
  return std::ranges::count(runners_, modality, &EncoderRunner::modality) > 0;
}

EncoderRunner& EncoderTeam::runner() {
  return *std::ranges::find(runners_, batch_.front()->modality, &EncoderRunner::modality);
}

void EncoderTeam::start(EncoderInputs batch) {
  batch_ = std::move(batch);
  next_stage_ = 0;
}

// The batch travels with its first stage.
std::vector<Embeddings> EncoderTeam::advance() {
  if (ranks_ == nullptr) return run_stage();
  std::string message = write_encoding(next_stage_ == 0 ? batch_ : EncoderInputs{});
  std::vector<Embeddings> outputs;
  model_.between_steps([&] {
    ranks_->broadcast(message);
    outputs = run_stage();
  });
  return outputs;
}

void EncoderTeam::obey(const std::string& message) {
  if (EncoderInputs batch = read_encoding(message); !batch.empty()) start(std::move(batch));
  model_.between_steps([&] { run_stage(); });
}

std::vector<Embeddings> EncoderTeam::run_stage() {
  EncoderRunner& own = runner();
  const size_t index = batch_size_ > 1 ? ranks_->rank().index : 0;
  const bool has_input = index < batch_.size();
  if (has_input && next_stage_ == 0) own.start(batch_[index]);
  if (has_input) own.run(next_stage_);
  if (++next_stage_ < own.stages()) return {};
  const bool is_needed = has_input && (ranks_ == nullptr || ranks_->rank().leads() || !own.is_shard());
  std::vector<Embeddings> outputs = gather(is_needed ? own.collect() : Embeddings{});
  batch_.clear();
  return outputs;
}

// The outputs of the whole batch, on the leader. They come in pieces, so that no other rank needs room for all.
std::vector<Embeddings> EncoderTeam::gather(Embeddings own) {
  constexpr int kPiece = RankGroup::kBoxBytes / sizeof(float);
  std::vector<Embeddings> all;
  all.push_back(std::move(own));
  if (batch_.size() == 1) return all;
  const Rank rank = ranks_->rank();
  int most_tokens = 0;
  for (size_t other = 1; other < batch_.size(); ++other) {
    most_tokens = std::max(most_tokens, batch_[other]->tokens);
    if (rank.leads()) all.push_back(runner().blank_outputs(*batch_[other]));
  }
  std::vector<float> pieces(size_t{kPiece} * rank.count);
  const std::vector<View>& views = runner().outputs();
  for (size_t output = 0; output < views.size(); ++output) {
    for (size_t first = 0; first < size_t{1} * most_tokens * views[output].size(); first += kPiece) {
      const auto piece_of = [&](Embeddings& embeddings) {
        const std::span<float> values = embeddings.outputs[output];
        return first < values.size() ? values.subspan(first, std::min<size_t>(kPiece, values.size() - first))
                                     : values.first(0);
      };
      if (all.front().tokens > 0) std::ranges::copy(piece_of(all.front()), &pieces[size_t{kPiece} * rank.index]);
      ranks_->all_gather({pieces.data(), Element::kF32, kPiece, kPiece}, 1);
      for (size_t other = 1; other < all.size(); ++other) {
        const std::span<float> piece = piece_of(all[other]);
        std::copy_n(&pieces[kPiece * other], piece.size(), piece.begin());
      }
    }
  }
  return all;
}

}  // namespace nybble
