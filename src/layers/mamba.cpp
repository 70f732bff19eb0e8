// The Mamba-2 layer of Nemotron-H and of Granite's hybrids: one GEMM for the gate, x, B, C and the time steps, a short
// convolution, the selective scan, a norm of each group of heads, and out_proj. Ranks share out the heads, each with
// its group's B and C.

#include <cmath>

#include "checkpoint/config.h"
#include "layers/decoder.h"
#include "ops/causal_conv/causal_conv.h"
#include "ops/grouped_rms_norm/grouped_rms_norm.h"
#include "ops/selective_scan/selective_scan.h"

namespace nybble {
namespace {

ScanShape read_scan_shape(const MambaConfig& config) {
  const int heads = read_size(config.heads, 0, 1024);
  const ScanShape shape = {heads, read_size(config.head_dim, config.channels / heads, 1024),
                           read_size(config.groups, 0, heads),
                           read_size(config.state_dim, 0, SelectiveScanOp::kMaxStateDim)};
  if (heads % shape.groups != 0) config.groups.reject("must divide the Mamba layers' heads");
  if (config.channels > 0 && config.channels != shape.channels())
    config.heads.reject("times the size of a head must be mamba_expand times hidden_size");
  return shape;
}

SelectiveScanOp::TimeLimits read_time_limits(const Setting& setting) {
  if (!setting) return {};
  const std::vector<Setting> both = setting.items();
  if (both.size() == 2) {
    const SelectiveScanOp::TimeLimits limits = {both[0].as<float>(), both[1].as<float>()};
    if (std::isfinite(limits.least) && limits.least <= limits.most) return limits;
  }
  setting.reject("must list the least time step and the largest");
}

}  // namespace

View Decoder::mamba(const std::string& name, const MambaConfig& config, const View& input) {
  using enum Run::Per;
  const ScanShape shape = read_scan_shape(config);
  const int taps = read_size(config.taps, 4, CausalConvOp::kMaxTaps);
  if (taps == 1) config.taps.reject("must be at least 2");
  const int convolved = shape.input_columns();
  const auto of_heads = [&](const char* tensor) { return checkpoint_.vector(name + tensor, shape.heads, 0); };

  Part projection =
      read_part({name + ".in_proj", shape.channels() + convolved + shape.heads, input.size()}, config.biased);
  CausalConvOp conv(checkpoint_.array(name + ".conv1d.weight", {convolved, 1, taps}, 1.0F / taps), taps);
  if (config.conv_biased) conv.biases = checkpoint_.vector(name + ".conv1d.bias", convolved, 0);
  SelectiveScanOp scan(shape, {}, read_time_limits(config.time_limits));
  const std::vector<float> log_rates = of_heads(".A_log");
  const std::vector<float> time_biases = of_heads(".dt_bias");
  const std::vector<float> skips = of_heads(".D");
  for (int i = 0; i < shape.heads; ++i) scan.heads.push_back({std::exp(log_rates[i]), time_biases[i], skips[i]});
  GroupedRmsNormOp norm(std::vector<GroupedRmsNormOp::Group>(shape.groups, {shape.channels() / shape.groups}),
                        read_norm(name + ".norm", shape.channels()).weight, epsilon_);

  // Snapshots of the state are found by the keys of pages, so even a model with no attention needs a table of those.
  program_.kv_kind(0);
  const int axis = program_.add_axis({ShardAxis::Kind::kHeads, shape.heads, shape.groups});
  const Run head = {kUnit, shape.head_dim};
  const Run group = {kGroup, shape.state_dim};
  const View projected = program_.add_sharded("z, x, B, C and time", axis, {head, head, group, group, {kUnit, 1}});
  const View mixed = program_.add_sharded("convolved", axis, {head, group, group});
  const View scanned = program_.add_sharded("scanned", axis, {head}, ValueType::kFloat32);
  const View heads = program_.add_sharded("heads", axis, {head});
  program_.add(GemmOp({std::move(projection)}), {input}, projected, name);
  program_.add(std::move(conv), {program_.runs_of(projected, {1, 4})}, mixed, name);
  program_.add(std::move(scan), {mixed, program_.runs_of(projected, {4, 5}), program_.runs_of(projected, {0, 1})},
               scanned, name);
  program_.add(std::move(norm), {scanned}, heads, name);
  return project(read_output({name + ".out_proj", stack_->hidden_size, shape.channels()}, config.biased), heads);
}

}  // namespace nybble
