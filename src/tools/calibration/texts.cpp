#include "tools/calibration/texts.h"

#include <optional>
#include <set>

#include "base/error.h"
#include "base/files.h"
#include "base/integers.h"
#include "base/json_value.h"
#include "base/strings.h"
#include "text/template/chat_prompt.h"

namespace nybble {
namespace {

// A line of JSON, or a passage of plain text.
struct Document {
  std::string_view text;
  size_t line = 0;
};

bool is_blank(std::string_view text) { return text.find_first_not_of(" \t\n") == std::string_view::npos; }

bool holds_json_lines(const std::filesystem::path& file, std::string_view text) {
  const std::string ending = ascii_lower(file.extension().string());
  if (ending == ".jsonl" || ending == ".ndjson" || ending == ".json") return true;
  text.remove_prefix(std::min(text.find_first_not_of(" \t\n"), text.size()));
  return ending != ".txt" && text.starts_with('{') && Json::accept(text.substr(0, text.find('\n')));
}

std::vector<Document> lines_of(std::string_view text) {
  std::vector<Document> lines;
  for (size_t number = 1; !text.empty(); ++number) {
    const std::string_view line = text.substr(0, text.find('\n'));
    lines.push_back({line, number});
    text.remove_prefix(std::min(line.size() + 1, text.size()));
  }
  return lines;
}

// A passage ends with a line if it can, or else before a word, or else before a character.
std::vector<Document> passages_of(std::string_view text) {
  const size_t most = std::clamp<size_t>(text.size() / 8, 64, 4096);
  std::vector<Document> passages;
  while (!text.empty()) {
    size_t size = std::min(most, text.size());
    if (size < text.size()) {
      const size_t line = text.rfind('\n', most - 1);
      const size_t word = text.rfind(' ', most);
      while (size > most - 3 && (text[size] & 0xC0) == 0x80) --size;
      if (word != std::string_view::npos && word > most / 2) size = word;
      if (line != std::string_view::npos && line > most / 2) size = line + 1;
    }
    passages.push_back({text.substr(0, size)});
    text.remove_prefix(size);
  }
  return passages;
}

// The tokenizer and the template are loaded when first needed, since a file of ids needs neither.
class DocumentReader {
 public:
  DocumentReader(const std::filesystem::path& file, const TextRequest& request)
      : name_(file.string()), request_(request) {}

  std::vector<int32_t> tokens_of(const Document& document) {
    const std::string origin = document.line == 0 ? name_ : fmt::format("{}, line {}", name_, document.line);
    std::vector<int32_t> tokens;
    if (document.line == 0) {
      tokens = encode(document.text, origin);
    } else {
      tokens = tokens_of_line(Setting::parse(document.text, origin), origin);
    }
    for (const int32_t token : tokens) {
      if (token < 0 || token >= request_.vocabulary)
        fail("{}: token {} is not among the model's {}", origin, token, request_.vocabulary);
    }
    return tokens;
  }

  std::vector<int32_t> opening() const { return tokenizer_ ? opening_of(*tokenizer_) : std::vector<int32_t>{}; }

 private:
  const Tokenizer& tokenizer() {
    if (!tokenizer_) tokenizer_ = Tokenizer::load(request_.model_folder);
    return *tokenizer_;
  }

  std::vector<int32_t> encode(std::string_view text, const std::string& origin) {
    const Tokenizer& own = tokenizer();
    try {
      return own.encode(Prompt{{std::string(text)}});
    } catch (const Error& error) {
      fail("{}: {}", origin, error.what());
    }
  }

  std::vector<int32_t> tokens_of_line(const Setting& line, const std::string& origin) {
    if (!line.is_object() || !(line["input_ids"] || line["messages"] || line["text"]))
      fail(R"({}: each line must be an object with "messages", "text" or "input_ids")", origin);
    if (!line["input_ids"]) {
      return line["messages"] ? tokens_of_chat(line, origin) : encode(line["text"].as<std::string>(), origin);
    }
    std::vector<int32_t> tokens;
    for (const Setting& id : line["input_ids"].items()) tokens.push_back(id.as<int>());
    return tokens;
  }

  std::vector<int32_t> tokens_of_chat(const Setting& line, const std::string& origin) {
    if (!template_) template_ = ChatTemplate::load(request_.model_folder);
    if (!template_) fail(R"({} holds messages, but the model has no chat template; give "text")", origin);
    Json request = {{"messages", Json::array()}, {"add_generation_prompt", false}};
    if (line["tools"]) request["tools"] = line["tools"].json();
    for (const Setting& message : line["messages"].items()) {
      if (!message.is_object() || !message["role"].is_string()) message.reject("must be an object with a role");
      request["messages"].push_back(message.json());
      if (!message["content"]) request["messages"].back()["content"] = "";
    }
    if (request["messages"].empty()) return {};
    const Tokenizer& own = tokenizer();
    try {
      return make_chat_prompt(*template_, own, std::move(request)).tokens;
    } catch (const Error& error) {
      fail("{}: {}", origin, error.what());
    }
  }

  std::string name_;
  const TextRequest& request_;
  std::optional<Tokenizer> tokenizer_;
  std::optional<ChatTemplate> template_;
};

// Documents follow each other in sequences of one length, up to `wanted` tokens in all.
Sequences pack(std::span<const Document>& documents, size_t most_documents, int wanted, int length,
               DocumentReader& reader) {
  Sequences sequences;
  int count = 0;
  for (; count < wanted && most_documents > 0; --most_documents, documents = documents.subspan(1)) {
    const std::vector<int32_t> tokens = reader.tokens_of(documents.front());
    for (size_t i = 0; i < tokens.size() && count < wanted; ++i, ++count) {
      if (sequences.empty() || std::ssize(sequences.back()) >= length) {
        std::vector<int32_t>& started = sequences.emplace_back(reader.opening());
        if (!started.empty() && started.front() == tokens[i]) started.clear();
        count += static_cast<int>(started.size());
      }
      sequences.back().push_back(tokens[i]);
    }
  }
  return sequences;
}

}  // namespace

int count_tokens(const Sequences& sequences) {
  size_t count = 0;
  for (const std::vector<int32_t>& tokens : sequences) count += tokens.size();
  return static_cast<int>(count);
}

int longest_of(const Sequences& sequences) {
  size_t longest = 0;
  for (const std::vector<int32_t>& tokens : sequences) longest = std::max(longest, tokens.size());
  return static_cast<int>(longest);
}

std::vector<int32_t> opening_of(const Tokenizer& tokenizer) {
  const std::vector<int32_t> alone = tokenizer.encode("", true);
  if (alone.empty() || tokenizer.encode("a", true).front() != alone.front()) return {};
  return {alone.front()};
}

Texts read_texts(const std::filesystem::path& file, const TextRequest& request) {
  const std::string text = read_text_file(file);
  std::vector<Document> documents = holds_json_lines(file, text) ? lines_of(text) : passages_of(text);
  std::set<std::string_view> distinct;
  std::erase_if(documents,
                [&](const Document& own) { return is_blank(own.text) || !distinct.insert(own.text).second; });
  for (size_t i = documents.size(); i > 1; --i) std::swap(documents[i - 1], documents[random_bits(1, i) % i]);

  DocumentReader reader(file, request);
  std::span<const Document> left = documents;
  // A short file goes mostly to calibration, and a single document wholly.
  const size_t spared = request.calibration_tokens == 0 ? left.size() : (left.size() + 3) / 5;
  Texts texts;
  texts.held_out = pack(left, spared, request.held_out_tokens, request.sequence_length, reader);
  texts.calibration = pack(left, left.size(), request.calibration_tokens, request.sequence_length, reader);
  if (longest_of(request.calibration_tokens > 0 ? texts.calibration : texts.held_out) < 2)
    fail("{} holds too little text", file.string());
  if (longest_of(texts.held_out) < 2) texts.held_out.clear();
  return texts;
}

}  // namespace nybble
