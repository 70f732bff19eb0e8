// A tokenizer.json, or a tiktoken.model. The input is also the text that is encoded.

#include "fuzz/target.h"
#include "text/tokenizer/text_stream.h"
#include "tokenizer/small_tokenizer.h"

void nybble::fuzz::run(std::string_view input) {
  const test::ScratchFolder folder;
  if (input.starts_with('{')) {
    // The tokens of the 256 bytes would draw most mutations, so they are added here.
    static const std::string kBytes = [] {
      std::string entries;
      for (int byte = 0; byte < 256; ++byte)
        entries += fmt::format("{}:{},", Json(test::spell(std::string(1, byte))).dump(), byte);
      return entries;
    }();
    constexpr std::string_view kOpening = R"("vocab":{)";
    std::string document(input);
    if (const size_t at = document.find(kOpening); at != std::string::npos)
      document.insert(at + kOpening.size(), kBytes);
    folder.write("tokenizer.json", document);
  } else {
    folder.write("tiktoken.model", input);
    folder.write("tokenizer_config.json", R"({"tokenizer_class": "TikTokenTokenizer"})");
  }
  const Tokenizer tokenizer = Tokenizer::load(folder.path());
  for (const std::string_view text : {std::string_view("Ab  12345 e\xCC\x81\r\n<s>世界😀'S\t"), input.substr(0, 600)}) {
    TextStream stream(tokenizer, {"ab"});
    for (const int32_t token : tokenizer.encode(text, true)) stream.push(token);
    stream.finish();
    tokenizer.encode(Prompt{{std::string(text), Author::kUser}});
  }
}
