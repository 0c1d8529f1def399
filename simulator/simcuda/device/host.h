// Running an operator of the device with the CPU's kernel.
#pragma once

#include <ATen/ops/empty.h>

#include "generator.h"
#include "memory.h"

static IValue mapped(const IValue& value, const std::function<Tensor(const Tensor&)>& f) {
  if (value.isTensor()) return value.toTensor().defined() ? f(value.toTensor()) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& item : value.toListRef()) list.push_back(mapped(item, f));
  return list;
}

static Tensor laid_over(Storage storage, DispatchKey key, const Tensor& like) {
  auto keys = DispatchKeySet(key) | (like.key_set() & DispatchKeySet(DispatchKey::ZeroTensor));
  auto made = at::detail::make_tensor<TensorImpl>(std::move(storage), keys, like.dtype());
  made.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  made._set_conj(like.is_conj());
  made._set_neg(like.is_neg());
  return made;
}

// Call the operator on CPU tensors over the same memory or, to learn only its results' shapes, on meta tensors.
static Stack on_host(const c10::OperatorHandle& op, Stack stack, Device device, bool execute) {
  std::map<const void*, Storage> storages;
  std::vector<std::pair<Tensor, Tensor>> twins;
  auto twin_of = [&](const Tensor& t) -> Tensor {
    if (!t.is_cuda() && (execute || !t.dim())) return t;
    for (auto& [known, twin] : twins) if (known.is_same(t)) return twin;
    auto& storage = storages[t.storage().unsafeGetStorageImpl()];
    if (!storage) {
      DataPtr data(execute ? t.storage().mutable_data() : nullptr, Device(execute ? kCPU : kMeta));
      storage = Storage({}, t.storage().nbytes(), std::move(data), c10::GetAllocator(execute ? kCPU : kMeta), true);
    }
    return twins.emplace_back(t, laid_over(storage, execute ? DispatchKey::CPU : DispatchKey::Meta, t)).second;
  };
  Generator source = default_generator(device.index());
  for (auto& value : stack) {
    if (value.isGenerator()) {
      source = value.toGenerator();
      TORCH_CHECK(source.device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
      value = IValue();
    }
    value = value.isDevice() ? IValue(Device(execute ? kCPU : kMeta)) : mapped(value, twin_of);
  }
  c10::impl::ExcludeDispatchKeyGuard below(c10::autocast_dispatch_keyset | c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  const auto& name = op.schema().name();
  bool softmax = name == "aten::_softmax" || name == "aten::_log_softmax";
  if (softmax && stack[2].toBool()) stack[0] = stack[0].toTensor().to(kFloat), stack[2] = false;  // CUDA's half_to_float
  std::optional<ScalarType> narrow;
  if (name.ends_with("softmax_backward_data") && stack[3].toScalarType() != stack[0].toTensor().scalar_type())
    narrow = stack[3].toScalarType(), stack[3] = stack[0].toTensor().scalar_type();
  if (name == "aten::histc" && !stack[0].toTensor().is_floating_point())  // CUDA counts integers too
    narrow = stack[0].toTensor().scalar_type(), stack[0] = stack[0].toTensor().to(kDouble);
  bool channels_last = false;  // which a convolution keeps, but its meta kernel does not
  if (!execute && name.starts_with("aten::convolution"))
    for (auto& value : stack) mapped(value, [&](const Tensor& t) { return channels_last |= t.suggest_memory_format() == MemoryFormat::ChannelsLast, t; });

  if (execute && op.hasTag(Tag::nondeterministic_seeded) && name.find("attention") == std::string::npos) {
    static std::mutex one_at_a_time;
    std::lock_guard guard(one_at_a_time);
    auto host = at::detail::getDefaultCPUGenerator();
    auto* words = source.get<Counter>()->words;
    auto saved = host.get_state();
    host.set_current_seed((words[0] * 0x9E3779B97F4A7C15 + (words[1] += 4) * 0xC2B2AE3D27D4EB4F) >> 32);
    op.callBoxed(stack);
    host.set_state(saved);
  } else {
    op.callBoxed(stack);
  }
  if (narrow) stack[0] = stack[0].toTensor().to(*narrow);
  if (channels_last)
    for (auto& value : stack) value = mapped(value, [](const Tensor& t) { return t.dim() == 4 ? t.contiguous(MemoryFormat::ChannelsLast) : t; });

  for (auto& [t, twin] : twins) {  // out= may have been resized
    if (t.sizes() == twin.sizes() && t.strides() == twin.strides()) continue;
    if (t.storage().nbytes() < twin.storage().nbytes()) {
      t.storage().set_data_ptr_noswap(memory->allocate(twin.storage().nbytes()));
      t.storage().set_nbytes(twin.storage().nbytes());
      if (execute) memcpy(t.storage().mutable_data(), twin.storage().data(), twin.storage().nbytes());
    }
    t.unsafeGetTensorImpl()->set_sizes_and_strides(twin.sizes(), twin.strides(), twin.storage_offset());
  }
  for (auto& value : stack) value = mapped(value, [&](const Tensor& result) -> Tensor {
    for (auto& [t, twin] : twins) if (twin.is_same(result)) return t;
    if (name == "aten::copy_") return result;
    size_t bytes = result.storage().nbytes();
    if (result._is_zerotensor()) return laid_over(Storage({}, bytes, DataPtr(nullptr, device)), DispatchKey::CUDA, result);
    Storage storage({}, bytes, memory, true);
    if (execute && bytes) memcpy(storage.mutable_data(), result.storage().data(), bytes);
    return laid_over(std::move(storage), DispatchKey::CUDA, result);
  });
  return stack;
}
