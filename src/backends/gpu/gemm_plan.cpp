#include "backends/gpu/gemm_plan.h"

namespace nybble::gpu {
namespace {

bool needs_prologue(const GroupedLinear& grouped, int padded_inputs) {
  const LinearProblem& problem = grouped.problem();
  return grouped.norm || problem.scheme.activations || !problem.scheme.transform.empty() ||
         padded_inputs != problem.inputs;
}

}  // namespace

std::vector<int32_t> places_of_members(const GroupedLinear& grouped) {
  std::vector<int32_t> places(grouped.members.size(), -1);
  int next = 0;
  for (const int member : grouped.present()) places[member] = next++;
  return places;
}

ProloguePlan::ProloguePlan(const GroupedLinear& grouped, int padded_inputs)
    : is_needed(needs_prologue(grouped, padded_inputs)),
      is_for_each_pair(is_needed && !grouped.has_one_scheme()),
      rows_an_input(is_for_each_pair ? grouped.pairs_an_input() : 1),
      pairs_a_row(grouped.pairs_an_input() / rows_an_input),
      rows_a_token(grouped.pairs_a_token() / pairs_a_row) {
  const std::vector<int> present = grouped.present();
  members.assign(is_for_each_pair ? grouped.members.size() : 1, present.front());
  for (const int member : present) {
    if (is_for_each_pair) members[member] = member;
  }
}

}  // namespace nybble::gpu
