// A user's pictures reach the template as parts of a list, as in transformers, and it writes a placeholder for each.
// Those of other messages stay marks in the text, since the repairs of a conversation move and quote such texts. So do
// all, if the template takes no lists. Either becomes the family's markup before the prompt is tokenized, with one
// token for each input of an encoder, and that token is then repeated.

#include "serving/media_prompt.h"

#include <algorithm>
#include <deque>
#include <map>
#include <set>

#include "base/error.h"
#include "base/interruption.h"
#include "base/json_value.h"

namespace nybble {
namespace {

int32_t id_of(const Tokenizer& tokenizer, const std::string& token) {
  const std::optional<int32_t> id = tokenizer.find(token);
  if (!id) fail("the tokenizer lacks {}, which this model's images or sounds need", token);
  return *id;
}

// Finds the items in a prompt, in its order.
class Placer {
 public:
  explicit Placer(std::span<const MediaItem> items) : items_(items) {
    for (const MediaItem& item : items) by_mark_[item.mark] = &item;
  }

  void expect_placeholder(const MediaItem& item) { awaited_[item.processor].push_back(&item); }

  // Turns the marks in a message's text into parts.
  void list_parts(Json& content) {
    Json parts = Json::array();
    std::string_view rest = content.get_ref<const std::string&>();
    const auto add_text = [&](std::string_view text) {
      if (!text.empty()) parts.push_back({{"type", "text"}, {"text", text}});
    };
    for (Found found; (found = next_mark(rest)).item != nullptr; rest.remove_prefix(found.end)) {
      add_text(rest.substr(0, found.begin));
      parts.push_back({{"type", to_string(found.item->processor->modality)}, {kAttachedKey, true}});
      expect_placeholder(*found.item);
    }
    if (parts.empty()) return;
    add_text(rest);
    content = std::move(parts);
  }

  void spell(Prompt& prompt) {
    Prompt spelled;
    for (const PromptSpan& span : prompt) {
      const bool is_markup = span.author == Author::kTemplate;
      std::string_view rest = span.text;
      for (Found found; (found = is_markup ? next_placeholder(rest) : next_mark(rest)).item != nullptr;
           rest.remove_prefix(found.end)) {
        const MediaMarkup& markup = found.item->processor->markup;
        std::string text = is_markup ? markup.placeholder : markup.framed;
        text.replace(text.find(markup.placeholder), markup.placeholder.size(), found.item->processed.expansion);
        spelled.push_back({std::string(rest.substr(0, found.begin)), span.author, span.source});
        spelled.push_back({std::move(text), Author::kTemplate});
        placed_.push_back(found.item);
      }
      spelled.push_back({std::string(rest), span.author, span.source});
    }
    std::erase_if(spelled, [](const PromptSpan& span) { return span.text.empty(); });
    prompt = std::move(spelled);
  }

  std::vector<int32_t> spell(const Tokenizer& tokenizer, const std::vector<int32_t>& tokens) {
    std::map<int32_t, const Processor*> placeholders;
    for (const auto& [processor, items] : awaited_)
      placeholders[id_of(tokenizer, processor->markup.placeholder)] = processor;
    std::vector<int32_t> spelled;
    for (const int32_t token : tokens) {
      const auto found = placeholders.find(token);
      if (found == placeholders.end()) {
        spelled.push_back(token);
        continue;
      }
      placed_.push_back(take(found->second));
      std::ranges::copy(tokenizer.encode(placed_.back()->processed.expansion, false), std::back_inserter(spelled));
    }
    return spelled;
  }

  // Gives each input as many tokens as it makes.
  std::vector<int32_t> repeat(const Tokenizer& tokenizer, const std::vector<int32_t>& tokens,
                              std::vector<MediaSpan>& spans) const {
    if (const size_t shown = std::set(placed_.begin(), placed_.end()).size(); shown < items_.size())
      fail("the prompt has a place for {} of the {} images and sounds", shown, items_.size());
    std::set<int32_t> ids;
    std::deque<std::pair<int32_t, std::shared_ptr<const EncoderInput>>> inputs;
    for (const MediaItem* item : placed_) {
      const int32_t id = *ids.insert(id_of(tokenizer, item->processor->markup.token)).first;
      for (const auto& input : item->processed.inputs) inputs.emplace_back(id, input);
    }
    spans.clear();
    std::vector<int32_t> repeated;
    for (const int32_t token : tokens) {
      int count = 1;
      if (ids.contains(token)) {
        if (inputs.empty() || inputs.front().first != token) refuse_surplus();
        spans.push_back({static_cast<int>(repeated.size()), inputs.front().second});
        count = inputs.front().second->tokens;
        inputs.pop_front();
      }
      repeated.insert(repeated.end(), count, token);
    }
    if (!inputs.empty()) fail("the tokenizer does not keep the placeholder of an image or a sound as one token");
    return repeated;
  }

 private:
  struct Found {
    const MediaItem* item = nullptr;
    size_t begin = 0;
    size_t end = 0;
  };

  [[noreturn]] static void refuse_surplus() { fail("the prompt has more placeholders than images and sounds"); }

  const MediaItem* take(const Processor* processor) {
    std::deque<const MediaItem*>& items = awaited_[processor];
    if (items.empty()) refuse_surplus();
    const MediaItem* item = items.front();
    items.pop_front();
    return item;
  }

  Found next_mark(std::string_view text) const {
    const size_t size = items_.front().mark.size();
    for (size_t at = 0; (at = text.find(kMediaMarkStart, at)) != std::string_view::npos; ++at) {
      if (const auto found = by_mark_.find(text.substr(at, size)); found != by_mark_.end())
        return {found->second, at, at + size};
    }
    return {};
  }

  Found next_placeholder(std::string_view text) {
    const Processor* first = nullptr;
    size_t begin = std::string_view::npos;
    for (const auto& [processor, items] : awaited_) {
      const size_t at = text.find(processor->markup.placeholder);
      if (at < begin) first = processor;
      begin = std::min(begin, at);
    }
    return first == nullptr ? Found{} : Found{take(first), begin, begin + first->markup.placeholder.size()};
  }

  std::span<const MediaItem> items_;
  std::map<std::string_view, const MediaItem*> by_mark_;
  std::map<const Processor*, std::deque<const MediaItem*>> awaited_;  // whose placeholders are still to come
  std::vector<const MediaItem*> placed_;
};

Placer placer_by_placeholders(std::span<const MediaItem> items) {
  Placer placer(items);
  for (const MediaItem& item : items) placer.expect_placeholder(item);
  return placer;
}

}  // namespace

ChatPrompt make_media_chat_prompt(const ChatTemplate& chat_template, const Tokenizer& tokenizer, Json request,
                                  ChatPromptOptions options, std::span<const MediaItem> items,
                                  std::vector<MediaSpan>& spans) {
  if (items.empty()) return make_chat_prompt(chat_template, tokenizer, std::move(request), options);
  const auto render = [&](Json own, bool lists_parts) {
    Placer placer(items);
    for (Json& message : own["messages"]) {
      if (lists_parts && message["role"] == "user") placer.list_parts(message["content"]);
    }
    options.finish = [&](Prompt& prompt) { placer.spell(prompt); };
    ChatPrompt prompt = make_chat_prompt(chat_template, tokenizer, std::move(own), options);
    if (!prompt.omission) prompt.tokens = placer.repeat(tokenizer, prompt.tokens, spans);
    return prompt;
  };
  try {
    if (ChatPrompt prompt = render(request, true); !prompt.omission) return prompt;
  } catch (const Error&) {
    Interruption::check();
  }
  return render(std::move(request), false);
}

std::vector<int32_t> make_media_prompt(const Tokenizer& tokenizer, const std::string& text,
                                       std::span<const MediaItem> items, std::vector<MediaSpan>& spans) {
  Placer placer = placer_by_placeholders(items);
  Prompt prompt = {{text, Author::kTemplate}};
  placer.spell(prompt);
  return placer.repeat(tokenizer, tokenizer.encode(prompt, true, [](std::string_view, Author) { return false; }),
                       spans);
}

std::vector<int32_t> make_media_prompt(const Tokenizer& tokenizer, const std::vector<int32_t>& tokens,
                                       std::span<const MediaItem> items, std::vector<MediaSpan>& spans) {
  Placer placer = placer_by_placeholders(items);
  return placer.repeat(tokenizer, placer.spell(tokenizer, tokens), spans);
}

}  // namespace nybble
