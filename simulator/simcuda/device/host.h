// Running an operator of the device with the CPU's kernel.
#pragma once

#include <ATen/ops/empty.h>

#include <algorithm>

#include "generator.h"
#include "memory.h"

// The value with `f` applied to each of its tensors.
static IValue mapped(const IValue& value, const std::function<Tensor(const Tensor&)>& f) {
  if (value.isTensor()) return value.toTensor().defined() ? f(value.toTensor()) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& item : value.toListRef()) list.push_back(mapped(item, f));
  return list;
}

// A tensor over `storage`, with the layout of `like`.
static Tensor laid_over(Storage storage, DispatchKey key, const Tensor& like) {
  auto keys = DispatchKeySet(key) | (like.key_set() & DispatchKeySet(DispatchKey::ZeroTensor));
  auto made = at::detail::make_tensor<TensorImpl>(std::move(storage), keys, like.dtype());
  made.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  made._set_conj(like.is_conj());
  made._set_neg(like.is_neg());
  return made;
}

// For each tensor of a call on the device, a CPU tensor over the same memory or, unless `execute`, a meta tensor.
struct Twins {
  bool execute;
  std::map<const void*, Storage> storages;
  std::vector<std::pair<Tensor, Tensor>> pairs;

  DeviceType host() const { return execute ? kCPU : kMeta; }

  Tensor of(const Tensor& t) {
    if (!t.is_cuda() && (execute || !t.dim())) return t;
    for (auto& [known, twin] : pairs)
      if (known.is_same(t)) return twin;
    auto& storage = storages[t.storage().unsafeGetStorageImpl()];
    if (!storage) {
      DataPtr data(execute ? t.storage().mutable_data() : nullptr, Device(host()));
      storage = Storage({}, t.storage().nbytes(), std::move(data), c10::GetAllocator(host()), true);
    }
    return pairs.emplace_back(t, laid_over(storage, execute ? DispatchKey::CPU : DispatchKey::Meta, t)).second;
  }

  // An operator may resize its `out=`.
  void follow_resizes() {
    for (auto& [t, twin] : pairs) {
      if (t.sizes() == twin.sizes() && t.strides() == twin.strides()) continue;
      if (t.storage().nbytes() < twin.storage().nbytes()) {
        t.storage().set_data_ptr_noswap(memory->allocate(twin.storage().nbytes()));
        t.storage().set_nbytes(twin.storage().nbytes());
        if (execute) memcpy(t.storage().mutable_data(), twin.storage().data(), twin.storage().nbytes());
      }
      t.unsafeGetTensorImpl()->set_sizes_and_strides(twin.sizes(), twin.strides(), twin.storage_offset());
    }
  }

  // The argument that a result stands for, or else a copy of it on the device.
  Tensor on_device(const Tensor& result, Device device, bool may_be_on_host) {
    for (auto& [t, twin] : pairs)
      if (twin.is_same(result)) return t;
    if (may_be_on_host) return result;
    size_t bytes = result.storage().nbytes();
    if (result._is_zerotensor())
      return laid_over(Storage({}, bytes, DataPtr(nullptr, device)), DispatchKey::CUDA, result);
    Storage storage({}, bytes, memory, true);
    if (execute && bytes) memcpy(storage.mutable_data(), result.storage().data(), bytes);
    return laid_over(std::move(storage), DispatchKey::CUDA, result);
  }
};

// Widens the arguments whose dtypes only CUDA's kernel takes. Returns the dtype to narrow the result to, if any.
static std::optional<ScalarType> widen_for_cpu(const std::string& name, Stack& stack) {
  if ((name == "aten::_softmax" || name == "aten::_log_softmax") && stack[2].toBool()) {  // half_to_float
    stack[0] = stack[0].toTensor().to(kFloat);
    stack[2] = false;
  } else if (name.ends_with("softmax_backward_data")) {
    return std::exchange(stack[3], stack[0].toTensor().scalar_type()).toScalarType();
  } else if (name == "aten::histc" && !stack[0].toTensor().is_floating_point()) {
    return std::exchange(stack[0], stack[0].toTensor().to(kDouble)).toTensor().scalar_type();
  }
  return std::nullopt;
}

static bool any_channels_last(const Stack& stack) {
  return std::ranges::any_of(stack, [](const IValue& value) {
    return value.isTensor() && value.toTensor().defined() &&
           value.toTensor().suggest_memory_format() == MemoryFormat::ChannelsLast;
  });
}

// Draws with the CPU's generator, seeded from the device's, and leaves the CPU's as it was.
static void call_seeded(const c10::OperatorHandle& op, Stack& stack, const Generator& source) {
  static std::mutex one_at_a_time;
  std::lock_guard guard(one_at_a_time);
  auto host = at::detail::getDefaultCPUGenerator();
  auto& [seed, offset] = source.get<Counter>()->words;
  auto saved = host.get_state();
  offset += 4;
  host.set_current_seed((seed * 0x9E3779B97F4A7C15 + offset * 0xC2B2AE3D27D4EB4F) >> 32);
  op.callBoxed(stack);
  host.set_state(saved);
}

// The operator's results, on the device. Unless `execute`, they have only their shapes.
static Stack on_host(const c10::OperatorHandle& op, Stack stack, Device device, bool execute) {
  Twins twins{execute};
  Generator source = default_generator(device.index());
  for (auto& value : stack) {
    if (value.isGenerator()) {
      source = value.toGenerator();
      TORCH_CHECK(source.device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
      value = IValue();
    }
    value =
        value.isDevice() ? IValue(Device(twins.host())) : mapped(value, [&](const Tensor& t) { return twins.of(t); });
  }
  c10::impl::ExcludeDispatchKeyGuard below(c10::autocast_dispatch_keyset |
                                           c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  const auto& name = op.schema().name();
  auto narrow = widen_for_cpu(name, stack);
  // A convolution keeps this format, but its meta kernel does not.
  bool channels_last = !execute && name.starts_with("aten::convolution") && any_channels_last(stack);

  if (execute && op.hasTag(Tag::nondeterministic_seeded) && name.find("attention") == std::string::npos)
    call_seeded(op, stack, source);
  else
    op.callBoxed(stack);

  if (narrow) stack[0] = stack[0].toTensor().to(*narrow);
  twins.follow_resizes();
  for (auto& value : stack)
    value = mapped(value, [&](const Tensor& t) {
      auto result = channels_last && t.dim() == 4 ? t.contiguous(MemoryFormat::ChannelsLast) : t;
      return twins.on_device(result, device, name == "aten::copy_");
    });
  return stack;
}
