#include "tensorway/mesh/torch_settings.h"

#include <ATen/Context.h>
#include <c10/core/DefaultDtype.h>

#include <array>
#include <utility>

namespace tensorway::mesh {
namespace {

struct TorchFlag {
  bool (at::Context::*get)() const;
  void (at::Context::*set)(bool);
};

constexpr std::array kTorchFlags{
    TorchFlag{&at::Context::userEnabledCuDNN, &at::Context::setUserEnabledCuDNN},
    TorchFlag{&at::Context::benchmarkCuDNN, &at::Context::setBenchmarkCuDNN},
    TorchFlag{&at::Context::deterministicCuDNN, &at::Context::setDeterministicCuDNN},
    TorchFlag{&at::Context::userEnabledMkldnn, &at::Context::setUserEnabledMkldnn},
    TorchFlag{&at::Context::deterministicMkldnn, &at::Context::setDeterministicMkldnn},
    TorchFlag{&at::Context::deterministicFillUninitializedMemory,
              &at::Context::setDeterministicFillUninitializedMemory}};

constexpr std::array kPrecisionBackends{at::Float32Backend::CUDA, at::Float32Backend::MKLDNN};
constexpr std::array kPrecisionOps{at::Float32Op::MATMUL, at::Float32Op::CONV, at::Float32Op::RNN};
constexpr int kDtypeBits = 8;
constexpr int kPrecisionBits = 4;

}  // namespace

TorchSettings current_torch_settings() {
  const at::Context& torch = at::globalContext();
  TorchSettings settings = 0;
  int used = 0;
  const auto put = [&](auto value, int bits) {
    settings |= static_cast<TorchSettings>(value) << std::exchange(used, used + bits);
  };
  put(c10::get_default_dtype_as_scalartype(), kDtypeBits);
  put(torch.deterministicAlgorithms(), 1);
  put(torch.deterministicAlgorithmsWarnOnly(), 1);
  for (const TorchFlag& flag : kTorchFlags) put((torch.*flag.get)(), 1);
  for (const auto backend : kPrecisionBackends) {
    for (const auto op : kPrecisionOps) put(torch.float32Precision(backend, op), kPrecisionBits);
  }
  return settings;
}

void apply_torch_settings(TorchSettings settings) {
  at::Context& torch = at::globalContext();
  const auto take = [&](int bits) { return std::exchange(settings, settings >> bits) & ((1U << bits) - 1); };
  c10::set_default_dtype(c10::scalarTypeToTypeMeta(static_cast<c10::ScalarType>(take(kDtypeBits))));
  const bool deterministic = take(1) != 0;
  torch.setDeterministicAlgorithms(deterministic, take(1) != 0);
  for (const TorchFlag& flag : kTorchFlags) (torch.*flag.set)(take(1) != 0);
  const auto apply_precisions = [&, packed = settings] {
    settings = packed;
    for (const auto backend : kPrecisionBackends) {
      for (const auto op : kPrecisionOps)
        torch.setFloat32Precision(backend, op, static_cast<at::Float32Precision>(take(kPrecisionBits)));
    }
  };
  apply_precisions();

  // Torch keeps its older, coarser switches separately, and raises when they are read and disagree with the
  // precisions. Setting them overwrites some of the precisions.
  const auto is = [&](at::Float32Backend backend, at::Float32Op op, at::Float32Precision precision) {
    return torch.float32Precision(backend, op) == precision;
  };
  const char* matmul =
      is(at::Float32Backend::CUDA, at::Float32Op::MATMUL, at::Float32Precision::TF32) ? "high" : "highest";
  if (is(at::Float32Backend::MKLDNN, at::Float32Op::MATMUL, at::Float32Precision::BF16)) matmul = "medium";
  torch.setFloat32MatmulPrecision(matmul);
  torch.setAllowTF32CuDNN(is(at::Float32Backend::CUDA, at::Float32Op::CONV, at::Float32Precision::TF32));
  apply_precisions();
}

}  // namespace tensorway::mesh
