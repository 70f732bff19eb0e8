#include <algorithm>
#include <tuple>

#include "compile/passes.h"

namespace nybble {
namespace {

// The nodes from the first that uses a value to the last. Empty for one that none does.
std::vector<Range> lifetimes_of(const Program& program) {
  const int end = static_cast<int>(program.nodes.size());
  std::vector<Range> lifetimes(program.values.size());
  for (int index = 0; index < end; ++index) {
    const Node& node = program.nodes[index];
    const auto use = [&](const View& view) {
      Range& lifetime = lifetimes[view.value];
      // What is read before it is written comes from an earlier step, and must outlast every node.
      const bool is_carried = node.reads(view.value) && !node.op->is_collective();
      if (lifetime.size() == 0) lifetime = is_carried ? Range{0, end} : Range{index, index};
      lifetime.end = std::max(lifetime.end, index + 1);
    };
    std::ranges::for_each(node.inputs, use);
    use(node.output);
  }
  return lifetimes;
}

}  // namespace

int stride_of(const Value& value) { return value.is_dense ? value.columns : round_up(value.columns, kRowAlignment); }

// In the order of their births, each takes the free buffer that must grow least, and of those the smallest.
BufferLayout lay_out_buffers(const Program& program) {
  const std::vector<Range> lifetimes = lifetimes_of(program);
  std::vector<int> order;
  for (int index = 0; index < std::ssize(program.values); ++index) {
    if (lifetimes[index].size() > 0 && program.values[index].type != ValueType::kRoutes) order.push_back(index);
  }
  std::ranges::stable_sort(order, {}, [&](int index) { return lifetimes[index].begin; });

  BufferLayout layout{.buffer_of_value = std::vector<int>(program.values.size(), -1)};
  std::vector<int> free_from;
  for (const int index : order) {
    const Value& value = program.values[index];
    const int size = value.rows_each * stride_of(value);
    const auto cost = [&](int buffer) {
      const int room = layout.buffers[buffer].row_size;
      return std::pair(std::max(size - room, 0), room);
    };
    int best = -1;
    for (int buffer = 0; buffer < std::ssize(layout.buffers); ++buffer) {
      const BufferLayout::Buffer& own = layout.buffers[buffer];
      const bool suits =
          std::tie(own.type, own.of_outputs, own.on_host) == std::tie(value.type, value.of_outputs, value.on_host);
      if (suits && free_from[buffer] <= lifetimes[index].begin && (best < 0 || cost(buffer) < cost(best)))
        best = buffer;
    }
    if (best < 0) {
      best = static_cast<int>(layout.buffers.size());
      layout.buffers.push_back({value.type, value.of_outputs, value.on_host});
      free_from.push_back(0);
    }
    layout.buffers[best].row_size = std::max(layout.buffers[best].row_size, size);
    free_from[best] = lifetimes[index].end;
    layout.buffer_of_value[index] = best;
  }
  return layout;
}

}  // namespace nybble
