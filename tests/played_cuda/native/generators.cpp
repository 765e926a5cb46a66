// Generators whose state is a seed and an offset, in the 16 bytes that CUDA's have. The numbers are not Philox's.
#include <ATen/EmptyTensor.h>
#include <c10/core/GeneratorImpl.h>

#include <random>

#include "played.h"

namespace played {

struct DeviceGenerator : c10::GeneratorImpl {
  struct State {
    uint64_t seed = c10::default_rng_seed_val;
    uint64_t offset = 0;
  } state;

  DeviceGenerator(DeviceIndex index)
      : GeneratorImpl(c10::Device(at::kCUDA, index), c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}

  uint64_t current_seed() const override { return state.seed; }
  void set_current_seed(uint64_t seed) override { state = {.seed = seed, .offset = 0}; }
  uint64_t get_offset() const override { return state.offset; }
  void set_offset(uint64_t offset) override { state.offset = offset; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return state.seed;
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    at::TensorBase bytes = at::detail::empty_cpu({sizeof(State)}, at::kByte);
    memcpy(bytes.data_ptr(), &state, sizeof(State));
    return bytes.getIntrusivePtr();
  }
  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof(State), "RNG state is wrong size");
    memcpy(&state, bytes.data(), sizeof(State));
  }
  GeneratorImpl* clone_impl() const override {
    auto* clone = new DeviceGenerator(device().index());
    clone->state = state;
    return clone;
  }
};

at::Generator new_generator(DeviceIndex device) { return at::make_generator<DeviceGenerator>(device); }

const at::Generator& default_generator(DeviceIndex device) {
  static const auto& generators = *[] {
    auto* made = new std::array<at::Generator, kDevices>;  // never destroyed, since Python holds them too
    for (DeviceIndex index = 0; index < kDevices; ++index) (*made)[index] = new_generator(index);
    return made;
  }();
  return generators.at(device < 0 ? current_device() : device);
}

uint64_t next_seed(at::Generator generator) {
  TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
  uint64_t seed = generator.current_seed();
  uint64_t offset = generator.get_offset();
  generator.set_offset(offset + 4);
  std::seed_seq words{seed, seed >> 32, offset, offset >> 32};  // it takes 32 bits of each
  return std::mt19937_64(words)();
}

TORCH_LIBRARY_FRAGMENT(played_generators, library) {
  library.def("of_device", [](int64_t device) { return default_generator(device); });
}

}  // namespace played
