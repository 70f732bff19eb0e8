#include "text/tokenizer/tokenizer_document.h"

#include <utility>

#include "base/error.h"
#include "base/files.h"
#include "base/json_value.h"
#include "text/tokenizer/vocabulary.h"

namespace nybble {
namespace {

constexpr size_t kMaxDepth = 32;

// Takes the events of nlohmann's SAX parser.
class DocumentBuilder {
 public:
  DocumentBuilder(TokenizerDocument& document, Json& root, std::string origin)
      : document_(document), root_(root), origin_(std::move(origin)) {}

  bool null() { return add(nullptr); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(int64_t value) { return add(value); }
  bool number_float(double value, const std::string& /*text*/) { return add(value); }
  bool binary(Json::binary_t& /*value*/) { return false; }

  bool number_unsigned(uint64_t value) {
    if (place_ != Place::kVocabulary || value >= Vocabulary::kMaxSize) return add(value);
    document_.tokens.push_back(key_);
    document_.token_ids.push_back(static_cast<int32_t>(value));
    return true;
  }

  bool string(std::string& value) {
    if (place_ == Place::kMergePair) {
      document_.merge_halves.push_back(value);
    } else if (place_ == Place::kMerges) {
      add_joined_merge(value);
    } else {
      add(value);
    }
    return true;
  }

  bool key(std::string& name) {
    if (open_.size() == 1) in_model_ = name == "model";
    key_ = name;
    return true;
  }

  bool start_object(size_t /*size*/) {
    const bool is_vocabulary = at_model_key("vocab");
    open(Json::object());
    if (is_vocabulary) place_ = Place::kVocabulary;
    return true;
  }

  bool start_array(size_t /*size*/) {
    if (place_ == Place::kMerges) {
      place_ = Place::kMergePair;
      return true;
    }
    const bool is_merges = at_model_key("merges");
    open(Json::array());
    if (is_merges) place_ = Place::kMerges;
    return true;
  }

  bool end_object() { return close(); }

  bool end_array() {
    if (place_ != Place::kMergePair) return close();
    if (document_.merge_halves.size() != 2 * (merges_ + 1)) reject_merge();
    ++merges_;
    place_ = Place::kMerges;
    return true;
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/, const Json::exception& error) {
    const std::string_view reason = error.what();
    fail("{} is not valid JSON: {}", origin_, reason.substr(reason.find("] ") + 2, 160));
  }

 private:
  enum class Place { kTree, kVocabulary, kMerges, kMergePair };

  bool at_model_key(std::string_view name) const { return in_model_ && open_.size() == 2 && key_ == name; }

  [[noreturn]] void reject_merge() const { fail("{}: model.merges[{}] must be two tokens", origin_, merges_); }

  void add_joined_merge(std::string_view merge) {
    if (merge.starts_with("#version")) return;
    const size_t space = merge.find(' ');
    if (space == std::string_view::npos || space != merge.rfind(' ')) reject_merge();
    document_.merge_halves.push_back(merge.substr(0, space));
    document_.merge_halves.push_back(merge.substr(space + 1));
    ++merges_;
  }

  Json& insert(Json value) {
    if (place_ == Place::kVocabulary) {
      fail("{}: model.vocab must give {} an id from 0 to {}", origin_, Json(key_).dump(), Vocabulary::kMaxSize - 1);
    }
    if (place_ != Place::kTree) reject_merge();
    if (open_.empty()) return root_ = std::move(value);
    Json& parent = *open_.back();
    return parent.is_array() ? parent.emplace_back(std::move(value)) : parent[key_] = std::move(value);
  }

  bool add(Json value) {
    insert(std::move(value));
    return true;
  }

  void open(Json container) {
    if (open_.size() == kMaxDepth) fail("{} nests more than {} levels deep", origin_, kMaxDepth);
    open_.push_back(&insert(std::move(container)));
  }

  bool close() {
    open_.pop_back();
    place_ = Place::kTree;
    return true;
  }

  TokenizerDocument& document_;
  Json& root_;
  std::string origin_;
  std::vector<Json*> open_;
  std::string key_;
  Place place_ = Place::kTree;
  bool in_model_ = false;
  size_t merges_ = 0;
};

}  // namespace

TokenizerDocument TokenizerDocument::load(const std::filesystem::path& path) {
  const MappedFile file(path);
  TokenizerDocument document;
  Json root;
  DocumentBuilder builder(document, root, path.string());
  Json::sax_parse(file.bytes().begin(), file.bytes().end(), &builder);
  document.settings = Setting(std::move(root), path.string());
  return document;
}

}  // namespace nybble
