#include "text/tokenizer/pre_tokenizer.h"

#include <span>
#include <string>

namespace nybble {
namespace {

using PieceVisitor = FunctionRef<void(std::string_view)>;

// The text is a row of parts, each a match or not. Whether two neighbours belong to one piece.
bool stay_together(Split::Behavior behavior, bool left_matches, bool right_matches) {
  switch (behavior) {
    case Split::Behavior::kMergedWithPrevious:
      return !left_matches && right_matches;
    case Split::Behavior::kMergedWithNext:
      return left_matches && !right_matches;
    case Split::Behavior::kContiguous:
      return left_matches == right_matches;
    default:
      return false;
  }
}

void apply(const Split& split, std::string_view text, PieceVisitor visit) {
  ByteRange piece;
  bool last_matches = false;
  const auto finish_piece = [&] {
    const bool removed = last_matches && split.behavior == Split::Behavior::kRemoved;
    if (piece.begin < piece.end && !removed) visit(piece.of(text));
    piece.begin = piece.end;
  };
  const auto add_part = [&](size_t end, bool matches) {
    if (!stay_together(split.behavior, last_matches, matches)) finish_piece();
    piece.end = end;
    last_matches = matches;
  };
  split.pattern.for_each_match(text, [&](ByteRange match) {
    if (piece.end < match.begin) add_part(match.begin, split.invert);
    add_part(match.end, !split.invert);
  });
  if (piece.end < text.size()) add_part(text.size(), split.invert);
  finish_piece();
}

void apply_all(std::span<const Split> splits, std::string_view text, PieceVisitor visit) {
  if (splits.empty()) return visit(text);
  apply(splits.front(), text, [&](std::string_view piece) { apply_all(splits.subspan(1), piece, visit); });
}

}  // namespace

void PreTokenizer::for_each_piece(std::string_view text, PieceVisitor visit) const {
  if (text.empty()) return;
  apply_all(splits, text, [&](std::string_view piece) {
    if (!add_prefix_space || piece.starts_with(' ')) return apply_all(splits_after_prefix, piece, visit);
    apply_all(splits_after_prefix, std::string(" ").append(piece), visit);
  });
}

}  // namespace nybble
