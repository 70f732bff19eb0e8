#pragma once

// The rows of the kernel table for the ops of sparse attention, recurrent layers, hyper-connections and LoRA, and what
// they load. kernels.cpp appends them to its own.

#include "ops/selection.h"

namespace nybble::cuda {

// The same kernel, for another chain.
constexpr Kernel<OpProblem> claiming(Kernel<OpProblem> row, std::string_view chain) {
  row.op = chain;
  return row;
}

// For a kernel that computes in fp32, and so errs only by how its output is stored.
double tolerance_of_output(const Platform& platform, const OpProblem& problem, const Arithmetic& arithmetic);

std::vector<Kernel<OpProblem>> with_op_rows(std::vector<Kernel<OpProblem>> rows);

std::unique_ptr<OpKernel> load_sparse_mla(Backend& backend, const OpProblem& problem);
std::unique_ptr<OpKernel> load_sparse_gqa(Backend& backend, const OpProblem& problem);
std::unique_ptr<OpKernel> load_indexer(Backend& backend, const OpProblem& problem);
std::unique_ptr<OpKernel> load_head_norm(Backend& backend, const OpProblem& problem);
std::unique_ptr<OpKernel> load_mamba(Backend& backend, const OpProblem& problem);
std::unique_ptr<OpKernel> load_kimi_delta(Backend& backend, const OpProblem& problem);
std::unique_ptr<OpKernel> load_hyper_write(Backend& backend, const OpProblem& problem);
std::unique_ptr<OpKernel> load_streams(Backend& backend, const OpProblem& problem);
std::unique_ptr<OpKernel> load_softplus_choice(Backend& backend, const OpProblem& problem);
std::unique_ptr<OpKernel> load_lora(Backend& backend, const OpProblem& problem);
std::unique_ptr<OpKernel> load_squared_relu(Backend& backend, const OpProblem& problem);

}  // namespace nybble::cuda
