#include "tensorway/torch/tensors.h"

#include <ATen/NestedTensorImpl.h>
#include <ATen/quantized/QTensorImpl.h>
#include <ATen/quantized/Quantizer.h>

#include <algorithm>
#include <limits>
#include <utility>

#include "codec/strided.h"
#include "common/torch_state.h"
#include "common/wire.h"
#include "tensorway/torch/devices.h"

// Later releases of torch have no named dimensions.
#if __has_include(<ATen/NamedTensorUtils.h>)
#include <ATen/NamedTensorUtils.h>
#define TENSORWAY_NAMED_DIMENSIONS
#endif

// After the payload come the parts, then for each tensor a record of how to build it from the next few parts,
// and last the payload's size.

namespace tensorway::rpc {
namespace {

using detail::extent_of;
using detail::Part;
using wire::require;

enum class Kind : std::uint8_t {
  kUndefined,
  kStrided,
  kCoo,
  kCompressed,
  kMkldnn,
  kNested,
  kQuantized,
  kEnd
};

bool has_compressed_rows(c10::Layout layout) { return layout == at::kSparseCsr || layout == at::kSparseBsr; }

std::int64_t elements_per_byte(c10::ScalarType dtype) {
  if (dtype == at::kQUInt2x4) return 4;
  return dtype == at::kQUInt4x2 ? 2 : 1;
}

/// Whether it has more elements than memory, as an expanded tensor does. Walking over such a part would cost
/// its receiver time and memory out of all proportion to the message.
bool repeats_elements(const at::Tensor& part) {
  return !part.is_meta() && part.numel() > extent_of(part.sizes(), part.strides()).value_or(0);
}

at::Tensor without_repeats(const at::Tensor& part) {
  return repeats_elements(part) ? part.contiguous() : part;
}

/// The range of its storage that the components of a nested tensor cover. Throws `InvalidMessage`.
std::pair<std::int64_t, std::int64_t> nested_range(const at::Tensor& sizes, const at::Tensor& strides,
                                                   const at::Tensor& offsets) {
  if (sizes.dim() == 0) return {0, 0};
  require(sizes.dim() == 2 && sizes.sizes() == strides.sizes() && offsets.numel() == sizes.size(0),
          "a nested tensor has an impossible shape");
  const auto rank = static_cast<std::size_t>(sizes.size(1));
  std::int64_t begin = std::numeric_limits<std::int64_t>::max();
  std::int64_t end = 0;
  for (std::size_t index = 0; std::cmp_less(index, sizes.size(0)); ++index) {
    const std::int64_t offset = offsets.const_data_ptr<std::int64_t>()[index];
    const auto extent = extent_of({sizes.const_data_ptr<std::int64_t>() + index * rank, rank},
                                  {strides.const_data_ptr<std::int64_t>() + index * rank, rank});
    std::int64_t last = 0;
    require(extent && offset >= 0 && !__builtin_add_overflow(offset, *extent, &last),
            "a nested tensor has an impossible shape");
    begin = std::min(begin, offset);
    end = std::max(end, last);
  }
  return {std::min(begin, end), end};
}

/// Torch's own check also demands sorted indices, which some of its operators do not produce. So it sees the
/// tensor without its elements, and only their bounds are checked here.
void check_compressed(const at::Tensor& compressed, const at::Tensor& plain, const at::Tensor& values,
                      c10::IntArrayRef sizes, c10::Layout layout) {
  const std::int64_t batch_dims = compressed.dim() - 1;
  detail::validate_compressed(compressed.new_zeros(compressed.sizes()), plain.narrow(-1, 0, 0).contiguous(),
                              values.narrow(batch_dims, 0, 0), sizes, layout);
  const std::int64_t count = plain.size(-1);
  const std::int64_t axis = has_compressed_rows(layout) ? 1 : 0;
  const bool blocked = layout == at::kSparseBsr || layout == at::kSparseBsc;
  const std::int64_t block = blocked ? std::max<std::int64_t>(values.size(batch_dims + 1 + axis), 1) : 1;
  const auto all = [](const at::Tensor& condition) { return condition.all().item<bool>(); };
  require(values.size(batch_dims) == count && all(compressed.select(-1, 0).eq(0)) &&
              all(compressed.select(-1, -1).eq(count)) && all(compressed.ge(0)) &&
              all(compressed.diff().ge(0)) && all(plain.ge(0)) &&
              all(plain.lt(sizes[batch_dims + axis] / block)),
          "a sparse tensor's indices are out of bounds");
}

class Encoder {
 public:
  explicit Encoder(std::size_t count) {
    parts_.reserve(count);
    out_.put_count(count);
  }

  void add(const at::Tensor& tensor) {
    if (!tensor.defined()) return out_.put(Kind::kUndefined);
    check(tensor);
    if (tensor.is_nested()) {
      add_nested(tensor.resolve_conj().resolve_neg());
    } else if (tensor.is_quantized()) {
      add_quantized(tensor);
    } else if (tensor.layout() == at::kStrided) {
      out_.put(Kind::kStrided);
      parts_.emplace_back(tensor.key_set().has(c10::DispatchKey::ZeroTensor) ? tensor.clone() : tensor);
    } else if (tensor.is_mkldnn()) {
      out_.put(Kind::kMkldnn);
      parts_.emplace_back(tensor.detach().to_dense());
    } else {
      add_sparse(tensor.detach());
    }
    out_.put(tensor.requires_grad());
#ifdef TENSORWAY_NAMED_DIMENSIONS
    out_.put(tensor.has_names());
    if (!tensor.has_names()) return;
    for (const at::Dimname name : tensor.names()) out_.put_text(name.symbol().toUnqualString());
#else
    out_.put(false);
#endif
  }

  void finish(Message& message, detail::SendBuffers& send_buffers) {
    std::string parts;
    wire::Writer parts_out(parts);
    message.tensors = detail::write_parts(parts_, send_buffers, parts_out);
    message.private_bytes = send_buffers.private_bytes();
    out_.put_count(message.payload.size());
    message.payload.append(parts).append(records_);
  }

 private:
  static void check(const at::Tensor& tensor) {
    if (!tensor.is_cpu() && !tensor.is_meta()) {
      try {
        device_of(tensor.device());
      } catch (const Error& error) {
        throw InvalidArgument("cannot send a tensor on " + tensor.device().str() + ": " + error.what());
      }
    }
    constexpr c10::DispatchKeySet kWrappers(
        {c10::DispatchKey::Python, c10::DispatchKey::Functionalize, c10::DispatchKey::FuncTorchBatched,
         c10::DispatchKey::FuncTorchGradWrapper, c10::DispatchKey::Batched});
    if (tensor.key_set().has_any(kWrappers)) {
      throw InvalidArgument(
          "cannot send a tensor that stands for another one, as those inside vmap, grad or tracing do; "
          "make the call outside the transform");
    }
  }

  void add_sparse(const at::Tensor& tensor) {
    if (tensor.is_sparse()) {
      out_.put(Kind::kCoo);
      out_.put(tensor.is_coalesced());
    } else {
      out_.put(Kind::kCompressed);
      out_.put(tensor.layout());
    }
    const std::vector<at::Tensor> parts = detail::sparse_parts(tensor);
    for (const at::Tensor& indices : std::span(parts).first(parts.size() - 1))
      parts_.emplace_back(without_repeats(indices));
    parts_.emplace_back(parts.back());
    out_.put_ints(tensor.sizes());
  }

  void add_nested(const at::Tensor& tensor) {
    const auto* nested = at::native::get_nested_tensor_impl(tensor);
    const at::Tensor& offsets = nested->get_storage_offsets();
    const auto [begin, end] = nested_range(nested->get_nested_sizes(), nested->get_nested_strides(), offsets);
    out_.put(Kind::kNested);
    parts_.emplace_back(tensor.storage(), tensor.scalar_type(), begin, end - begin);
    parts_.emplace_back(nested->get_nested_sizes());
    parts_.emplace_back(nested->get_nested_strides());
    parts_.emplace_back(offsets.sub(begin));
  }

  void add_quantized(const at::Tensor& tensor) {
    out_.put(Kind::kQuantized);
    out_.put(tensor.scalar_type());
    if (const std::int64_t per_byte = elements_per_byte(tensor.scalar_type()); per_byte == 1) {
      parts_.emplace_back(tensor);
    } else {
      const std::int64_t extent = extent_of(tensor.sizes(), tensor.strides()).value_or(0);
      parts_.emplace_back(tensor.storage(), at::kByte, tensor.storage_offset(),
                          (extent + per_byte - 1) / per_byte);
      out_.put_ints(tensor.sizes());
      out_.put_ints(tensor.strides());
    }
    const bool per_tensor = tensor.qscheme() == at::kPerTensorAffine;
    out_.put(per_tensor);
    if (per_tensor) {
      out_.put(tensor.q_scale());
      out_.put(tensor.q_zero_point());
    } else {
      out_.put(tensor.q_per_channel_axis());
      parts_.emplace_back(tensor.q_per_channel_scales());
      parts_.emplace_back(tensor.q_per_channel_zero_points());
    }
  }

  c10::SmallVector<Part, 2> parts_;
  std::string records_;
  wire::Writer out_{records_};
};

class Decoder {
 public:
  Decoder(std::string_view description, std::span<const Buffer> buffers)
      : in_(description), parts_(detail::read_parts(in_, buffers)) {}

  std::vector<at::Tensor> read_all() {
    std::vector<at::Tensor> tensors(in_.get_count());
    for (at::Tensor& tensor : tensors) tensor = read();
    in_.expect_end();
    return tensors;
  }

 private:
  at::Tensor read() {
    const Kind kind = in_.get_below(Kind::kEnd);
    if (kind == Kind::kUndefined) return {};
    at::Tensor tensor = read_body(kind);
    if (in_.get<bool>()) tensor.requires_grad_();
    if (in_.get<bool>()) {
#ifdef TENSORWAY_NAMED_DIMENSIONS
      std::vector<at::Dimname> names;
      for (std::int64_t dim = 0; dim < tensor.dim(); ++dim) {
        names.push_back(at::Dimname::fromSymbol(c10::Symbol::dimname(std::string(in_.get_text()))));
      }
      at::internal_set_names_inplace(tensor, names);
#else
      throw InvalidMessage("a tensor has named dimensions, which this torch lacks");
#endif
    }
    return tensor;
  }

  at::Tensor read_body(Kind kind) {
    switch (kind) {
      case Kind::kCoo:
        return read_coo();
      case Kind::kCompressed:
        return read_compressed();
      case Kind::kMkldnn:
        return on_cpu(next_unrepeated_part()).to_mkldnn();
      case Kind::kNested:
        return read_nested();
      case Kind::kQuantized:
        return read_quantized();
      default:
        return next_part();
    }
  }

  /// For parts that must be on the CPU, in case a device map has moved them.
  static at::Tensor on_cpu(const at::Tensor& part) { return part.is_meta() ? part : part.cpu(); }

  at::Tensor next_part() {
    require(used_ < parts_.size(), "a part of a tensor is missing");
    return std::move(parts_[used_++]);
  }

  /// For parts that are checked or copied element by element.
  at::Tensor next_unrepeated_part() {
    at::Tensor part = next_part();
    require(!repeats_elements(part), "a part of a tensor has more elements than memory");
    return part;
  }

  /// For parts whose elements are read here or without checks by torch.
  static at::Tensor as_plain(at::Tensor part) {
    require(!part.is_meta() && !part.is_conj() && !part.is_neg(), "a part of a tensor is of the wrong kind");
    return part;
  }

  at::Tensor read_coo() {
    const bool coalesced = in_.get<bool>();
    const at::Tensor indices = next_unrepeated_part();
    const at::Tensor values = next_part();
    const c10::DimVector sizes = in_.get_ints();
    require(indices.device() == values.device() && !indices.is_neg(), "a sparse tensor's parts do not agree");
    // Checking indices on a device would make the host wait for it.
    if (values.is_cpu()) detail::validate_coo(indices, values, sizes);
    return detail::make_coo(indices, values, sizes, coalesced);
  }

  at::Tensor read_compressed() {
    const auto layout = in_.get_below(c10::Layout::NumOptions);
    const at::Tensor compressed = next_unrepeated_part();
    const at::Tensor plain = next_unrepeated_part();
    const at::Tensor values = next_part();
    const c10::DimVector sizes = in_.get_ints();
    require(compressed.device() == values.device() && plain.device() == values.device() &&
                !compressed.is_neg() && !plain.is_neg(),
            "a sparse tensor's parts do not agree");
    if (values.is_cpu()) check_compressed(compressed, plain, values, sizes, layout);
    return detail::make_compressed(compressed, plain, values, sizes, layout);
  }

  at::Tensor read_nested() {
    const at::Tensor elements = next_part();
    const at::Tensor sizes = on_cpu(as_plain(next_unrepeated_part())).contiguous();
    const at::Tensor strides = on_cpu(as_plain(next_unrepeated_part())).contiguous();
    const at::Tensor offsets = on_cpu(as_plain(next_unrepeated_part())).contiguous();
    require(elements.dim() == 1 && elements.is_contiguous() &&
                nested_range(sizes, strides, offsets).second <= elements.numel(),
            "a nested tensor reaches outside its buffer");
    return at::detail::make_tensor<at::native::NestedTensorImpl>(elements, sizes, strides,
                                                                 offsets.add(elements.storage_offset()));
  }

  at::Tensor read_quantized() {
    const auto dtype = in_.get_below(c10::ScalarType::Undefined);
    const at::Tensor raw = as_plain(next_part());
    require(c10::isQIntType(dtype) && c10::toUnderlying(dtype) == raw.scalar_type(),
            "a quantized tensor has the wrong type");
    c10::DimVector sizes(raw.sizes());
    c10::DimVector strides(raw.strides());
    if (const std::int64_t per_byte = elements_per_byte(dtype); per_byte != 1) {
      sizes = in_.get_ints();
      strides = in_.get_ints();
      const auto extent = extent_of(sizes, strides);
      require(extent && raw.is_contiguous() && *extent <= raw.numel() * per_byte,
              "a quantized tensor reaches outside its buffer");
    }
    at::Tensor tensor = at::detail::make_tensor<at::QTensorImpl>(
        c10::Storage(raw.storage()),
        c10::DispatchKeySet(c10::computeDispatchKey(dtype, at::kStrided, raw.device())),
        c10::scalarTypeToTypeMeta(dtype), read_quantizer(dtype, sizes, raw.device()));
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, raw.storage_offset());
    return tensor;
  }

  at::QuantizerPtr read_quantizer(c10::ScalarType dtype, c10::IntArrayRef sizes, c10::Device device) {
    if (in_.get<bool>()) {
      const auto scale = in_.get<double>();
      return at::make_per_tensor_affine_quantizer(scale, in_.get<std::int64_t>(), dtype);
    }
    const auto axis = in_.get<std::int64_t>();
    const at::Tensor scales = as_plain(next_unrepeated_part()).to(device);
    const at::Tensor zero_points = as_plain(next_unrepeated_part()).to(device);
    require(axis >= 0 && std::cmp_less(axis, sizes.size()) && scales.numel() == sizes[axis],
            "a quantized tensor's scales do not fit it");
    return at::make_per_channel_affine_quantizer(scales, zero_points, axis, dtype);
  }

  wire::Reader in_;
  std::vector<at::Tensor> parts_;
  std::size_t used_ = 0;
};

}  // namespace

void attach_tensors(Message& message, std::span<const at::Tensor> tensors) {
  detail::SendBuffers uncopied;
  detail::attach_tensors(message, tensors, uncopied);
}

void detail::attach_tensors(Message& message, std::span<const at::Tensor> tensors,
                            SendBuffers& send_buffers) {
  if (!message.tensors.empty()) throw InvalidArgument("cannot attach tensors to a message that has buffers");
  if (tensors.empty()) return wire::Writer(message.payload).put_count(message.payload.size());
  try {
    Encoder encoder(tensors.size());
    for (const at::Tensor& tensor : tensors) encoder.add(tensor);
    encoder.finish(message, send_buffers);
  } catch (const c10::OutOfMemoryError& error) {
    throw Overloaded(std::string("cannot copy a tensor to send it: ") + error.what_without_backtrace());
  } catch (const c10::Error& error) {
    throw InvalidArgument(std::string("cannot send a tensor: ") + error.what_without_backtrace());
  }
}

Contents read_contents(std::string_view payload, std::span<const Buffer> buffers) {
  std::string_view rest = payload;
  require(rest.size() >= sizeof(std::uint64_t), "it is cut short");
  const auto payload_size =
      wire::Reader(rest.substr(rest.size() - sizeof(std::uint64_t))).get<std::uint64_t>();
  rest.remove_suffix(sizeof(std::uint64_t));
  require(payload_size <= rest.size(), "it is cut short");

  Contents contents{.payload = rest.substr(0, payload_size), .tensors = {}};
  rest.remove_prefix(payload_size);
  if (rest.empty()) return contents;
  try {
    contents.tensors = Decoder(rest, buffers).read_all();
  } catch (const c10::Error& error) {
    throw InvalidMessage(std::string("malformed message: ") + error.what_without_backtrace());
  } catch (const Error&) {
    throw;
  } catch (const std::bad_alloc&) {
    throw;
  } catch (const std::exception& error) {
    // The libraries under torch, such as oneDNN, have errors of their own.
    throw InvalidMessage(std::string("malformed message: ") + error.what());
  }
  return contents;
}

}  // namespace tensorway::rpc
