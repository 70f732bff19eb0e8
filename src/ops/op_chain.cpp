#include "ops/op_chain.h"

#include <algorithm>

#include "base/error.h"
#include "base/strings.h"

namespace nybble {

OpProblem OpChain::of(std::vector<OpProblem> links) {
  OpProblem whole{nullptr, {links.front().inputs.front()}, links.back().output};
  for (const OpProblem& link : links) {
    if (!link.inputs.empty()) whole.inputs.insert(whole.inputs.end(), link.inputs.begin() + 1, link.inputs.end());
  }
  whole.op = std::make_shared<OpChain>(std::move(links));
  return whole;
}

OpChain::OpChain(std::vector<OpProblem> links) : links_(std::move(links)) {
  for (const OpProblem& link : links_) name_.append(name_.empty() ? "" : "+").append(link.op->name());
}

std::string OpChain::describe() const {
  std::vector<std::string> details;
  for (const OpProblem& link : links_) {
    if (std::string own = link.op->describe(); !own.empty()) details.push_back(std::move(own));
  }
  return join(details, "; ");
}

int64_t OpChain::state_floats() const {
  int64_t floats = 0;
  for (const OpProblem& link : links_) floats += link.op->state_floats();
  return floats;
}

// A slot holds the links' states one after another, and each link works on a copy of its own.
void OpChain::reference(const OpCall& call, const OpHost& host) const {
  const int slots = state_floats() == 0 ? 0
                                        : 1 + std::max(std::ranges::max(host.step->loaded_slots),
                                                       std::ranges::max(host.step->stored_slots));
  std::vector<std::vector<float>> between;
  Matrix last = call.inputs.front();
  auto next_input = call.inputs.begin() + 1;
  int64_t first = 0;
  for (const OpProblem& link : links_) {
    std::vector<Matrix> inputs = {last};
    while (inputs.size() < link.inputs.size()) inputs.push_back(*next_input++);
    const int columns = link.output.columns;
    last = &link == &links_.back()
               ? call.output
               : Matrix{between.emplace_back(size_t{1} * call.rows * columns).data(), Element::kF32, columns, columns};
    if (link.inputs.empty()) {
      for (int row = 0; row < call.rows; ++row) std::copy_n(inputs[0].row<float>(row), columns, last.row<float>(row));
      inputs.clear();
    }

    const int64_t floats = link.op->state_floats();
    std::vector<float> state(slots * floats);
    const auto place_of = [&](int slot) { return host.state + slot * state_floats() + first; };
    for (int slot = 0; slot < slots; ++slot) std::copy_n(place_of(slot), floats, state.data() + slot * floats);
    link.op->reference({inputs, last, call.rows}, {host.pool, host.step, floats > 0 ? state.data() : host.state});
    for (int slot = 0; slot < slots; ++slot) std::copy_n(state.data() + slot * floats, floats, place_of(slot));
    first += floats;
  }
}

PortableLaunch OpChain::launch(const OpCall& /*call*/, int /*sequences*/) const {
  fail("{} has no portable kernel", name_);
}

std::span<const OpProblem> links_of(const OpProblem& problem) {
  const auto* chain = dynamic_cast<const OpChain*>(problem.op.get());
  return chain != nullptr ? std::span(chain->links()) : std::span(&problem, 1);
}

}  // namespace nybble
