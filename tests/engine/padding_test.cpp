#include "engine/padding.h"

#include <gtest/gtest.h>

#include <set>

namespace nybble {
namespace {

constexpr StepLimits kPaddedLimits = {.rows = 8192, .sequences = 250, .outputs = 250, .context = 4096, .kv_kinds = 2};
constexpr std::array kPools = {KvKind{0, 900}, KvKind{128, 700}};

Step decode_step(int rows) {
  Step step;
  for (int row = 0; row < rows; ++row) {
    step.tokens.push_back(row + 1);
    step.sequences.push_back({row, 1, 5, 2 * row});
    step.pages.insert(step.pages.end(), {row, row});
    step.output_rows.push_back(row);
    step.sampling.push_back({.temperature = 1});
    step.loaded_slots.push_back(row);
    step.stored_slots.push_back(row);
  }
  return step;
}

TEST(Padding, BucketsAreFewWasteLittleAndKeepToTheLimits) {
  std::set<int> buckets;
  for (int rows = 1; rows <= kPaddedLimits.sequences; ++rows) {
    const int bucket = bucket_of_rows(rows, kPaddedLimits);
    EXPECT_GE(bucket, rows);
    EXPECT_LT(bucket, rows + (rows <= 16 ? 1 : 16));
    buckets.insert(bucket);
  }
  EXPECT_EQ(buckets.size(), 38);
  EXPECT_EQ(*buckets.rbegin(), kPaddedLimits.sequences);
}

TEST(Padding, AddedRowsTouchNoPageOrSlotOfASequence) {
  Step padded;
  ASSERT_TRUE(pad_to_bucket(decode_step(19), kPaddedLimits, kPools, padded));
  ASSERT_EQ(padded.rows(), 24);
  ASSERT_EQ(padded.sequences.size(), 24);
  EXPECT_EQ(padded.sampling.size(), 24);
  for (int row = 0; row < padded.rows(); ++row) {
    const SequenceSpan& span = padded.sequences[row];
    EXPECT_EQ(span.first_row, row);
    EXPECT_EQ(padded.output_rows.at(row), row);
    EXPECT_EQ(padded.pages.at(span.page_table(0)), row < 19 ? row : 900);
    EXPECT_EQ(padded.pages.at(span.page_table(1)), row < 19 ? row : 700);
    EXPECT_EQ(padded.loaded_slots.at(row), row < 19 ? row : -1);
    EXPECT_EQ(padded.stored_slots.at(row), row < 19 ? row : -1);
  }
}

TEST(Padding, LeavesFullBucketsAndPromptsAlone) {
  Step padded;
  EXPECT_FALSE(pad_to_bucket(decode_step(24), kPaddedLimits, kPools, padded));
  Step with_prompt = decode_step(19);
  with_prompt.tokens.push_back(3);
  ++with_prompt.sequences.back().rows;
  EXPECT_FALSE(pad_to_bucket(with_prompt, kPaddedLimits, kPools, padded));
}

}  // namespace
}  // namespace nybble
