#include "text/tokenizer/normalizer.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <vector>

namespace nybble {
namespace {

// This vowel never composes, but some releases of utf8proc drop it after a syllable.
constexpr char32_t kJamoBeforeFinals = 0x11A7;

bool is_left_alone(char32_t character) { return character == kJamoBeforeFinals || is_unknown_to_normalizer(character); }

int combining_class(int32_t character) { return utf8proc_get_property(character)->combining_class; }

// A cluster is a character and those after it that may combine with it or change places. Each is normalized alone.
class ClusterNormalizer {
 public:
  explicit ClusterNormalizer(NormalForm form) : form_(form) {}

  size_t cluster_end(std::string_view text, size_t begin) {
    size_t end = begin;
    if (is_left_alone(next_character(text, end))) return end;
    for (size_t next = end; end < text.size() && joins_previous(next_character(text, next));) end = next;
    return end;
  }

  void append(std::string_view cluster, std::string& output) {
    size_t position = 0;
    if (cluster.size() == 1 || is_left_alone(next_character(cluster, position))) {
      output += cluster;
      return;
    }
    characters_.clear();
    for (position = 0; position < cluster.size();) {
      for (const int32_t part : decompose(next_character(cluster, position))) characters_.push_back(part);
    }
    order_marks();
    if (form_.composed) {
      const auto options = static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE);
      characters_.resize(utf8proc_normalize_utf32(characters_.data(), std::ssize(characters_), options));
    }
    for (const int32_t character : characters_) append_utf8(output, character);
  }

 private:
  std::span<const int32_t> decompose(char32_t character) {
    const auto options =
        static_cast<utf8proc_option_t>(UTF8PROC_DECOMPOSE | (form_.compatibility ? UTF8PROC_COMPAT : 0));
    const auto size = utf8proc_decompose_char(character, parts_.data(), std::ssize(parts_), options, nullptr);
    return {parts_.data(), static_cast<size_t>(size)};
  }

  bool joins_previous(char32_t character) {
    if (character < 0x300 || is_left_alone(character)) return false;
    const int32_t first = decompose(character).front();
    const auto category = utf8proc_category(first);
    const bool vowel_or_final_jamo = first >= 0x1161 && first <= 0x11C2;
    return vowel_or_final_jamo || category == UTF8PROC_CATEGORY_MN || category == UTF8PROC_CATEGORY_MC;
  }

  // utf8proc's own ordering takes quadratic time on a long run of marks.
  void order_marks() {
    for (auto run = characters_.begin(); run != characters_.end();) {
      const auto end = std::ranges::find(run, characters_.end(), 0, combining_class);
      if (!std::ranges::is_sorted(run, end, {}, combining_class)) {
        std::multimap<int, int32_t> by_class;  // keeps equal classes in order
        for (auto mark = run; mark != end; ++mark) by_class.emplace(combining_class(*mark), *mark);
        for (const auto& entry : by_class) *run++ = entry.second;
      }
      run = end == characters_.end() ? end : end + 1;
    }
  }

  NormalForm form_;
  std::array<int32_t, 32> parts_{};  // the longest decomposition has 18
  std::vector<int32_t> characters_;
};

}  // namespace

std::string normalize(std::string_view text, NormalForm form, std::span<ByteRange> marked) {
  ClusterNormalizer normalizer(form);
  std::string output;
  output.reserve(text.size());
  size_t begun = 0;
  size_t ended = 0;
  for (size_t begin = 0, end = 0; begin < text.size(); begin = end) {
    end = normalizer.cluster_end(text, begin);
    const std::string_view cluster = ByteRange{begin, end}.of(text);
    const size_t output_begin = output.size();
    normalizer.append(cluster, output);
    if (begun < marked.size() && marked[begun].begin < end) {
      const std::string_view result = std::string_view(output).substr(output_begin);
      const size_t unchanged = std::ranges::mismatch(cluster, result).in1 - cluster.begin();
      for (; begun < marked.size() && marked[begun].begin < end; ++begun) {
        marked[begun].begin = output_begin + std::min(marked[begun].begin - begin, unchanged);
      }
    }
    for (; ended < marked.size() && marked[ended].end <= end; ++ended) marked[ended].end = output.size();
  }
  return output;
}

std::string mark_spaces(std::string_view text, std::span<ByteRange> marked) {
  std::string result;
  result.reserve(text.size());
  size_t done = 0;
  const auto copy_up_to = [&](size_t end) {
    for (; done < end; ++done) result += text[done] == ' ' ? kSpaceMark : text.substr(done, 1);
    return result.size();
  };
  for (ByteRange& range : marked) {
    range.begin = copy_up_to(range.begin);
    range.end = copy_up_to(range.end);
  }
  copy_up_to(text.size());
  return result;
}

std::string unmark_spaces(std::string_view text) {
  std::string result;
  for (size_t mark = text.find(kSpaceMark); mark != std::string_view::npos; mark = text.find(kSpaceMark)) {
    result.append(text.substr(0, mark)).push_back(' ');
    text.remove_prefix(mark + kSpaceMark.size());
  }
  return result.append(text);
}

}  // namespace nybble
