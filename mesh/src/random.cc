#include "tensorway/mesh/random.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/AutogradState.h>
#include <pthread.h>

#include <algorithm>
#include <mutex>

namespace tensorway::mesh {
namespace {

/// Torch reserves this key for other libraries, and has no kernels for it.
constexpr c10::DispatchKey kRandomKey = c10::DispatchKey::DeferredInit;

thread_local CommandGenerators* thread_generators = nullptr;

/// A forked child, such as a `DataLoader`'s, may inherit the lock below from another stream.
[[maybe_unused]] const int kRandomForkHook =
    pthread_atfork(nullptr, nullptr, [] { thread_generators = nullptr; });

/// Puts the thread's states into the default generators, since many kernels take no other generator.
class DefaultGeneratorSwap {
 public:
  DefaultGeneratorSwap()
      : own_(CommandGenerators::current()),
        lock_(mutex()),
        command_(std::exchange(thread_generators, nullptr)) {
    swap_states();
  }
  DefaultGeneratorSwap(const DefaultGeneratorSwap&) = delete;
  DefaultGeneratorSwap& operator=(const DefaultGeneratorSwap&) = delete;
  ~DefaultGeneratorSwap() {
    swap_states();
    thread_generators = command_;
  }

 private:
  static std::mutex& mutex() {
    static std::mutex instance;
    return instance;
  }

  void swap_states() {
    for (at::Generator& own : own_) {
      at::Generator shared = at::globalContext().defaultGenerator(own.device());
      const std::lock_guard lock(shared.mutex());
      const at::Tensor state = shared.get_state();
      shared.set_state(own.get_state());
      own.set_state(state);
    }
  }

  std::vector<at::Generator> own_;
  std::lock_guard<std::mutex> lock_;
  CommandGenerators* command_;
};

template <c10::DispatchKey kKey>
void run_random_operator(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  std::optional<DefaultGeneratorSwap> swapped;
  // A tensor subclass may wait for a collective, which the lock would make a deadlock between streams. Its
  // calls on plain tensors have `kRandomKey` switched off, and come back through `BackendSelect`.
  if (thread_generators != nullptr && !keys.has(c10::DispatchKey::Python)) swapped.emplace();
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKey), stack);
}

template <c10::DispatchKey kKey>
c10::RegistrationHandleRAII intercept(const c10::OperatorName& name) {
  return c10::Dispatcher::singleton().registerImpl(
      name, kKey, c10::KernelFunction::makeFromBoxedFunction<&run_random_operator<kKey>>(), std::nullopt,
      nullptr, "mesh");
}

/// Registers the kernels on its first call.
c10::DispatchKey random_key() {
  [[maybe_unused]] static const auto* const registrations = [] {
    auto* made = new std::vector<c10::RegistrationHandleRAII>;
    c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
    made->push_back(dispatcher.registerFallback(kRandomKey, c10::KernelFunction::makeFallthrough(), "mesh"));
    for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
      const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
      if (!op || !op->hasTag(at::Tag::nondeterministic_seeded)) continue;
      made->push_back(intercept<kRandomKey>(name));
      // Factories have a kernel there, and draw through operators that have none.
      if (!op->hasKernelForDispatchKey(c10::DispatchKey::BackendSelect))
        made->push_back(intercept<c10::DispatchKey::BackendSelect>(name));
    }
    return made;
  }();
  return kRandomKey;
}

at::Generator cpu_generator(std::uint64_t seed) {
  // The engine uses only 32 bits of a seed, so two among some ten thousand commands would draw the same.
  at::mt19937 engine(seed);
  at::mt19937_data_pod data = engine.data();
  for (std::uint32_t& word : data.state_) word ^= static_cast<std::uint32_t>(seed >> 32);
  engine.set_data(data);
  at::Generator generator = at::detail::createCPUGenerator(seed);
  generator.get<at::CPUGeneratorImpl>()->set_engine(engine);
  return generator;
}

}  // namespace

std::uint64_t draw_seed() {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const std::lock_guard lock(generator.mutex());
  return std::max<std::uint64_t>(generator.get<at::CPUGeneratorImpl>()->random64(), 1);
}

CommandGenerators::CommandGenerators(std::uint64_t seed, std::int64_t position,
                                     std::optional<c10::Device> gpu)
    : seed_(seed + static_cast<std::uint64_t>(position)),
      gpu_(gpu),
      intercept_(random_key()),
      was_multithreaded_(c10::AutogradState::get_tls_state().get_multithreading_enabled()) {
  thread_generators = this;
  // A GPU's backward pass would recompute on a thread of autograd's, with the process's generators.
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
}

CommandGenerators::~CommandGenerators() {
  c10::AutogradState::get_tls_state().set_multithreading_enabled(was_multithreaded_);
  thread_generators = nullptr;
}

std::vector<at::Generator> CommandGenerators::current() {
  if (thread_generators == nullptr) return {};
  CommandGenerators& command = *thread_generators;
  if (command.generators_.empty()) {
    std::vector made{cpu_generator(command.seed_)};
    if (command.gpu_)
      made.emplace_back(at::globalContext().defaultGenerator(*command.gpu_).clone())
          .set_current_seed(command.seed_);
    command.generators_ = std::move(made);
  }
  return command.generators_;
}

}  // namespace tensorway::mesh
