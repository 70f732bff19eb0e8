// The ops that have no weights.

#include <cmath>

#include "backends/reference/emulation.h"
#include "kernels/rig.h"

namespace nybble::test {
namespace {

using enum Element;

constexpr int kFrameRows = 3;
constexpr int kColumns = 1301;
constexpr Range kOwn = {5, 5 + kColumns};  // of a frame

class RowOps : public DeviceTest {
 protected:
  // Runs `op` on a slice of a poisoned frame. Fails the test if anything else is written.
  static std::vector<float> framed(const Rig& rig, Element type, FunctionRef<void(const Matrix&)> op) {
    const Matrix frame = rig.poisoned(type, kFrameRows + 1, kOwn.end + 3);
    op(frame.slice(kOwn));
    const std::vector<float> all = rig.read(frame, kFrameRows + 1);
    EXPECT_EQ(std::ranges::count_if(all, [](float value) { return !std::isnan(value); }), kFrameRows * kColumns);
    return rig.read(frame.slice(kOwn), kFrameRows);
  }

  std::vector<float> values_ = random_values(kFrameRows * kColumns, 1);
};

TEST_P(RowOps, CopyBetweenAnyTypesAndAlignments) {
  const Rig rig(platforms_.front(), {});
  for (const Element from : {kF32, rig->activation_type()}) {
    for (const Element to : {kF32, rig->activation_type()}) {
      const Matrix source = rig.matrix(from, kColumns, values_);
      EXPECT_EQ(framed(rig, to, [&](const Matrix& slice) { rig->copy(source, slice, kFrameRows, {}); }), values_);
    }
  }
}

TEST_P(RowOps, NormInPlace) {
  const Rig rig(platforms_.front(), {});
  const RmsNorm norm{random_values(kColumns, 2), 0.1F};
  std::vector<float> expected = values_;
  for (int row = 0; row < kFrameRows; ++row) reference::normalize(norm, {&expected[row * kColumns], kColumns});
  const std::vector<float> actual = framed(rig, kF32, [&](const Matrix& slice) {
    rig->upload(values_, slice);
    rig->copy(slice, slice, kFrameRows, {rig.matrix(kF32, kColumns, norm.weight).row<float>(0), norm.epsilon});
  });
  EXPECT_LT(worst_row_error(actual, expected, kColumns), 1e-6);
}

TEST_P(RowOps, ClearOnlyTheirSlice) {
  const Rig rig(platforms_.front(), {});
  for (const Element type : {kF32, rig->activation_type()}) {
    const std::vector<float> actual = framed(rig, type, [&](const Matrix& slice) {
      rig->clear(slice.slice({0, 0}), kFrameRows + 1);
      rig->clear(slice, kFrameRows);
    });
    EXPECT_EQ(actual, std::vector<float>(values_.size()));
  }
}

TEST_P(RowOps, GateAsAnEpilogueDoes) {
  const Rig rig(platforms_.front(), {});
  const Gating gating = {1.702F, 1.5F, 1};
  const std::vector<float> both = random_values(2 * values_.size(), 3);
  std::vector<float> expected(values_.size());
  for (int i = 0; i < kFrameRows * kColumns; ++i) {
    const float* gate = &both[i + i / kColumns * kColumns];
    expected[i] = reference::gated(gating, gate[0], gate[kColumns]);
  }
  const Element type = rig->activation_type();
  const Matrix output = rig.poisoned(type, kFrameRows, kColumns);
  rig->gate(gating, rig.matrix(type, 2 * kColumns, both), output, kFrameRows);
  EXPECT_LT(worst_row_error(rig.read(output, kFrameRows), expected, kColumns), type == kF32 ? 1e-6 : 0.004);
}

NYBBLE_TEST_ON_DEVICES(RowOps);

}  // namespace
}  // namespace nybble::test
