#include "formats/derived_weights.h"

#include <algorithm>

namespace nybble {
namespace {

// Rows that shared their scales need no longer be neighbours.
WeightFormat by_rows(WeightFormat format) {
  if (format.has_blocks()) format.shared_rows = 1;
  return format;
}

// Whole blocks, such as the rows of heads, stay blocks, so that one kernel can take them with their neighbours.
WeightFormat format_of_selection(const WeightFormat& format, const std::vector<int>& rows) {
  const int side = format.shared_rows;
  bool keeps_blocks = side > 1;
  for (int i = 0; keeps_blocks && i < std::ssize(rows); ++i) keeps_blocks = rows[i] / side == rows[i - i % side] / side;
  return keeps_blocks ? format : by_rows(format);
}

}  // namespace

SelectedRows::SelectedRows(std::shared_ptr<const WeightSource> whole, std::vector<int> rows)
    : WeightSource(format_of_selection(whole->format(), rows), static_cast<int>(rows.size()), whole->columns()),
      whole_(std::move(whole)),
      row_of_([rows = std::move(rows)](int row) { return rows[row]; }) {}

SelectedRows::SelectedRows(std::shared_ptr<const WeightSource> whole, int first, int count, int step)
    : WeightSource(by_rows(whole->format()), count, whole->columns()),
      whole_(std::move(whole)),
      row_of_([=](int row) { return first + row * step; }) {}

void SelectedRows::read(Range rows, Range columns, WeightPanel& panel) const {
  panel.reshape(format(), rows.size(), columns.size());
  if (rows.size() == 0) return;
  Range span = {whole_->rows(), 0};
  for (int row = rows.begin; row < rows.end; ++row)
    span = {std::min(span.begin, row_of_(row)), std::max(span.end, row_of_(row) + 1)};
  thread_local WeightPanel kept;
  // Taken out while in use, since the whole may be a selection too.
  WeightPanel spanned = std::move(kept);
  whole_->read(span, columns, spanned);
  for (int row = 0; row < rows.size(); ++row) panel.copy_rows(spanned, row_of_(rows.begin + row) - span.begin, 1, row);
  kept = std::move(spanned);
}

SlicedWeights::SlicedWeights(std::shared_ptr<const WeightSource> whole, Range rows, Range columns)
    : WeightSource(
          rows.begin % std::max(1, whole->format().shared_rows) == 0 ? whole->format() : by_rows(whole->format()),
          rows.size(), columns.size()),
      whole_(std::move(whole)),
      first_row_(rows.begin),
      first_column_(columns.begin) {}

void SlicedWeights::read(Range rows, Range columns, WeightPanel& panel) const {
  whole_->read({first_row_ + rows.begin, first_row_ + rows.end},
               {first_column_ + columns.begin, first_column_ + columns.end}, panel);
  panel.format = format();
}

void ComputedWeights::read(Range rows, Range columns, WeightPanel& panel) const {
  std::vector<float> whole(size_t{1} * rows.size() * this->columns());
  fill_(rows, whole.data());
  panel.reshape(format(), rows.size(), columns.size());
  for (size_t row = 0; row < rows.size(); ++row) {
    std::copy_n(&whole[row * this->columns() + columns.begin], columns.size(),
                panel.values.data() + panel.index(row, 0));
  }
}

void IdentityWeights::read(Range rows, Range columns, WeightPanel& panel) const {
  panel.reshape(format(), rows.size(), columns.size());
  std::ranges::fill(panel.scales, 1);
  std::ranges::fill(panel.codes, 0);
  std::ranges::fill(panel.values, 0);
  for (int i = std::max(rows.begin, columns.begin); i < std::min(rows.end, columns.end); ++i) {
    const size_t at = panel.index(i - rows.begin, i - columns.begin);
    if (format().has_scales()) {
      panel.codes[at] = encode(format().element, 1);
    } else {
      panel.values[at] = 1;
    }
  }
}

}  // namespace nybble
