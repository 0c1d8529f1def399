// The device's random generators.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>

#include "state.h"

struct Counter final : GeneratorImpl {  // a seed and an offset, like CUDA's
  uint64_t words[2] = {c10::default_rng_seed_val, 0};
  explicit Counter(DeviceIndex device) : GeneratorImpl({kCUDA, device}, DispatchKeySet(DispatchKey::CUDA)) {}
  void set_current_seed(uint64_t seed) override {
    words[0] = seed;
    words[1] = 0;
  }
  void set_offset(uint64_t offset) override { words[1] = offset; }
  uint64_t get_offset() const override {
    TORCH_CHECK(!state.capturing, "Cannot call CUDAGeneratorImpl::get_offset during CUDA graph capture");
    return words[1];
  }
  uint64_t current_seed() const override { return words[0]; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return words[0];
  }
  void set_state(const TensorImpl& saved) override { memcpy(words, saved.data(), 16); }
  c10::intrusive_ptr<TensorImpl> get_state() const override {
    auto saved = at::detail::empty_cpu({16}, kByte, false, std::nullopt);
    memcpy(saved.data_ptr(), words, 16);
    return saved.getIntrusivePtr();
  }
  Counter* clone_impl() const override {
    auto* copy = new Counter(device().index());
    memcpy(copy->words, words, 16);
    return copy;
  }
};

static const Generator& default_generator(int64_t device) {
  static auto* all = new std::vector<Generator>{make_generator<Counter>(0), make_generator<Counter>(1)};
  return all->at(device < 0 ? current : device);
}
