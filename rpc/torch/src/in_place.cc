#include "in_place.h"

#include "common/device_memory.h"
#include "common/wrapping.h"
#include "tensorway/detail/storage_hold.h"
#include "tensorway/torch/detail/operators.h"

namespace tensorway::rpc::detail {
namespace {

/// The deleter of a target's buffer. `std::get_deleter` finds the tensor again through it.
struct WholeTensor {
  void operator()(void* /*data*/) const {}
  at::Tensor tensor;
  std::shared_ptr<void> hold;
};

using Targets = std::vector<std::pair<Path, at::Tensor>>;

std::string path_text(const Path& path) {
  std::string text = "out";
  for (const c10::IValue& key : path)
    text += key.isInt() ? c10::str("[", key, "]") : c10::str("['", key, "']");
  return text;
}

bool is_plain(const at::Tensor& tensor) {
  return tensor.defined() && tensor.layout() == at::kStrided && !tensor.is_nested() &&
         !tensor.is_quantized() && !tensor.is_meta() && !tensor.key_set().has(c10::DispatchKey::Python) &&
         tensor.has_storage() && tensor.storage().nbytes() >= TensorLayout::of(tensor).storage_bytes();
}

// NOLINTNEXTLINE(misc-no-recursion): as deep as the caller's own value
void collect_targets(const c10::IValue& value, Path& path, Targets& targets) {
  if (value.isTensor()) return void(targets.emplace_back(path, value.toTensor()));
  std::vector<std::pair<c10::IValue, c10::IValue>> parts;
  if (value.isGenericDict()) {
    for (const auto& entry : value.toGenericDict()) parts.emplace_back(entry.key(), entry.value());
  } else if (value.isList() || value.isTuple()) {
    for (const c10::IValue& item : detail::items_of(value))
      parts.emplace_back(static_cast<std::int64_t>(parts.size()), item);
  }
  for (const auto& [key, item] : parts) {
    if (!key.isInt() && !key.isString())
      throw InvalidArgument("the keys in `out` must be strings or integers");
    path.push_back(key);
    collect_targets(item, path, targets);
    path.pop_back();
  }
}

/// Undefined if there is none.
at::Tensor find_tensor(c10::IValue value, const Path& path) {
  for (const c10::IValue& key : path) {
    c10::IValue part;
    if (value.isGenericDict()) {
      if (const auto dict = value.toGenericDict(); dict.contains(key)) part = dict.at(key);
    } else if ((value.isList() || value.isTuple()) && key.isInt()) {
      const auto items = detail::items_of(value);
      if (static_cast<std::size_t>(key.toInt()) < items.size()) part = items[key.toInt()];
    }
    value = std::move(part);
  }
  return value.isTensor() ? value.toTensor() : at::Tensor();
}

/// `tensor` is dense.
Buffer memory_of(const at::Tensor& tensor) {
  void* const data = tensor.mutable_data_ptr();
  Buffer buffer = tensor.is_cpu() ? Buffer() : buffer_of(tensor.storage());
  buffer.data = data;
  buffer.size = tensor.nbytes();
  buffer.owner = std::shared_ptr<void>(data, WholeTensor{tensor, hold_allocation(tensor.storage())});
  return buffer;
}

bool has_strides(const at::Tensor& tensor, c10::IntArrayRef strides) {
  for (std::size_t dim = 0; dim < strides.size(); ++dim) {
    if (tensor.sizes()[dim] > 1 && tensor.strides()[dim] != strides[dim]) return false;
  }
  return !tensor.is_conj() && !tensor.is_neg();
}

bool is_same_view(const at::Tensor& one, const at::Tensor& other) {
  return one.const_data_ptr() == other.const_data_ptr() && one.scalar_type() == other.scalar_type() &&
         one.sizes() == other.sizes() && one.strides() == other.strides() &&
         one.is_conj() == other.is_conj() && one.is_neg() == other.is_neg();
}

/// For each target, the first that is the very same memory, as tied weights are.
std::vector<std::size_t> find_tied(const Targets& targets) {
  std::vector<std::size_t> firsts;
  std::map<const std::byte*, std::size_t> by_start;
  for (const auto& [path, tensor] : targets) {
    const std::size_t index = firsts.emplace_back(firsts.size());
    if (tensor.numel() == 0) continue;
    const auto* start = static_cast<const std::byte*>(tensor.const_data_ptr());
    // The earlier targets do not overlap, so only the last that starts before this one's end can overlap this
    // one.
    if (auto other = by_start.lower_bound(start + tensor.nbytes()); other != by_start.begin()) {
      const auto& [other_path, earlier] = targets[(--other)->second];
      if (is_same_view(tensor, earlier)) {
        firsts[index] = other->second;
      } else if (other->first + earlier.nbytes() > start) {
        throw InvalidArgument(path_text(path) + " overlaps " + path_text(other_path));
      }
    }
    by_start.emplace(start, index);
  }
  return firsts;
}

}  // namespace

void wrap_in_place(Message& request, const c10::IValue& out, Delivery& delivery) {
  Targets targets;
  Path root;
  collect_targets(out, root, targets);
  if (targets.empty()) throw InvalidArgument("`out` holds no tensor");
  for (const auto& [path, tensor] : targets) {
    if (!is_plain(tensor) || !tensor.is_non_overlapping_and_dense() || tensor.is_conj() || tensor.is_neg())
      throw InvalidArgument(path_text(path) +
                            " cannot be received into: its elements must fill one stretch of memory");
    // Make a copy-on-write storage take its copy now, before its address is used.
    static_cast<void>(tensor.mutable_data_ptr());
  }
  const std::vector<std::size_t> firsts = find_tied(targets);

  // These share the targets' versions, and stay on the same memory if a target is given other data.
  std::vector<at::Tensor> aliases;
  std::string fields;
  wire::Writer writer(fields);
  for (std::size_t index = 0; index < targets.size(); ++index) {
    const auto& [path, tensor] = targets[index];
    writer.put_count(path.size());
    for (const c10::IValue& key : path) {
      writer.put(key.isInt());
      key.isInt() ? writer.put(key.toInt()) : writer.put_text(key.toStringRef());
    }
    TensorLayout::of(tensor).write(writer, static_cast<std::int32_t>(firsts[index]));
    aliases.push_back(tensor.detach());
    if (firsts[index] == index) delivery.targets.push_back(memory_of(aliases.back()));
  }
  // Bump the targets' versions now, for the graphs that exist, and again after the writes, for graphs
  // recorded meanwhile.
  delivery.on_written = [aliases = std::move(aliases)] {
    for (const at::Tensor& alias : aliases) {
      if (!alias.is_inference()) alias.unsafeGetTensorImpl()->bump_version();
    }
  };
  delivery.on_written();
  wrap(request, MessageType::IN_PLACE_REQ, fields);
}

InPlaceRequest::InPlaceRequest(std::string_view fields, TensorFinder find_in_python, std::size_t max_nesting)
    : find_in_python_(std::move(find_in_python)), max_nesting_(max_nesting) {
  for (wire::Reader in(fields); !in.at_end();) {
    for (c10::IValue& key : paths_.emplace_back(in.get_count()))
      key = in.get<bool>() ? c10::IValue(in.get<std::int64_t>()) : c10::IValue(std::string(in.get_text()));
    const auto [layout, first] = TensorLayout::read(in);
    targets_.push_back({layout, static_cast<std::size_t>(first)});
    wire::require(layout.is_dense() && targets_.back().first < targets_.size(),
                  "a target has an impossible layout");
  }
}

InPlaceRequest::InPlaceBuffers InPlaceRequest::extract(UnencodedMessage& result, SendBuffers& buffers) const {
  if (!result.payload.starts_with(kReturned)) return {};
  std::vector<at::Tensor> sources;
  if (result.type == MessageType::PYTHON_RET) {
    sources = find_in_python_(result.as_decoded(), paths_);
  } else {
    const c10::IValue value = read_result(result.as_decoded(), max_nesting_);
    for (const Path& path : paths_) sources.push_back(find_tensor(value, path));
  }
  std::multimap<const c10::TensorImpl*, std::size_t> positions;
  for (std::size_t index = 0; index < result.tensors.size(); ++index)
    positions.emplace(result.tensors[index].unsafeGetTensorImpl(), index);

  InPlaceBuffers in_place;
  wire::Writer out(in_place.fields);
  std::vector<std::size_t> buffer_of_target;
  std::multimap<const void*, std::size_t> targets_by_data;
  const auto replace = [&](std::size_t position, std::size_t target) {
    out.put<std::uint64_t>(position);
    out.put<std::uint64_t>(buffer_of_target[target]);
    result.tensors[position] = at::Tensor();
  };
  for (std::size_t index = 0; index < targets_.size(); ++index) {
    const Target& target = targets_[index];
    at::Tensor source = sources[index];
    const auto refuse = [&](const auto&... why) {
      throw InvalidArgument(c10::str("the result does not fit ", path_text(paths_[index]), ": ", why...));
    };
    if (!is_plain(source)) refuse("it has no dense tensor there");
    if (source.scalar_type() != target.dtype || source.sizes() != c10::IntArrayRef(target.sizes)) {
      refuse("it has sizes ", source.sizes(), " and type ", source.scalar_type(), ", and the target ",
             c10::IntArrayRef(target.sizes), " and ", target.dtype);
    }
    if (!is_same_view(source, sources[target.first]))
      refuse("that shares its memory with ", path_text(paths_[target.first]), ", and the results do not");
    buffer_of_target.push_back(target.first == index ? in_place.buffers.size()
                                                     : buffer_of_target[target.first]);
    while (const auto position = positions.extract(source.unsafeGetTensorImpl()))
      replace(position.mapped(), index);
    if (source.numel() > 0) targets_by_data.emplace(source.const_data_ptr(), index);
    if (target.first != index) continue;
    if (has_strides(source, target.strides)) {
      const std::int64_t begin = source.numel() == 0 ? 0 : source.storage_offset() * source.element_size();
      in_place.buffers.push_back(
          buffers.buffer_for(source.storage(), begin, begin + static_cast<std::int64_t>(source.nbytes())));
    } else {
      if (!source.is_cpu()) storage_for_use(buffer_of(source.storage()));
      source = source.new_empty_strided(target.sizes, target.strides).copy_(source.detach());
      in_place.buffers.push_back(buffers.own_storage(source.storage()));
    }
  }
  // A subclass, or a tensor with attributes, is pickled as another tensor on the same memory.
  for (std::size_t position = 0; position < result.tensors.size(); ++position) {
    const at::Tensor& tensor = result.tensors[position];
    if (!is_plain(tensor)) continue;
    const auto candidates = targets_by_data.equal_range(tensor.const_data_ptr());
    const auto same = std::find_if(candidates.first, candidates.second, [&](const auto& target) {
      return is_same_view(tensor, sources[target.second]);
    });
    if (same != candidates.second) replace(position, same->second);
  }
  out.put<std::uint64_t>(in_place.buffers.size());
  return in_place;
}

Contents read_in_place_contents(std::string_view fields, std::string_view payload, const Message& response) {
  if (fields.empty()) return read_contents(payload, response.tensors);
  wire::require(fields.size() >= sizeof(std::uint64_t), "it is cut short");
  const std::size_t end = fields.size() - sizeof(std::uint64_t);
  const auto count = wire::Reader(fields.substr(end)).get<std::uint64_t>();
  wire::require(count <= response.tensors.size(), "a target is missing");
  const std::span<const Buffer> buffers = response.tensors;
  Contents contents = read_contents(payload, buffers.first(buffers.size() - count));
  for (wire::Reader in(fields.substr(0, end)); !in.at_end();) {
    const auto tensor = in.get<std::uint64_t>();
    const auto buffer = in.get<std::uint64_t>();
    const auto* target =
        buffer < count ? std::get_deleter<WholeTensor>(buffers.last(count)[buffer].owner) : nullptr;
    wire::require(target != nullptr && tensor < contents.tensors.size(), "a target is missing");
    if (tensorway::detail::storage_has_moved(target->hold)) {
      throw InvalidArgument(
          "the storage of a tensor in `out` has moved during the call, as it does on resize_ or "
          "share_memory_, "
          "so the result has not landed in it");
    }
    contents.tensors[tensor] = target->tensor.detach();
  }
  return contents;
}

}  // namespace tensorway::rpc::detail
