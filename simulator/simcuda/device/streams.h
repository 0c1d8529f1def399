// The current device, streams and events. All work is done at once, so nothing is ever waited for.
#pragma once

#include <c10/core/DeviceGuard.h>

#include <chrono>

#include "state.h"

struct Guard final : c10::impl::DeviceGuardImplInterface {
  static DeviceIndex index(Device d) { return d.has_index() ? d.index() : current; }
  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return DEVICES; }
  Device getDevice() const override { return {kCUDA, current}; }
  void uncheckedSetDevice(Device d) const noexcept override { current = index(d); }
  void setDevice(Device d) const override {
    TORCH_CHECK(d.index() < DEVICES, "CUDA error: invalid device ordinal");
    uncheckedSetDevice(d);
  }
  Device exchangeDevice(Device d) const override {
    auto old = getDevice();
    setDevice(d);
    return old;
  }
  static Stream stream(Device d, StreamId id) { return Stream(Stream::UNSAFE, {kCUDA, index(d)}, id); }
  Stream getStream(Device d) const override { return stream(d, streams[index(d)]); }
  Stream getDefaultStream(Device d) const override { return stream(d, 0); }
  Stream getNewStream(Device d, int) const override {
    static std::atomic<StreamId> made;
    return stream(d, ++made);
  }
  Stream getStreamFromGlobalPool(Device d, bool) const override { return getNewStream(d, 0); }
  Stream exchangeStream(Stream s) const override {
    auto old = getStream(s.device());
    streams[s.device_index()] = s.id();
    return old;
  }
  bool isStreamCapturing(const Stream&) const override { return state.capturing; }
  bool queryStream(const Stream&) const override { return true; }
  bool queryEvent(void*) const override { return true; }
  void block(void*, const Stream&) const override {}
  void record(void** event, const Stream&, DeviceIndex, c10::EventFlag) const override {
    *event = reinterpret_cast<void*>(std::chrono::steady_clock::now().time_since_epoch().count());
  }
  double elapsedTime(void* a, void* b, DeviceIndex) const override { return (intptr_t(b) - intptr_t(a)) / 1e6; }
  void synchronizeStream(const Stream&) const override { synchronize("Stream.synchronize"); }
  void synchronizeEvent(void*) const override { synchronize("Event.synchronize"); }
  void synchronizeDevice(DeviceIndex) const override {
    TORCH_CHECK(!state.capturing, "CUDA error: synchronize while capturing");
  }
};

C10_REGISTER_GUARD_IMPL(CUDA, Guard);
