// The device's kernels for PyTorch's operators.
#pragma once

#include <ATen/ops/_scaled_dot_product_attention_math.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/zeros_like.h>

#include "capture.h"
#include "streams.h"
#include "traffic.h"

// Checks devices and counts waits as CUDA does, then computes, captures or only allocates.
static void run(const c10::OperatorHandle& op, Stack* stack) {
  const auto& name = op.schema().name();
  Stack args = torch::jit::pop(*stack, op.schema().arguments().size());
  bool copies = name == "aten::copy_", indexes = name == "aten::index" || name.find("index_put") != std::string::npos;
  bool large = false, from_host = false, by_mask = false;
  std::optional<Device> device;
  for (auto& value : args) {
    if (value.isDevice()) device = Device(kCUDA, Guard::index(value.toDevice()));
    mapped(value, [&](const Tensor& t) {
      large |= t.is_floating_point() && t.numel() > DRY_ELEMENTS;
      by_mask |= indexes && value.isList() && t.scalar_type() == kBool;
      if (t.is_cpu() && !t.dim() && !(copies && t.is_same(args[0].toTensor()))) return t;
      TORCH_CHECK(t.is_cuda() || copies || (indexes && value.isList()),
                  "Expected all tensors to be on the same device, but found at least two devices, cuda:", int(current),
                  " and cpu! (", name, ")");
      TORCH_CHECK(!t.is_cuda() || !device || *device == t.device() || copies,
                  "Expected all tensors to be on the same device, but found at least two devices, ", *device, " and ",
                  t.device(), "! (", name, ")");
      if (t.is_cuda())
        device = t.device();
      else
        from_host = true;
      return t;
    });
  }
  if (copies) from_host = args[0].toTensor().is_cpu() || args[1].toTensor().is_cpu();
  bool reads_values = indexes ? by_mask : op.hasTag(Tag::data_dependent_output) || op.hasTag(Tag::dynamic_output_shape);
  if (reads_values || (from_host && !(copies && args[2].toBool()))) synchronize(name);

  DeviceGuard guard(device.value_or(Device(kCUDA, current)));
  state.operators++;
  if (name.ends_with("mm") || name.ends_with("mm_")) {
    size_t first = name.find("add") != std::string::npos;
    state.flops += 2 * args[first].toTensor().numel() * args[first + 1].toTensor().size(-1);
  }
  Stack results = on_host(op, args, guard.current_device(), !state.capturing && !(state.dry && large && !reads_values));
  if (state.capturing) capture(op, args, results, guard.current_device());
  count_bytes(op.schema(), args, results);
  stack->insert(stack->end(), results.begin(), results.end());
}

// Kernels that touch only sizes and storages are the same on every device.
static void as_on_cpu(const c10::OperatorHandle& op, Stack* stack) {
  OptionalDeviceGuard guard(torch::jit::peek(*stack, 0, op.schema().arguments().size()).toTensor().device());
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
}

// As on a GPU, attention keeps no matrix of scores.
static Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, const std::optional<Tensor>& given,
                        double dropout, bool causal, std::optional<double> scale, bool grouped) {
  auto mask = given && given->defined() ? given : std::nullopt;
  if (mask && mask->scalar_type() == kBool)
    mask = zeros_like(*mask, q.scalar_type()).masked_fill(mask->logical_not(), -INFINITY);
  bool fused = !dropout && q.dim() == 4 && q.sym_size(-1) == v.sym_size(-1) && q.scalar_type() != kDouble &&
               !(mask && (mask->requires_grad() || mask->dim() == 3));
  for (auto* t : {&q, &k, &v}) fused = fused && t->sym_stride(-1) == 1;
  if (fused) return std::get<0>(_scaled_dot_product_flash_attention_for_cpu(q, k, v, 0, causal, mask, scale));
  return std::get<0>(_scaled_dot_product_attention_math(q, k, v, mask, dropout, causal, std::nullopt, scale, grouped));
}
