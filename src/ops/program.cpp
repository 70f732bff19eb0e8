#include "ops/program.h"

#include <algorithm>
#include <limits>

#include "base/error.h"

namespace nybble {
namespace {

// Kernels index a token's bytes with an int.
int checked_columns(int64_t columns, int rows_each) {
  if (columns * rows_each > std::numeric_limits<int>::max() / 16)
    fail("a layer with {} activations a token is too wide", columns * rows_each);
  return static_cast<int>(columns);
}

}  // namespace

bool Node::reads(int value) const {
  return std::ranges::count(inputs, value, &View::value) > 0 || (op->accumulates() && output.value == value);
}

View Program::add_value(Value value) {
  const int columns = checked_columns(value.columns, value.rows_each);
  values.push_back(std::move(value));
  return {static_cast<int>(values.size()) - 1, {0, columns}};
}

int Program::add_axis(const ShardAxis& axis) {
  axes.push_back(axis);
  return static_cast<int>(axes.size()) - 1;
}

int Program::count_of(int axis, Run::Per per) const {
  if (per == Run::Per::kOnce) return 1;
  return per == Run::Per::kUnit ? axes[axis].units : axes[axis].groups;
}

View Program::add_sharded(std::string name, int axis, std::vector<Run> runs, ValueType type) {
  int64_t columns = 0;
  for (const Run& run : runs) columns += int64_t{run.columns} * count_of(axis, run.per);
  return add_value({std::move(name), type, checked_columns(columns, 1), 1, false, axis, std::move(runs)});
}

void Program::set_rows_each(const View& whole, int rows) {
  checked_columns(whole.size(), rows);
  value_of(whole).rows_each = rows;
}

View Program::runs_of(View whole, Range runs) const {
  const Value& value = value_of(whole);
  Range columns;
  for (int i = 0; i < runs.end; ++i) {
    columns.end += value.runs[i].columns * count_of(value.axis, value.runs[i].per);
    if (i < runs.begin) columns.begin = columns.end;
  }
  return {whole.value, columns};
}

int Program::kv_kind(int window) {
  const auto kind = std::ranges::find(kv_windows, window) - kv_windows.begin();
  if (kind == std::ssize(kv_windows)) kv_windows.push_back(window);
  return static_cast<int>(kind);
}

}  // namespace nybble
