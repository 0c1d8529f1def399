// What all parts of the device share.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

using namespace at;
using torch::jit::Stack;

constexpr int DEVICES = 2;
constexpr int64_t DRY_ELEMENTS = 1 << 16;  // a dry run computes no floating tensor larger than this

// Read and written from Python: keep in step with `State` in binding.py.
struct State {
  int64_t allocated[DEVICES], peak[DEVICES], operators, flops, syncs, dry, capturing, sync_debug;
};
extern "C" {
State simcuda_state{};
}
static State& state = simcuda_state;
static thread_local DeviceIndex current = 0;
static thread_local StreamId streams[DEVICES] = {};

// Counts a wait for the device, or refuses it where CUDA would.
static void synchronize(const std::string& cause) {
  TORCH_CHECK(!state.capturing, "CUDA error: operation not permitted when stream is capturing (", cause, ")");
  TORCH_CHECK(state.sync_debug < 2, "called a synchronizing CUDA operation (", cause, ")");
  state.syncs++;
}
