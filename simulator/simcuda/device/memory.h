// The device's allocator, over the host's memory.
#pragma once

#include <ATen/EmptyTensor.h>
#include <c10/core/DeviceGuard.h>
#include <sys/mman.h>

#include "state.h"

struct Block {
  void* data;
  size_t bytes;
  DeviceIndex device;
  bool mapped;
};
static std::mutex memory_lock;

static void release(void* context) {
  std::unique_ptr<Block> block(static_cast<Block*>(context));
  if (block->mapped)
    munmap(block->data, block->bytes);
  else
    free(block->data);
  std::lock_guard guard(memory_lock);
  state.allocated[block->device] -= block->bytes;
}

struct Memory final : Allocator {
  DataPtr allocate(size_t n) override {
    if (!n) return {nullptr, Device(kCUDA, current)};
    size_t bytes = (n + 511) / 512 * 512;             // as the caching allocator rounds
    bool mapped = state.dry && bytes > DRY_ELEMENTS;  // pages that are never written cost nothing
    void* data = mapped
                     ? mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)
                     : aligned_alloc(512, bytes);
    TORCH_CHECK_WITH(OutOfMemoryError, data && data != MAP_FAILED, "CUDA out of memory");
    if (!mapped) memset(data, state.dry ? 0 : 0xFF, bytes);  // NaN, so that reading before writing shows
    std::lock_guard guard(memory_lock);
    state.peak[current] = std::max(state.peak[current], state.allocated[current] += bytes);
    return {data, new Block{data, bytes, current, mapped}, release, Device(kCUDA, current)};
  }
  void copy_data(void* to, const void* from, size_t n) const override { default_copy_data(to, from, n); }
};
static auto* memory = new Memory;

static Tensor empty_cuda(IntArrayRef size, std::optional<ScalarType> dtype, std::optional<Layout>,
                         std::optional<Device> device, std::optional<bool>, std::optional<MemoryFormat> format) {
  OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, memory, DispatchKeySet(DispatchKey::CUDA), c10::dtype_or_default(dtype),
                                   format);
}

static Tensor empty_strided_cuda(IntArrayRef size, IntArrayRef stride, std::optional<ScalarType> dtype,
                                 std::optional<Layout>, std::optional<Device> device, std::optional<bool>) {
  OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, memory, DispatchKeySet(DispatchKey::CUDA),
                                           c10::dtype_or_default(dtype));
}
