// A CPU allocator for PyTorch that counts the bytes which it has handed out, on whichever thread they come and go.

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <algorithm>
#include <mutex>
#include <unordered_map>
#include <utility>

namespace {

struct Counter final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* data = c10::alloc_cpu(bytes);
    std::lock_guard guard(lock);
    live += bytes - std::exchange(sizes[data], bytes);
    peak = std::max(peak, live);
    return {data, data, raw_deleter(), c10::Device(c10::DeviceType::CPU)};
  }
  c10::DeleterFnPtr raw_deleter() const override;
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }

  std::mutex lock;
  std::unordered_map<void*, size_t> sizes;
  size_t live = 0, peak = 0;
};

Counter& counter = *new Counter;  // Never destroyed, since tensors may be freed as the process exits.

void release(void* data) {
  std::lock_guard guard(counter.lock);
  if (auto entry = counter.sizes.extract(data)) counter.live -= entry.mapped();
  c10::free_cpu(data);
}

c10::DeleterFnPtr Counter::raw_deleter() const { return release; }

}  // namespace

extern "C" void start() {
  std::lock_guard guard(counter.lock);
  counter.sizes.clear();
  counter.live = counter.peak = 0;
  c10::SetCPUAllocator(&counter);
}

extern "C" void stop() { c10::SetCPUAllocator(c10::GetDefaultCPUAllocator()); }

extern "C" size_t take_peak() {
  std::lock_guard guard(counter.lock);
  return std::exchange(counter.peak, counter.live);
}
