// A simulated `npu` with two devices: host memory, no streams, and torch's CPU kernels behind a fallback.
// It refuses what an Ascend refuses: float64, channels-last, and operands on different devices.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <mutex>
#include <unordered_map>

namespace {

constexpr auto kNpu = c10::DeviceType::PrivateUse1;
constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);
thread_local c10::DeviceIndex current_index = 0;

// Host memory that knows its blocks, for the statistics and for recognising pinned pointers.
template <c10::DeviceType kind>
struct Memory final : c10::Allocator {
  static Memory& get() {
    static auto* instance = new Memory;  // Never destroyed, since tensors outlive static objects.
    return *instance;
  }
  c10::DataPtr allocate(size_t bytes) override {
    void* data = bytes ? c10::alloc_cpu(bytes) : nullptr;
    std::lock_guard lock(mutex);
    blocks[data] = bytes;
    peak = std::max(peak, held += bytes);
    return {data, data, &release, kind == kNpu ? c10::Device(kind, current_index) : c10::Device(kind)};
  }
  static void release(void* data) {
    std::lock_guard lock(get().mutex);
    get().held -= get().blocks.extract(data).mapped();
    c10::free_cpu(data);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }

  std::mutex mutex;
  std::unordered_map<const void*, size_t> blocks;
  int64_t held = 0, peak = 0;
};
using DeviceMemory = Memory<kNpu>;
using PinnedMemory = Memory<c10::kCPU>;

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kNpu; }
  c10::DeviceIndex deviceCount() const noexcept override { return 2; }
  c10::Device getDevice() const override { return {kNpu, current_index}; }
  void setDevice(c10::Device device) const override {
    TORCH_CHECK(device.index() < 2, "there is no ", device);
    uncheckedSetDevice(device);
  }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current_index = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    auto before = getDevice();
    setDevice(device);
    return before;
  }
  c10::Stream getStream(c10::Device device) const override { return c10::Stream(c10::Stream::DEFAULT, device); }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream getNewStream(c10::Device device, int) const override { return getStream(device); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const override { return stream; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const c10::Stream&) const override { return true; }
  void synchronizeEvent(void*) const override {}
  void synchronizeStream(const c10::Stream&) const override {}
  void synchronizeDevice(c10::DeviceIndex) const override {}
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

at::Generator& generator(int64_t index) {
  static at::Generator each[] = {at::detail::createCPUGenerator(1), at::detail::createCPUGenerator(2)};
  return each[index < 0 ? current_index : index];
}

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override { return generator(index); }
  at::Generator getNewGenerator(c10::DeviceIndex) const override { return at::detail::createCPUGenerator(); }
  at::Allocator* getPinnedMemoryAllocator() const override { return &PinnedMemory::get(); }
  bool isPinnedPtr(const void* data) const override {
    std::lock_guard lock(PinnedMemory::get().mutex);
    return data && PinnedMemory::get().blocks.contains(data);
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    at::native::resize_bytes_cpu(storage.unsafeGetStorageImpl(), bytes);
  }
};
const bool registered = [] {
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  c10::SetAllocator(kNpu, &DeviceMemory::get());
  return true;
}();

using Type = std::optional<at::ScalarType>;
using Format = std::optional<at::MemoryFormat>;

at::ScalarType checked(Type type, Format format = {}) {
  TORCH_CHECK(type != at::kDouble && type != at::kComplexDouble, "the NPU has no float64");
  TORCH_CHECK(format.value_or(at::MemoryFormat::Contiguous) == at::MemoryFormat::Contiguous,
              "the NPU has no channels-last format");
  return c10::dtype_or_default(type);
}

at::Tensor empty(at::IntArrayRef size, Type type, std::optional<at::Layout>, std::optional<at::Device> device,
                 std::optional<bool>, Format format) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, &DeviceMemory::get(), kKeys, checked(type, format), format);
}

at::Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, Type type, std::optional<at::Layout>,
                         std::optional<at::Device> device, std::optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, &DeviceMemory::get(), kKeys, checked(type));
}

at::Tensor on_host(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  auto alias = at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), at::dtype(tensor.scalar_type()));
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool) {
  if (to.numel()) on_host(to).copy_(on_host(from));
  return to;
}

const at::Tensor& resize(const at::Tensor& self, at::IntArrayRef size, Format format) {
  c10::DeviceGuard guard(self.device());
  checked({}, format);
  at::native::resize_impl_cpu_(self.unsafeGetTensorImpl(), size, std::nullopt);
  return self;
}

at::Tensor copy_from_and_resize(const at::Tensor& from, const at::Tensor& to) {
  if (to.sizes() != from.sizes()) to.resize_(from.sizes());
  return copy_from(from, to, false);
}

at::Scalar scalar(const at::Tensor& self) { return on_host(self).item(); }

void swap_states(at::Generator one, at::Generator other) {
  auto held = one.get_state();
  one.set_state(other.get_state());
  other.set_state(held);
}

void fall_back(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  std::optional<c10::Device> device;
  const bool takes_host_indices = op.schema().name().find("index") != std::string::npos;
  auto check = [&](const c10::IValue& value) {
    if (!value.isTensor() || !value.toTensor().defined()) return;
    const auto& tensor = value.toTensor();
    if (tensor.is_cpu() && (tensor.dim() == 0 || (takes_host_indices && !tensor.is_floating_point()))) return;
    TORCH_CHECK(!tensor.is_cpu() && device.value_or(tensor.device()) == tensor.device(),
                "Expected all tensors to be on the same device, in ", op.schema().name());
    device = tensor.device();
  };
  for (const auto& argument : torch::jit::last(*stack, op.schema().arguments().size())) {
    check(argument);
    if (argument.isList()) std::ranges::for_each(argument.toListRef(), check);
  }
  // Random kernels draw from the device's own generator, so that forgetting to seed it shows.
  const bool is_random = op.hasTag(at::Tag::nondeterministic_seeded);
  auto& own = generator(device ? device->index() : -1);
  if (is_random) swap_states(own, at::detail::getDefaultCPUGenerator());
  at::native::cpu_fallback(op, stack);
  if (is_random) swap_states(own, at::detail::getDefaultCPUGenerator());
}

}  // namespace

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&fall_back>()); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("_copy_from", copy_from);
  m.impl("_copy_from_and_resize", copy_from_and_resize);
  m.impl("resize_", resize);
  m.impl("_local_scalar_dense", scalar);
  m.impl("set_.source_Storage", static_cast<at::Tensor& (*)(at::Tensor&, at::Storage)>(at::native::set_));
  m.impl("set_.source_Storage_storage_offset", at::native::set_storage_cpu_);
  m.impl("set_.source_Tensor", at::native::set_tensor_);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("unfold", at::native::unfold);
  m.impl("view_as_real", at::native::view_as_real);
  m.impl("view_as_complex", at::native::view_as_complex);
  // As in torch-npu. Without it `Module.to` makes new parameters, which unties tied weights.
  m.impl("_has_compatible_shallow_copy_type", [](const at::Tensor&, const at::Tensor&) { return true; });
}

TORCH_LIBRARY(simulated_npu, m) {
  m.def("set_device", [](int64_t index) { Guard().setDevice(c10::Device(kNpu, index)); });
  m.def("current_device", []() -> int64_t { return current_index; });
  m.def("seed", [](int64_t index, int64_t seed) { generator(index).set_current_seed(seed); });
  m.def("get_state", [](int64_t index) { return generator(index).get_state(); });
  m.def("set_state", [](int64_t index, at::Tensor state) { generator(index).set_state(state); });
  m.def("memory", []() { return std::make_tuple(DeviceMemory::get().held, DeviceMemory::get().peak); });
}
