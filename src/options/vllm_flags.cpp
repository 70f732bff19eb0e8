#include "options/vllm_flags.h"

#include <algorithm>
#include <initializer_list>
#include <sstream>

namespace nybble::options {
namespace {

using enum Treatment;

// `flags` are names, each with an ending that gives its arity:
//   name         a switch            name...   one value or more     name{}   a JSON object
//   name=        one value           name?     one value or none     name[]   a JSON list
//   name=a|b     one value, of which a and b are neutral
struct Group {
  Treatment treatment;
  const char* flags;
  std::string_view refusal;
};

Arity arity_of(std::string_view ending) {
  if (ending.empty()) return Arity::kSwitch;
  if (ending == "...") return Arity::kSeveral;
  if (ending == "?") return Arity::kOptional;
  if (ending == "{}") return Arity::kJsonObject;
  if (ending == "[]") return Arity::kJsonList;
  return Arity::kOne;
}

Flag read_entry(const std::string& entry, const Group& group) {
  const size_t length = std::min(entry.find_first_of("=.?{["), entry.size());
  const std::string ending = entry.substr(length);
  Flag flag{.name = "--" + entry.substr(0, length),
            .arity = arity_of(ending),
            .treatment = group.treatment,
            .refusal = group.refusal};
  if (flag.arity == Arity::kOne) {
    std::istringstream values(ending.substr(1));
    for (std::string value; std::getline(values, value, '|');) flag.neutral_values.push_back(value);
  }
  return flag;
}

std::vector<Flag> read_groups(std::initializer_list<Group> groups) {
  std::vector<Flag> flags;
  for (const Group& group : groups) {
    std::istringstream entries(group.flags);
    for (std::string entry; entries >> entry;) flags.push_back(read_entry(entry, group));
  }
  return flags;
}

}  // namespace

const std::vector<Flag>& vllm_flags() {
  static const std::vector<Flag> kFlags = read_groups({
      {kHonoured,
       "help? config= model= revision=None hf-overrides{} quantization=None load-format= dtype= "
       "max-model-len=auto|-1|None max-num-batched-tokens=None gpu-memory-utilization=None kv-cache-dtype= "
       "tensor-parallel-size= linear-backend= moe-backend= attention-backend=None hf-token? download-dir=None "
       "host=None port= api-key... allowed-origins[] served-model-name... tokenizer=None "
       "tokenizer-revision=None skip-tokenizer-init enable-tokenizer-info-endpoint chat-template=None "
       "default-chat-template-kwargs{} reasoning-parser= tool-call-parser=None generation-config= "
       "override-generation-config{} seed=None max-logprobs= shutdown-timeout= max-num-seqs=None "
       "enable-prefix-caching kv-cache-memory-bytes=None num-gpu-blocks-override=None block-size=None "
       "enable-expert-parallel cpu-offload-gb=0 speculative-config{} spec-method= spec-model= spec-tokens=0 "
       "disable-uvicorn-access-log disable-access-log-for-endpoints="},
      {kImplied, "trust-remote-code enable-auto-tool-choice"},
      {kHonoured, "enable-lora lora-modules... lora-target-modules... max-lora-rank= max-loras="},
      {kRefused, "default-mm-loras{}", "a request names its adapter"},
      {kHonoured,
       "ssl-keyfile=None ssl-certfile=None ssl-ca-certs=None ssl-cert-reqs=0 ssl-ciphers=None enable-ssl-refresh"},
      {kRefused,
       "middleware= logits-processors... tool-parser-plugin= reasoning-parser-plugin= io-processor-plugin= "
       "worker-cls=auto worker-extension-cls= scheduler-cls= model-class-overrides{}",
       "no Python code is loaded"},
      {kHonoured, "data-parallel-size=1 data-parallel-size-local=None"},
      {kRefused,
       "pipeline-parallel-size=1 data-parallel-rank=0 "
       "data-parallel-start-rank=0 data-parallel-hybrid-lb data-parallel-external-lb "
       "data-parallel-multi-port-external-lb decode-context-parallel-size=1 prefill-context-parallel-size=1 "
       "nnodes=1 node-rank=0 headless headless-client-handshake-address= enable-elastic-ep "
       "kv-transfer-config{} kv-events-config{} ec-transfer-config{} ec-events-config{} "
       "weight-transfer-config{}",
       "a model is split by -tp alone; mpirun spreads that over machines, and a router spreads replicas"},
      {kRefused, "device-ids=0", "choose GPUs with CUDA_VISIBLE_DEVICES"},
      {kRefused, "offload-group-size=0 kv-offloading-size=0", "only experts are offloaded, by --cpu-offload-gb"},
      {kHonoured, "runner=auto convert=auto pooler-config{}"},
      {kRefused, "diffusion-config{} mm-encoder-only enable-prompt-embeds enable-mm-embeds",
       "a decoder is served, and its prompts are tokens, images and sound"},
      {kRefused,
       "tokenizer-mode=auto|hf|slow config-format=auto|hf hf-config-path= quantization-config{} "
       "disable-sliding-window",
       "a model is read from its own Hugging Face files, as they are"},
      {kRefused, "logprobs-mode=raw_logprobs masked-token-ids... watermark-config{} enable-trace-replay",
       "sampling cannot be changed in this way"},
      {kRefused,
       "response-role=assistant return-tokens-as-token-ids return-sampling-mask enable-return-routed-experts "
       "aux-output-config{} enable-force-include-usage exclude-tools-when-tool-choice-none tool-strict-level= "
       "tool-server= reasoning-effort-map{} trust-request-chat-template",
       "prompts and replies cannot be changed in this way"},
      {kRefused, "uds= root-path=/ grpc grpc-port= tokens-only enable-scale-out mm-tensor-refs-config{}",
       "only OpenAI's routes are served, over HTTP on a TCP port"},
      {kRefused, R"(allow-credentials allowed-methods=["*"] allowed-headers=["*"] max-tokenize-tokens=)",
       "access is limited by --api-key, --allowed-origins and --allowed-hosts alone"},
      // Settings of features that are refused above, and of vLLM's own way to run adapters.
      {kIgnored,
       "cp-kv-cache-interleave-size= cpu-offload-params... data-parallel-address= data-parallel-backend= "
       "data-parallel-coordinator-startup-timeout-seconds= data-parallel-rpc-port= "
       "data-parallel-supervisor-port= dcp-comm-backend= dcp-kv-cache-interleave-size= dcp-q-replicate "
       "dp-supervisor-probe-failure-threshold= dp-supervisor-probe-interval-s= dp-supervisor-probe-timeout-s= "
       "dp-sync-interval= ec-manager-config{} elastic-ep-max-dp-size= enable-lora-embedding-modules "
       "enable-mixed-moe-lora-format enable-moe-shared-loras enable-tower-connector-lora fully-sharded-loras "
       "kv-offloading-backend= lora-dtype= lora-split-k-reduction= master-addr= "
       "master-port= max-async-kv-loads-per-step= max-cpu-loras= max-expert-lora-rank= max-lora-cls-labels= "
       "max-num-inflight-kv-loads= offload-backend= offload-num-in-group= "
       "offload-params... offload-prefetch-step= per-request-spec-decode-metrics= pp-microbatch-min-tokens= "
       "specialize-active-lora"},
      // Images, sound and video.
      {kHonoured,
       "allowed-local-media-path= allowed-media-domains... encoder-cache-size=None language-model-only "
       "limit-mm-per-prompt{} mm-encoder-tp-mode= mm-processor-kwargs{}"},
      {kIgnored,
       "disable-chunked-mm-input interleave-mm-strings media-io-kwargs{} mm-device-do-normalize "
       "mm-encoder-attn-backend= mm-encoder-attn-dtype= mm-encoder-fp8-scale-path= "
       "mm-encoder-fp8-scale-save-margin= mm-encoder-fp8-scale-save-path= "
       "mm-hasher-algorithm= mm-ipc-gpu-memory-gb= mm-processor-cache-gb= mm-processor-cache-type= "
       "mm-processor-device= mm-shm-cache-buffer-name= mm-shm-cache-max-object-size-mb= "
       "mm-tensor-ipc= skip-mm-profiling trust-request-mm-kwargs video-pruning-method= video-pruning-rate="},
      // Logs, metrics and the web framework.
      {kIgnored,
       "aggregate-engine-logging anthropic-disabled-thinking-effort= api-server-count= cohere-format= "
       "cohere-is-reasoning-model collect-detailed-traces... cudagraph-metrics custom-histogram-buckets{} "
       "disable-fastapi-docs disable-log-stats "
       "enable-layerwise-nvtx-tracing enable-log-deltas enable-log-outputs enable-log-requests "
       "enable-logging-iteration-details enable-mfu-metrics enable-offline-docs enable-per-request-metrics "
       "enable-prompt-tokens-details enable-request-id-headers enable-server-load-tracking fingerprint-mode= "
       "fingerprint-value= h11-max-header-count= h11-max-incomplete-event-size= jit-monitor-mode= "
       "jit-monitor-verbose kv-cache-metrics kv-cache-metrics-sample= log-error-stack log-level= "
       "logging-config{} max-log-len= otlp-traces-endpoint= profiler-config{} ray-workers-use-nsight "
       "show-hidden-metrics-for-version= sse-keep-alive-interval= use-tqdm-on-load uvicorn-log-level= "
       "watchdog-config{}"},
      // Scheduling and caching.
      {kIgnored,
       "async-scheduling async-scheduling-depth= cache-aware-admission-threshold= "
       "cache-aware-admission-window= dbo-prefill-token-threshold= dbo-schedule= "
       "disable-hybrid-kv-cache-manager enable-chunked-prefill enable-extensible-kv-cache "
       "enable-mamba-cache-stochastic-rounding enable-mamba-shared-prefix-checkpoint "
       "kv-cache-dtype-skip-layers... kv-sharing-fast-prefill long-prefill-token-threshold= "
       "long-prefill-token-threshold-adaptive mamba-cache-dtype= mamba-cache-philox-rounds= "
       "mamba-ssm-cache-dtype= max-num-active-seqs= max-num-queued-reqs= max-num-queued-tokens= "
       "max-num-scheduled-tokens= prefill-schedule-interval= prefix-cache-retention-interval= "
       "prefix-caching-hash-algo= prefix-match-unit= scheduler-reserve-full-isl scheduling-policy= "
       "stream-interval= swa-bounded-replay watermark="},
      // Kernels, compilation, loading, workers and the rest.
      {kIgnored,
       "additional-config{} all2all-backend= allow-deprecated-quantization attention-config{} "
       "chat-template-content-format= checkpoint-prepare-on-startup code-revision= compilation-config{} "
       "cpu-distributed-timeout-seconds= cudagraph-capture-sizes... dbo-decode-token-threshold= "
       "disable-custom-all-reduce disable-nccl-for-dp-synchronization distributed-executor-backend= "
       "distributed-timeout-seconds= enable-batch-sharded-sampling enable-cumem-allocator enable-dbo "
       "enable-ep-weight-filter enable-eplb enable-fault-tolerance "
       "enable-flash-late-interaction enable-flashinfer-autotune enable-hc-sp enable-nccl-comm-suspend "
       "enable-shm-tensor-arena enable-sleep-mode enforce-eager engram-config{} eplb-config{} "
       "expert-placement-strategy= fail-on-environ-validation fault-tolerance-config{} gdn-prefill-backend= "
       "ignore-patterns... ir-op-priority{} kda-decode-backend= kda-prefill-backend= kernel-config{} "
       "mamba-backend= mamba-block-size= mamba-prefill-backend= mamba-ssu-algorithm= "
       "max-cudagraph-capture-size= max-parallel-loading-workers= model-impl= model-loader-extra-config{} "
       "monokernel numa-bind numa-bind-cpus... numa-bind-nodes... optimization-level= performance-mode= "
       "pt-load-map-location= reasoning-config{} renderer-num-workers= replayssm-buffer-len= "
       "safetensors-load-strategy= safetensors-prefetch-block-size= safetensors-prefetch-num-threads= "
       "shuffle-safetensors-files sleep-mode-backend= sleep-mode-offload-cudagraph "
       "sleep-preserve-parameter-names... sparse-indexer-topk-backend= structured-outputs-config{} "
       "ubatch-size= use-fp64-gumbel use-replayssm"},
  });
  return kFlags;
}

const std::vector<Flag>& retired_vllm_flags() {
  static const std::vector<Flag> kFlags = read_groups({
      {kIgnored,
       "swap-space= disable-cascade-attn mamba-cache-mode= guided-decoding-backend= max-seq-len-to-capture= "
       "num-scheduler-steps= use-v2-block-manager disable-frontend-multiprocessing disable-async-output-proc "
       "disable-mm-preprocessor-cache calculate-kv-scales enable-reasoning cuda-graph-sizes... "
       "max-num-partial-prefills= max-long-partial-prefills= preemption-mode= scheduler-delay-factor= "
       "num-lookahead-slots= log-config-file="},
      {kRefused, "task=auto|generate override-pooler-config{}", "use --runner, --convert and --pooler-config"},
      {kRefused, "rope-scaling{} rope-theta=", "use --hf-overrides"},
      {kRefused, "speculative-model= num-speculative-tokens=0", "use --speculative-config"},
      {kRefused, "logits-processor-pattern=", "no Python code is loaded"},
  });
  return kFlags;
}

const std::vector<FlagAlias>& vllm_flag_aliases() {
  static const std::vector<FlagAlias> kAliases = {
      {"--device-memory-utilization", "--gpu-memory-utilization"},
      {"-O", "--optimization-level"},
      {"-ac", "--attention-config"},
      {"-asc", "--api-server-count"},
      {"-cc", "--compilation-config"},
      {"-dc", "--diffusion-config"},
      {"-dcp", "--decode-context-parallel-size"},
      {"-dp", "--data-parallel-size"},
      {"-dpa", "--data-parallel-address"},
      {"-dpb", "--data-parallel-backend"},
      {"-dpe", "--data-parallel-external-lb"},
      {"-dph", "--data-parallel-hybrid-lb"},
      {"-dpl", "--data-parallel-size-local"},
      {"-dpm", "--data-parallel-multi-port-external-lb"},
      {"-dpn", "--data-parallel-rank"},
      {"-dpp", "--data-parallel-rpc-port"},
      {"-dpr", "--data-parallel-start-rank"},
      {"-ep", "--enable-expert-parallel"},
      {"-h", "--help"},
      {"-n", "--nnodes"},
      {"-pcp", "--prefill-context-parallel-size"},
      {"-pp", "--pipeline-parallel-size"},
      {"-q", "--quantization"},
      {"-r", "--node-rank"},
      {"-sc", "--speculative-config"},
      {"-tp", "--tensor-parallel-size"},
  };
  return kAliases;
}

}  // namespace nybble::options
