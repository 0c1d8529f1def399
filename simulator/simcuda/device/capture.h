// The operators that CUDA graphs have captured.
#pragma once

#include "host.h"

static auto& captured = *new std::map<int64_t, std::function<void()>>;
static int64_t captured_count = 0;

// Like a graph, a captured step knows memory and numbers, not tensors. It keeps that memory alive.
static void capture(const c10::OperatorHandle& op, const Stack& args, const Stack& results, Device device) {
  std::vector<Tensor> outputs;
  for (auto& value : results)
    mapped(value, [&](const Tensor& t) { return outputs.emplace_back(laid_over(t.storage(), DispatchKey::CUDA, t)); });
  Stack frozen;
  for (auto& value : args)
    frozen.push_back(mapped(value, [](const Tensor& t) {
      return t.is_cuda() ? laid_over(t.storage(), DispatchKey::CUDA, t) : t.dim() ? t : t.clone();
    }));
  captured[captured_count++] = [=] {
    DeviceGuard guard(device);
    size_t next = 0;
    for (auto& value : on_host(op, frozen, device, true))
      mapped(value, [&](const Tensor& t) {
        const auto& to = outputs[next++];
        if (!t.is_alias_of(to))
          on_host(c10::Dispatcher::singleton().findSchemaOrThrow("aten::copy_", ""), {to, t.view_as(to), false}, device,
                  true);
        return t;
      });
  };
}
