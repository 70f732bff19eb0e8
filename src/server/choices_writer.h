#pragma once

#include "server/token_texts.h"

namespace nybble::server {

// The frame that completions and chat completions share: a list of choices, whole or in chunks, and the usage.
class ChoicesWriter : public ProtocolWriter {
 public:
  struct Names {
    const char* id_prefix;
    const char* whole_object;
    const char* chunk_object;
  };

  ChoicesWriter(const ServedModel& model, const Setting& body, const Names& names);

  std::string progress(const Reply& reply, int choice, const ReplyText& added) final;
  std::string closing(const Reply& reply) final;
  Json whole(const Reply& reply) override;

 protected:
  // What a choice has gained since its last chunk. Unstreamed, that is all of it.
  struct Stretch {
    const Choice& choice;
    int index;
    const ReplyText& text;
    std::span<const int32_t> tokens;
    std::span<const TokenScores> scores;
    bool is_first;
  };
  // The fields that are the route's own, for each chunk that it takes.
  virtual std::vector<Json> fields_of(const Stretch& stretch) = 0;

  bool streams() const { return streams_; }
  bool returns_ids() const { return returns_ids_; }
  const TokenTexts& texts() const { return texts_; }

 private:
  Json envelope(const Reply& reply, Json choices) const;
  std::vector<Json> choices_of(const Stretch& stretch);

  Names names_;
  TokenTexts texts_;
  bool streams_;
  bool final_usage_;
  bool running_usage_;
  bool returns_ids_;
  std::vector<size_t> sent_tokens_;
};

}  // namespace nybble::server
