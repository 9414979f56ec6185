// Causal attention by the CPU kernel, with no server.
#include "kernels/cpu/kernels.h"

#include <iostream>
#include <vector>

int main() {
  // Three tokens with one head of size 4. A q of 0 weighs all visible keys alike.
  const std::vector<float> zeros(12);
  const std::vector<float> v = {1, 0, 0, 0, 2, 0, 0, 0, 6, 0, 0, 0};
  std::vector<float> out(12);
  const attnd::AttentionProblem problem = {
      .q = {zeros.data(), 3, 1, 4},
      .k = {zeros.data(), 3, 1, 4},
      .v = {v.data(), 3, 1, 4},
      .out = {out.data(), 3, 1, 4},
      .sequences = {{.q_len = 3, .kv_len = 3, .window_right = 0}}};

  attnd::cpu::ThreadPool pool(2);
  const auto kernels = attnd::cpu::MakeKernels(pool);
  attnd::KernelPlan plan = kernels->Plan(problem).value();
  std::vector<std::byte> workspace(plan.workspace_bytes);
  if (!plan.Run(workspace).ok()) return 1;
  // The running mean of v's first column: 1 1.5 3
  std::cout << out[0] << ' ' << out[4] << ' ' << out[8] << '\n';
}
