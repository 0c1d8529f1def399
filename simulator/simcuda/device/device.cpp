// A "cuda" device for CPU builds of PyTorch: its memory is the host's, and its operators are the CPU's kernels.
// This file registers the parts with PyTorch and Python. They are headers, since each compilation reads ATen's anew.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <torch/library.h>

#include "operators.h"

namespace at {
struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  std::string showConfig() const override { return "  - A simulated CUDA device\n"; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return DEVICES; }
  DeviceIndex deviceCount() const override { return DEVICES; }
  DeviceIndex current_device() const override { return current; }
  DeviceIndex getCurrentDevice() const override { return current; }
  void deviceSynchronize(DeviceIndex) const override {}
  Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  Allocator* getCUDADeviceAllocator() const override { return memory; }
  const Generator& getDefaultGenerator(DeviceIndex device) const override { return default_generator(device); }
  Generator getNewGenerator(DeviceIndex device) const override { return make_generator<Counter>(device); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

extern "C" {
void simcuda_register() {
  c10::SetAllocator(kCUDA, memory);
  auto* cuda = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  auto* graded = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::AutogradCUDA, __FILE__, __LINE__);
  cuda->impl("empty.memory_format", empty_cuda).impl("empty_strided", empty_strided_cuda);
  cuda->impl("record_stream", [](Tensor&, Stream) {});
  for (auto* library : {cuda, graded}) library->impl("scaled_dot_product_attention", attention);
  const std::set<std::string> layout = {"as_strided",      "view",    "_reshape_alias", "unfold",   "view_as_real",
                                        "view_as_complex", "resize_", "set_",           "is_set_to"};
  const std::set<std::string> whole = {"copy_", "convolution", "convolution_backward"};
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& full : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(full);
    if (!op || !full.name.starts_with("aten::") || op->hasKernelForDispatchKey(DispatchKey::CUDA)) continue;
    auto name = full.name.substr(6), overload = name + (full.overload_name.empty() ? "" : "." + full.overload_name);
    if (overload == "set_" || (!op->hasKernelForDispatchKey(DispatchKey::CPU) && !whole.count(overload))) continue;
    cuda->impl(overload.c_str(), layout.count(name) ? torch::CppFunction::makeFromBoxedFunction<&as_on_cpu>()
                                                    : torch::CppFunction::makeFromBoxedFunction<&run>());
  }
  cuda->impl("set_", [](Tensor& t) -> Tensor& { return t.set_(Storage({}, 0, memory, true), 0, {0}, {1}); });
}
int64_t simcuda_device() { return current; }
void simcuda_set_device(int64_t device) { current = device; }
int64_t simcuda_stream(int64_t device) { return streams[device]; }
void simcuda_set_stream(int64_t device, int64_t stream) { streams[device] = stream; }
int64_t simcuda_captured() { return captured_count; }
}

TORCH_LIBRARY(simcuda, m) {
  m.def("default_generator", [](int64_t device) { return default_generator(device); });
  m.def("take_bytes", [] {
    c10::Dict<std::string, int64_t> taken;
    for (auto& [name, bytes] : std::exchange(moved, {})) taken.insert(name, bytes);
    return taken;
  });
  m.def("replay", [](int64_t first, int64_t end) {
    while (first < end) captured.at(first++)();
  });
  m.def("forget", [](int64_t first, int64_t end) {
    while (first < end) captured.erase(first++);
  });
}
