#include "autograd/forward.h"

#include "autograd/receive_node.h"
#include "tensorway/detail/promise.h"
#include "tensorway/torch/devices.h"

// A wrapper's fields are a `ForwardHeader`, and then for each tensor with a send node its place among the
// message's tensors, the node's number and the tensor's device.

namespace tensorway::rpc::detail {
namespace {

struct ForwardHeader {
  std::int64_t context = 0;
  WorkerId sender = 0;
  std::uint32_t depth = 0;
  bool grad_enabled = false;
  bool has_reference = false;

  static ForwardHeader read(wire::Reader& in) {
    return {in.get<std::int64_t>(), in.get<WorkerId>(), in.get<std::uint32_t>(), in.get<bool>(),
            in.get<bool>()};
  }
};

/// The value of the remote reference by which a caller keeps this worker's part of a context alive.
struct ContextHolder final : Value {
  explicit ContextHolder(AutogradContextPtr kept) : context(std::move(kept)) {}
  const AutogradContextPtr context;
};

std::string attach_send_nodes(AutogradContext& context, std::span<const at::Tensor> tensors,
                              bool grad_enabled, bool has_reference) {
  std::string fields;
  fields.reserve(64);
  wire::Writer out(fields);
  out.put(context.id);
  out.put(context.autograd->agent.self().id);
  out.put(context.depth);
  out.put(grad_enabled);
  out.put(has_reference);
  for (std::size_t index = 0; grad_enabled && index < tensors.size(); ++index) {
    const at::Tensor& tensor = tensors[index];
    if (!tensor.defined() || !tensor.requires_grad() || tensor.is_inference()) continue;
    const std::uint64_t number = context.autograd->next_id();
    context.add_sent(number, ::torch::autograd::impl::gradient_edge(tensor));
    const Device device = tensor.is_meta() ? Device() : device_of(tensor.device());
    out.put_count(index);
    out.put(number);
    out.put(device.type);
    out.put(device.index);
  }
  return fields;
}

}  // namespace

bool wrap_request(AutogradContext& context, WorkerId to, Message& message,
                  std::span<const at::Tensor> tensors) {
  const std::optional<Reference> context_reference = context.new_reference_for(to);
  if (context_reference) message.references.push_back(*context_reference);
  wrap(message, MessageType::FORWARD_AUTOGRAD_REQ,
       attach_send_nodes(context, tensors, c10::GradMode::is_enabled(), context_reference.has_value()));
  return context_reference.has_value();
}

void watch_reference(const AutogradContextPtr& context, WorkerId to, const Future<Message>& response) {
  tensorway::detail::FutureAccess::on_unlock(
      response, [weak = std::weak_ptr(context), to](const Future<Message>& answered) {
        const AutogradContextPtr alive = weak.lock();
        if (alive && !answered.failure()) alive->on_reference_arrived(to);
      });
}

void wrap_response(AutogradContext& context, Message& message, std::span<const at::Tensor> tensors,
                   bool grad_enabled) {
  wrap(message, MessageType::FORWARD_AUTOGRAD_RESP, attach_send_nodes(context, tensors, grad_enabled, false));
}

JoinedContext join_context(Autograd& autograd, std::string_view fields,
                           c10::function_ref<Reference()> take_reference) {
  wire::Reader in(fields);
  const ForwardHeader header = ForwardHeader::read(in);
  AutogradContextPtr context = autograd.join(header.context, header.depth);
  if (header.has_reference)
    take_reference().set_value(
        std::make_shared<ContextHolder>(header.depth < context->depth ? context : nullptr));
  return {std::move(context), header.grad_enabled};
}

void attach_receive_nodes(std::string_view fields, std::span<const at::Tensor> tensors) {
  wire::Reader in(fields);
  const ForwardHeader header = ForwardHeader::read(in);
  while (!in.at_end()) {
    const auto index = in.get<std::uint64_t>();
    const auto number = in.get<std::uint64_t>();
    const Device source{in.get<DeviceType>(), in.get<std::uint8_t>()};
    wire::require(index < tensors.size() && tensors[index].defined() && tensors[index].requires_grad(),
                  "a tensor that needs a gradient is missing");
    const at::Tensor& tensor = tensors[index];
    if (tensor.is_inference()) continue;
    tensor.set_requires_grad(false);
    NodePtr node = make_node<ReceiveNode>(header.context, header.sender, number, source);
    const std::uint32_t input = node->add_input_metadata(tensor);
    ::torch::autograd::impl::set_gradient_edge(tensor, {std::move(node), input});
  }
}

}  // namespace tensorway::rpc::detail
