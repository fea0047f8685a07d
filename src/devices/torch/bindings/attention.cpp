// libtorch's fused attention kernels, and their gradients. Only the CPU's have run here: the rest have never met a GPU.

#include <ATen/Context.h>
#include <ATen/SDPBackend.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/_fused_sdp_choice.h>
#include <ATen/ops/_scaled_dot_product_cudnn_attention.h>
#include <ATen/ops/_scaled_dot_product_cudnn_attention_backward.h>
#include <ATen/ops/_scaled_dot_product_efficient_attention.h>
#include <ATen/ops/_scaled_dot_product_efficient_attention_backward.h>
#include <ATen/ops/_scaled_dot_product_flash_attention.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_backward.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>

#include <memory>
#include <mutex>
#include <tuple>

#include "caught.h"

namespace {

// `Call` in attention.rs.
struct Call {
  const at::Tensor *query, *key, *value;
  // Undefined if there is none.
  const at::Tensor *bias;
  double scale, dropout;
  uint64_t seed;
  bool causal;

  std::optional<at::Tensor> optional_bias() const { return bias->defined() ? std::optional(*bias) : std::nullopt; }
};

enum class Kernel { none, cpu, flash, efficient, cudnn };

// What a forward kernel leaves for its gradient. Each one fills only some of the fields.
struct Saved {
  Kernel kernel;
  at::Tensor output, log_sums, query_starts, key_starts, seed, offset;
  c10::SymInt queries, keys;
};

Kernel choose(const Call &call) {
  // libtorch asks whether a kernel has a gradient for these sizes only if one is wanted.
  at::AutoGradMode tracking(true);
  at::Tensor tracked = call.query->detach().requires_grad_();
  auto choice = at::_fused_sdp_choice(tracked, *call.key, *call.value, call.optional_bias(), call.dropout, call.causal,
                                      call.scale, tracked.size(1) != call.key->size(1));
  switch (static_cast<at::SDPBackend>(choice)) {
  case at::SDPBackend::flash_attention:
    if (call.query->is_cpu()) {
      return Kernel::cpu;
    }
    // The choice assumes that the caller pads other widths.
    return call.query->size(3) % 8 == 0 ? Kernel::flash : Kernel::none;
  case at::SDPBackend::efficient_attention:
    return Kernel::efficient;
  case at::SDPBackend::cudnn_attention:
    return Kernel::cudnn;
  default:
    return Kernel::none;
  }
}

// The kernels draw from the device's default generator. This seeds it for a while, and then gives it back as it was.
class Seeded {
  at::Generator generator;
  at::Tensor state;

public:
  Seeded(c10::Device device, uint64_t seed) : generator(at::globalContext().defaultGenerator(device)) {
    std::lock_guard lock(generator.mutex());
    state = generator.get_state();
    generator.set_current_seed(seed);
  }

  ~Seeded() {
    // Only a state that is not a generator's own is refused.
    caught([&] {
      std::lock_guard lock(generator.mutex());
      generator.set_state(state);
    });
  }
};

void forward(const Call &call, Saved &s) {
  std::optional<Seeded> seeded;
  if (call.dropout > 0) {
    seeded.emplace(call.query->device(), call.seed);
  }
  const at::Tensor &query = *call.query, &key = *call.key, &value = *call.value;
  const double scale = call.scale, dropout = call.dropout;
  const bool causal = call.causal;
  auto all = std::tie(s.output, s.log_sums, s.query_starts, s.key_starts, s.queries, s.keys, s.seed, s.offset,
                      std::ignore);
  if (s.kernel == Kernel::cpu) {
    std::tie(s.output, s.log_sums) = at::_scaled_dot_product_flash_attention_for_cpu(query, key, value, dropout, causal,
                                                                                     call.optional_bias(), scale);
  } else if (s.kernel == Kernel::flash) {
    all = at::_scaled_dot_product_flash_attention(query, key, value, dropout, causal, false, scale);
  } else if (s.kernel == Kernel::efficient) {
    std::tie(s.output, s.log_sums, s.seed, s.offset) = at::_scaled_dot_product_efficient_attention(
        query, key, value, call.optional_bias(), true, dropout, causal, scale);
  } else {
    all = at::_scaled_dot_product_cudnn_attention(query, key, value, call.optional_bias(), true, dropout, causal, false,
                                                  scale);
  }
}

} // namespace

extern "C" {

// Gives the output and the log-sum-exp, as the kernel lays them out. `saved` is left alone if no kernel takes the call.
const char *consort_attention(at::Tensor *const *results, const Call *call, Saved **saved) {
  return caught([&] {
    auto state = std::make_unique<Saved>();
    state->kernel = choose(*call);
    if (state->kernel != Kernel::none) {
      forward(*call, *state);
      *results[0] = state->output;
      *results[1] = state->log_sums;
      *saved = state.release();
    }
  });
}

const char *consort_attention_backward(at::Tensor *const *results, const Call *call, const Saved *saved,
                                       const at::Tensor *grad) {
  return caught([&] {
    const at::Tensor &query = *call->query, &key = *call->key, &value = *call->value, &bias = *call->bias;
    const double scale = call->scale, dropout = call->dropout;
    const bool causal = call->causal;
    const Saved &s = *saved;
    auto grads = std::tie(*results[0], *results[1], *results[2]);
    if (s.kernel == Kernel::cpu) {
      grads = at::_scaled_dot_product_flash_attention_for_cpu_backward(*grad, query, key, value, s.output, s.log_sums,
                                                                       dropout, causal, call->optional_bias(), scale);
    } else if (s.kernel == Kernel::flash) {
      grads = at::_scaled_dot_product_flash_attention_backward_symint(*grad, query, key, value, s.output, s.log_sums,
                                                                      s.query_starts, s.key_starts, s.queries, s.keys,
                                                                      dropout, causal, s.seed, s.offset, scale);
    } else if (s.kernel == Kernel::efficient) {
      std::tie(*results[0], *results[1], *results[2], std::ignore) =
          at::_scaled_dot_product_efficient_attention_backward(*grad, query, key, value, bias, s.output, s.log_sums,
                                                               s.seed, s.offset, dropout, {true, true, true, false},
                                                               causal, scale);
    } else {
      grads = at::_scaled_dot_product_cudnn_attention_backward_symint(*grad, query, key, value, s.output, s.log_sums,
                                                                      s.seed, s.offset, bias, s.query_starts,
                                                                      s.key_starts, s.queries, s.keys, dropout, causal,
                                                                      scale);
    }
  });
}

void consort_attention_forget(Saved *saved) { delete saved; }
}
