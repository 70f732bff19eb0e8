target_sources(nybble_text PRIVATE
  added_tokens.cpp
  bpe.cpp
  normalizer.cpp
  pattern.cpp
  pre_tokenizer.cpp
  text_stream.cpp
  tiktoken_model.cpp
  tokenizer.cpp
  tokenizer_document.cpp
  tokenizer_json.cpp
  tokenizer_settings.cpp
  unicode.cpp
  vocabulary.cpp)
