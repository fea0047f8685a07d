// Gradients whose kernels take a mask of outputs, kernels on lists of tensors, and ranges.

#include <ATen/core/Tensor.h>
#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/_foreach_mul.h>
#include <ATen/ops/_foreach_norm.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/_fused_rms_norm_backward.h>
#include <ATen/ops/_fused_sgd.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/convolution_backward.h>
#include <ATen/ops/native_batch_norm_backward.h>
#include <ATen/ops/native_layer_norm_backward.h>
#include <ATen/ops/stack.h>

#include <tuple>
#include <vector>

#include "caught.h"

namespace {

using Inputs = const at::Tensor *const *;
using Results = at::Tensor *const *;

// One member of each of `count` rows of `width` tensors.
std::vector<at::Tensor> column(Inputs rows, size_t count, size_t width = 1, size_t member = 0) {
  std::vector<at::Tensor> tensors;
  for (size_t row = 0; row < count; ++row) {
    tensors.push_back(*rows[row * width + member]);
  }
  return tensors;
}

std::optional<at::Tensor> unless_null(const at::Tensor *tensor) {
  return tensor ? std::optional(*tensor) : std::nullopt;
}

} // namespace

extern "C" {

// `x` is the gradient, the image and the weight. `window` is the stride, the padding and the dilation, each as a pair.
const char *consort_conv_backward(Results result, Inputs x, const int64_t *window, int64_t groups, bool of_weight) {
  return caught([&] {
    auto pair = [&](size_t number) { return at::IntArrayRef(window + 2 * number, 2); };
    auto grads = at::convolution_backward(*x[0], *x[1], *x[2], std::nullopt, pair(0), pair(1), pair(2), false, {0, 0},
                                          groups, {!of_weight, of_weight, false});
    *result[0] = of_weight ? std::get<1>(grads) : std::get<0>(grads);
  });
}

// `x` is the gradient, the rows, the weight, the means and the scales. RMS norm, which is not `centered`, has a kernel
// only on CUDA, and that has never run here on a GPU.
const char *consort_norm_backward(Results grads, Inputs x, bool centered) {
  return caught([&] {
    if (centered) {
      std::tie(*grads[0], *grads[1], std::ignore) =
          at::native_layer_norm_backward(*x[0], *x[1], x[2]->sizes(), *x[3], *x[4], *x[2], {}, {true, true, false});
    } else {
      std::tie(*grads[0], *grads[1]) =
          at::_fused_rms_norm_backward(*x[0], *x[1], x[2]->sizes(), *x[4], *x[2], {true, true});
    }
  });
}

// `x` is the gradient, the input, the weight, the means and the scales.
const char *consort_batch_norm_backward(Results grads, Inputs x, double eps) {
  return caught([&] {
    std::tie(*grads[0], *grads[1], *grads[2]) =
        at::native_batch_norm_backward(*x[0], *x[1], *x[2], {}, {}, *x[3], *x[4], true, eps, {true, true, true});
  });
}

const char *consort_count_up(at::Tensor *vector) {
  return caught([&] { at::arange_out(*vector, vector->numel()); });
}

// A row is a target and its source.
const char *consort_copy_all(Inputs rows, size_t count) {
  return caught([&] { at::_foreach_copy_(column(rows, count, 2, 0), column(rows, count, 2, 1)); });
}

const char *consort_scale_all(Results results, Inputs tensors, size_t count, const at::Tensor *factor) {
  return caught([&] {
    auto scaled = at::_foreach_mul(column(tensors, count), *factor);
    for (size_t number = 0; number < count; ++number) {
      *results[number] = scaled[number];
    }
  });
}

const char *consort_norms(Results result, Inputs tensors, size_t count) {
  return caught([&] { *result[0] = at::stack(at::_foreach_norm(column(tensors, count), 2, at::kDouble)); });
}

// A row is a gradient, a weight and two moments. `numbers` is the rate, the betas, the decay and epsilon.
const char *consort_adamw(Inputs rows, size_t count, const at::Tensor *step, const double *numbers,
                          const at::Tensor *skip) {
  return caught([&] {
    auto member = [&](size_t number) { return column(rows, count, 4, number); };
    at::_fused_adamw_(member(1), member(0), member(2), member(3), {}, std::vector<at::Tensor>(count, *step), numbers[0],
                      numbers[1], numbers[2], numbers[3], numbers[4], false, false, std::nullopt, unless_null(skip));
  });
}

// A row is a gradient, a weight and, with momentum, a velocity. `numbers` is the decay, the momentum and the rate.
const char *consort_sgd(Inputs rows, size_t count, const double *numbers, bool nesterov, const at::Tensor *skip) {
  return caught([&] {
    size_t width = numbers[1] == 0 ? 2 : 3;
    auto member = [&](size_t number) { return column(rows, number < width ? count : 0, width, number); };
    at::_fused_sgd_(member(1), member(0), member(2), numbers[0], numbers[1], numbers[2], 0, nesterov, false, false,
                    std::nullopt, unless_null(skip));
  });
}
}
