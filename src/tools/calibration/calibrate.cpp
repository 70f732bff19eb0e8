#include "tools/calibration/calibrate.h"

#include <numeric>

#include "backends/reference/emulation.h"
#include "backends/reference/host_backend.h"
#include "backends/registry/registry.h"
#include "base/error.h"
#include "base/log.h"
#include "base/progress.h"
#include "checkpoint/dialects/names.h"
#include "engine/engine.h"
#include "tools/calibration/blas.h"
#include "tools/calibration/fit.h"
#include "tools/calibration/sites.h"
#include "tools/calibration/static_scales.h"

namespace nybble {
namespace {

using reference::HostBackend;

// The inputs of one GEMM, after its norm.
struct Observation {
  int size = 0;
  HostBuffer copy;  // unless the rows are those of the step
  std::vector<std::vector<InputRow>> members;
  std::vector<InputRow> tokens;  // all of them, if the members are experts that choose among the same rows
};

// Trained models have a few tokens whose activations are thousands of times the others'. The norms that follow scale
// their errors down as much. Left as they are, those rows would have error feedback spend all other rows' accuracy.
void temper_massive_rows(std::span<InputRow> rows, size_t size, ThreadPool& pool) {
  constexpr double kMaxOverMedian = 3;
  std::vector<double> lengths(rows.size());
  pool.run(static_cast<int>(rows.size()), [&](int index, int) {
    const float* values = rows[index].values;
    const double length = std::sqrt(
        std::transform_reduce(values, values + size, 0.0, std::plus(), [](double value) { return value * value; }));
    lengths[index] = std::isfinite(length) ? length : 0;
  });
  std::vector<double> sorted = lengths;
  std::ranges::nth_element(sorted, sorted.begin() + std::ssize(sorted) / 2);
  const double longest = kMaxOverMedian * sorted[sorted.size() / 2];
  for (size_t i = 0; i < rows.size(); ++i) {
    if (longest > 0 && lengths[i] > longest) rows[i].weight *= static_cast<float>(longest / lengths[i]);
  }
}

Observation observe(HostBackend& backend, const GroupedLinear& grouped, Matrix input, int tokens, bool outlives_call) {
  const int rows = tokens * grouped.pairs_a_token() / grouped.pairs_an_input();
  const size_t size = input.columns;
  Observation seen{input.columns};
  if (grouped.norm || outlives_call) {
    seen.copy = HostBuffer(sizeof(float) * rows * size, HostBuffer::Pages::kHuge);
    const Matrix stored = std::exchange(input, {seen.copy.as<void>(), Element::kF32, seen.size, seen.size});
    backend.pool().run(rows, [&](int row, int) {
      std::copy_n(stored.row<float>(row), size, input.row<float>(row));
      if (grouped.norm) reference::normalize(*grouped.norm, {input.row<float>(row), size});
    });
  }
  // Every later token attends to a sequence's first, so its errors count for more.
  std::vector<float> weights(tokens, 1);
  for (const SequenceSpan& sequence : backend.step().sequences)
    weights[sequence.first_row] = std::sqrt(1 + sequence.rows / 16.0F);
  std::vector<InputRow> all(rows);
  for (int row = 0; row < rows; ++row) all[row] = {input.row<float>(row), weights[row / (rows / tokens)]};
  temper_massive_rows(all, size, backend.pool());
  if (!grouped.routing) {
    seen.members.push_back(std::move(all));
    return seen;
  }
  const reference::Routes& routes = backend.routes();
  seen.members.resize(grouped.members.size());
  for (int pair = 0; pair < tokens * grouped.pairs_a_token(); ++pair) {
    const InputRow& row = all[pair / grouped.pairs_an_input()];
    seen.members[routes.choices[pair]].push_back({row.values, row.weight * routes.weights[pair]});
  }
  if (grouped.norm || grouped.reads_tokens) seen.tokens = std::move(all);
  return seen;
}

class Calibrator {
 public:
  Calibrator(const FloatModel& model, QuantizedModules& modules, Additions& additions, bool measures_kv)
      : floats_(model.checkpoint),
        modules_(modules),
        additions_(additions),
        measures_kv_(measures_kv),
        accelerator_(model.accelerator),
        sites_(find_sites(model.program, floats_, TensorStore(model.folder), modules)) {
    for (const auto& [key, site] : sites_) {
      for (const std::vector<std::string>& member : site.members) {
        for (const std::string& name : member) total_bytes_ += bytes_of(name);
      }
    }
    for (const auto& [name, module] : modules) {
      if (!is_embedding_table(name)) unseen_.insert(name);
    }
  }

  void visit(HostBackend& backend, const std::string& key, const GroupedLinear& grouped, const Matrix& input,
             int tokens) {
    auto entry = sites_.extract(key);
    if (!entry) return;
    Observation seen = observe(backend, grouped, input, tokens, entry.mapped().is_feeder);
    Pending own{std::move(entry.mapped()), std::move(seen)};
    if (own.site.is_feeder) {
      waiting_.emplace(key, std::move(own));
      return;
    }
    const std::unique_ptr<DenseAlgebra> on_host = blas::algebra_on(backend.pool());
    const Workers workers{backend.pool(), accelerator_ != nullptr ? accelerator_->algebra() : *on_host};
    const Reader reader{own.site.values, fit_site(own, {}, workers)};
    if (auto feeder = waiting_.extract(own.site.feeder)) fit_site(feeder.mapped(), reader, workers);
  }

  void visit_attention(HostBackend& backend, const std::string& module, const AttentionLayer& layer,
                       const Matrix& qkv) {
    if (measures_kv_) additions_.kv_scales[module] = measure_kv(backend.step(), module, layer, qkv);
    // MLA's expansion is folded into other matrices. Its input is the latent, with which the cached key ends.
    const std::string expansion = module + ".kv_b_proj";
    if (!sites_.contains(expansion)) return;
    const int end = layer.problem.index_column();
    const Matrix latent = qkv.slice({end - modules_.at(expansion).source->columns(), end});
    visit(backend, expansion, {}, latent, backend.step().rows());
  }

  Accelerator* accelerator() const { return accelerator_; }

  void finish() {
    if (!unseen_.empty()) {
      notice("{} of the layers, such as {}, run in another form, so they are rounded without calibration",
             unseen_.size(), *unseen_.begin());
    }
    // Nothing has measured their inputs.
    for (const std::string& name : unseen_) {
      std::optional<ActivationRounding>& rounding = modules_.at(name).scheme.activations;
      if (rounding && rounding->has_stored_scale()) rounding.reset();
    }
    if (offered_ > 0) notice("--rotation helped {} of the {} GEMMs that could go without it", rotated_, offered_);
    if (unchosen_ > 0) notice("no token chose {} of the experts; more --calibration-tokens would help them", unchosen_);
  }

 private:
  struct Pending {
    Site site;
    Observation seen;
  };

  // The site that reads a feeder's outputs, and what each of its members wants done to them.
  struct Reader {
    std::string values;  // empty for a down projection
    std::vector<InputChange> changes;

    void apply(size_t member, std::vector<FitMatrix>& matrices) const {
      if (changes.empty()) return;
      const auto& [scales, rotation] = changes[member];
      if (values.empty()) matrices.back().row_divisors = scales;
      for (FitMatrix& matrix : matrices) {
        if (matrix.module == values && rotation.is_folded) matrix.floats = with_rotated_outputs(matrix, rotation.size);
      }
    }
  };

  std::vector<InputRotation> rotations_for(const Site& site, const Scheme& scheme) const {
    const InputRotation asked{scheme.transform.rotation ? scheme.transform.rotation->size() : 0};
    if (!site.is_alone) return {asked};
    std::vector<InputRotation> rotations(1);
    // The scales of the cache are measured on the values as they were.
    if (site.values_rotation != 0 && !measures_kv_) rotations.push_back({site.values_rotation, true});
    if (asked.size != 0) rotations.push_back(asked);
    return rotations;
  }

  uint64_t bytes_of(const std::string& name) const {
    const WeightSource& source = *modules_.at(name).source;
    return source.format().packed_bytes(source.rows(), source.columns());
  }

  // Experts share one scale, since the few tokens of one say little about its range.
  void store_input_scale(const Site& site, float largest_input) {
    for (const std::vector<std::string>& member : site.members) {
      for (const std::string& name : member) {
        std::optional<ActivationRounding>& rounding = modules_.at(name).scheme.activations;
        if (rounding && rounding->has_stored_scale())
          rounding->stored_scale = stored_scale_for(*rounding, largest_input);
      }
    }
  }

  // A feeder's weights have not been read yet, and may be the cause.
  [[noreturn]] void name_damage(const Site& site, size_t member) {
    if (const auto feeder = waiting_.find(site.feeder); feeder != waiting_.end()) {
      for (const std::string& name : feeder->second.site.members[member])
        require_finite({name, floats_of(floats_, name, *modules_.at(name).source)});
    }
    fail("the inputs of {} are not finite; the weights before it may be damaged", site.members[member].front());
  }

  FitProblem problem_of(const Pending& pending, size_t member, const Reader& reader, const Moments* of_all,
                        const Workers& workers) {
    const Site& site = pending.site;
    const std::vector<std::string>& names = site.members[member];
    const std::vector<InputRow>& rows = pending.seen.members[member];
    const ModuleWeights& first = modules_.at(names.front());
    FitProblem problem{first.scheme, {}, Moments::of(rows, pending.seen.size, workers), rows};
    if (of_all != nullptr) problem.moments.lean_on(*of_all);
    if (!problem.moments.is_finite()) name_damage(site, member);
    if (problem.moments.is_empty()) ++unchosen_;
    problem.moments.damp();
    if (is_embedding_table(names.front())) problem.moments.weigh_weights(0.25F);
    for (const std::string& name : names)
      problem.matrices.push_back({name, floats_of(floats_, name, *modules_.at(name).source)});
    reader.apply(member, problem.matrices);
    if (site.norm) problem.snap_scales = [&site](std::span<float> own) { site.norm->snap(own); };
    if (!site.feeder.empty() && site.values.empty()) problem.snap_scales = [](std::span<float>) {};
    // Other engines may fuse these with modules of another GEMM, and then want one outer scale.
    if (!site.is_alone && !site.is_feeder) problem.outer_scale = first.source->outer_scale();
    problem.rotations = rotations_for(site, problem.scheme);
    return problem;
  }

  // Returns what each member wants done to its inputs.
  std::vector<InputChange> fit_site(const Pending& pending, const Reader& reader, const Workers& workers) {
    const auto& [site, seen] = pending;
    std::optional<Moments> of_all;
    if (!seen.tokens.empty()) of_all = Moments::of(seen.tokens, seen.size, workers);
    // Experts run in one GEMM, so the busiest chooses the rotation of all.
    std::vector<size_t> order(site.members.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(), [&](size_t index) { return pending.seen.members[index].size(); });
    std::optional<InputRotation> chosen;
    std::vector<InputChange> changes(site.members.size());
    float largest_input = 0;
    for (const size_t index : order) {
      const std::vector<std::string>& names = site.members[index];
      if (names.empty()) continue;
      FitProblem problem = problem_of(pending, index, reader, of_all ? &*of_all : nullptr, workers);
      if (chosen) problem.rotations = {*chosen};
      Fit fit = fit_matrices(problem, workers);
      const bool is_online = fit.change.rotation.size != 0 && !fit.change.rotation.is_folded;
      if (!chosen && site.is_alone && problem.scheme.transform.rotation) {
        ++offered_;
        rotated_ += is_online ? 1 : 0;
      }
      chosen = fit.change.rotation;
      if (!is_online) problem.scheme.transform.rotation.reset();
      for (size_t i = 0; i < names.size(); ++i) {
        modules_.at(names[i]) = {problem.scheme, fit.matrices[i]};
        unseen_.erase(names[i]);
        progress_.update(done_bytes_ += bytes_of(names[i]), total_bytes_);
      }
      changes[index] = std::move(fit.change);
      largest_input = std::max(largest_input, fit.largest_input);
    }
    store_input_scale(site, largest_input);
    for (int i = 0; site.norm && i < seen.size; ++i)
      additions_.norms[site.norm->tensor].push_back(site.norm->stored_for(i, changes.front().scales[i]));
    return changes;
  }

  Checkpoint& floats_;
  QuantizedModules& modules_;
  Additions& additions_;
  bool measures_kv_;
  Accelerator* accelerator_;
  std::map<std::string, Site> sites_;  // that are yet to be seen
  std::map<std::string, Pending> waiting_;
  std::set<std::string> unseen_;
  int unchosen_ = 0;
  int offered_ = 0;  // sites that could keep an online rotation or drop it
  int rotated_ = 0;
  ProgressBar progress_{"Calibrating"};
  uint64_t total_bytes_ = 0;
  uint64_t done_bytes_ = 0;
};

// Ends the step at the head, since nothing needs the logits of so many rows.
struct ReachedHead : std::exception {};

// Shows its inputs to the calibrator, and holds its weights only while it runs.
class PassingLinear : public Linear {
 public:
  PassingLinear(Backend& backend, const LinearSlot& slot, Calibrator& calibrator, int tokens)
      : backend_(dynamic_cast<HostBackend&>(backend)),
        slot_{slot.modules, slot.grouped, slot.role, slot.origin, slot.selection},
        calibrator_(calibrator),
        tokens_(tokens) {}

  void apply(const Matrix& input, const Matrix& output, int tokens) override {
    if (slot_.role != GemmRole::kFolded) {
      if (tokens != tokens_) fail("{} got {} of the {} calibration tokens", slot_.modules.front(), tokens, tokens_);
      calibrator_.visit(backend_, slot_.modules.front(), slot_.grouped, input, tokens);
    }
    if (slot_.role == GemmRole::kHead) throw ReachedHead();
    if (Accelerator* gpu = calibrator_.accelerator(); gpu != nullptr && !slot_.grouped.routing)
      return gpu->multiply(slot_.grouped, input, output, tokens, backend_.pool());
    load()->apply(input, output, tokens);
  }
  void look_up(const Matrix& output, int first_token) override { load()->look_up(output, first_token); }

 private:
  std::unique_ptr<Linear> load() const { return slot_.selection.load(backend_, slot_.grouped); }

  HostBackend& backend_;
  LinearSlot slot_;
  Calibrator& calibrator_;
  int tokens_;
};

// Shows its input to the calibrator.
class WatchedAttention : public Attention {
 public:
  WatchedAttention(Backend& backend, const AttentionSlot& slot, Calibrator& calibrator)
      : backend_(dynamic_cast<HostBackend&>(backend)),
        module_(slot.module),
        layer_(slot.layer),
        kernel_(slot.selection.load(backend, slot.layer)),
        calibrator_(calibrator) {}

  void allocate_cache(int pages) override { kernel_->allocate_cache(pages); }
  void apply(const Matrix& qkv, const Matrix& output) override {
    calibrator_.visit_attention(backend_, module_, layer_, qkv);
    kernel_->apply(qkv, output);
  }

 private:
  HostBackend& backend_;
  std::string module_;
  AttentionLayer layer_;
  std::unique_ptr<Attention> kernel_;
  Calibrator& calibrator_;
};

class PassingLoader : public KernelLoader {
 public:
  PassingLoader(Calibrator& calibrator, int tokens) : calibrator_(calibrator), tokens_(tokens) {}

  std::unique_ptr<Linear> linear(Backend& backend, const LinearSlot& slot) const override {
    return std::make_unique<PassingLinear>(backend, slot, calibrator_, tokens_);
  }
  std::unique_ptr<Attention> attention(Backend& backend, const AttentionSlot& slot) const override {
    return std::make_unique<WatchedAttention>(backend, slot, calibrator_);
  }

 private:
  Calibrator& calibrator_;
  int tokens_;
};

Plan plan_one_step(const FloatModel& model, const Sequences& text) {
  EngineOptions options = model.options;
  options.longest_sequence = longest_of(text);
  options.max_num_seqs = static_cast<int>(text.size());
  options.max_num_batched_tokens = count_tokens(text);
  // The plan counts on all weights being in memory, which they never are.
  Platform platform = detect_platform("cpu");
  const Description description = describe_rank(model.folder, platform, options, 0);
  for (const LinearSlot& slot : description.model->linears) platform.memory_bytes += slot.selection.bytes;
  Plan plan = draft_plan(model.folder, platform, options);
  if (!plan.fits())
    fail("memory does not hold the activations of {} tokens; lower --calibration-tokens", count_tokens(text));
  // So that the last MLP and the head see every row. The logits get only address space.
  plan.backend.limits.outputs = plan.backend.limits.rows;
  return plan;
}

}  // namespace

void calibrate(const FloatModel& model, const Sequences& text, QuantizedModules& modules, Additions& additions,
               bool measures_kv) {
  Calibrator calibrator(model, modules, additions, measures_kv);
  Engine engine(plan_one_step(model, text), PassingLoader(calibrator, count_tokens(text)));
  for (const std::vector<int32_t>& tokens : text)
    engine.add({.prompt = tokens, .score = [](int, std::span<const float>) {}});
  try {
    engine.step();
  } catch (const ReachedHead&) {
    return calibrator.finish();
  }
  fail("calibration did not reach the model's head");
}

}  // namespace nybble
