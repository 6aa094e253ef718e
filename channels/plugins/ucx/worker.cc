#include "worker.h"

#include <thread>

namespace tensorway::ucx {
namespace {

using namespace std::chrono_literals;

/// About as long as other channels' steps take.
constexpr Clock::duration kLongestTurn = 100us;
/// Closing by force needs nothing from the peer, so only a fault makes it take this long.
constexpr Clock::duration kLongestClosing = 1s;

constexpr std::string_view kConnectionBroke = "the UCX connection broke";

bool pending(void* request) {
  return UCS_PTR_IS_PTR(request) && ucp_request_check_status(request) == UCS_INPROGRESS;
}

std::vector<Lane> lanes_of(ucp_ep_h endpoint) {
  std::array<ucp_transport_entry_t, 64> entries{};
  ucp_ep_attr_t attributes{};
  attributes.field_mask = UCP_EP_ATTR_FIELD_TRANSPORTS;
  attributes.transports = {entries.data(), entries.size(), sizeof entries[0]};
  std::vector<Lane> lanes;
  if (ucp_ep_query(endpoint, &attributes) != UCS_OK) return lanes;
  for (const auto& entry : std::span(entries).first(attributes.transports.num_entries))
    lanes.push_back({entry.transport_name, entry.device_name});
  return lanes;
}

}  // namespace

template <typename Action>
void Worker::with_device(const Action& action) {
  driver_ != nullptr ? driver_->with_device(device_, std::cref(action)) : action();
}

Worker::Worker(std::shared_ptr<ucp_context> context, DeviceDriver* driver, Device device)
    : context_(std::move(context)), driver_(driver), device_(device) {
  with_device([this] {
    const LogCapture log;
    ucp_worker_params_t params{};
    params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
    params.thread_mode = UCS_THREAD_MODE_SERIALIZED;
    ucp_worker_h made = nullptr;
    log.check("UCX cannot make a worker", ucp_worker_create(context_.get(), &params, &made));
    worker_.reset(made);

    ucp_worker_attr_t attributes{};
    attributes.field_mask = UCP_WORKER_ATTR_FIELD_THREAD_MODE | UCP_WORKER_ATTR_FIELD_ADDRESS;
    log.check("UCX has no address", ucp_worker_query(made, &attributes));
    const auto* bytes = reinterpret_cast<const std::byte*>(attributes.address);
    address_.assign(bytes, bytes + attributes.address_length);
    ucp_worker_release_address(made, attributes.address);
    if (attributes.thread_mode == UCS_THREAD_MODE_SINGLE)
      throw InvalidArgument("this UCX is bound to one thread; use one that was built with --enable-mt");
    log.check("UCX cannot wait for events", ucp_worker_get_efd(made, &descriptor_));
  });
}

Worker::~Worker() { close(); }

void Worker::require_cuda(ucp_context& context) {
  ucp_context_attr_t attributes{};
  attributes.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES;
  if (ucp_context_query(&context, &attributes) == UCS_OK &&
      (attributes.memory_types & UCS_BIT(UCS_MEMORY_TYPE_CUDA)) != 0)
    return;
  throw InvalidArgument(
      "UCX has no support for CUDA memory; it needs its CUDA modules, a GPU, and \"cuda\" in any UCX_TLS");
}

void Worker::connect(Bytes peer_address) {
  with_device([&] {
    const LogCapture log;
    ucp_ep_params_t params{};
    params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                        UCP_EP_PARAM_FIELD_ERR_HANDLER;
    params.address = reinterpret_cast<const ucp_address_t*>(peer_address.data());
    params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    params.err_handler = {
        [](void* noted, ucp_ep_h, ucs_status_t status) { *static_cast<ucs_status_t*>(noted) = status; },
        &endpoint_status_};
    log.check("UCX cannot reach the peer", ucp_ep_create(worker_.get(), &params, &endpoint_));
    lanes_ = lanes_of(endpoint_);
    if (device_.is_cpu()) return;
    if (const Failure obstacle = gpu_obstacle(lanes_, reaches_gpu_memory)) obstacle->raise();
  });
}

bool Worker::advance(Messages& fresh, Messages& ended) {
  bool moved = !fresh.empty();
  with_device([&] {
    const LogCapture log;
    while (!fresh.empty()) {
      under_way_.splice(under_way_.end(), fresh, fresh.begin());
      start(under_way_.back(), log);
    }
    const Clock::time_point until = Clock::now() + kLongestTurn;
    for (bool busy = true; busy;) {
      busy = ucp_worker_progress(worker_.get()) > 0;
      moved |= busy;
      for (auto next = under_way_.begin(); next != under_way_.end();) {
        const auto message = next++;
        if (finish(*message, log)) ended.splice(ended.end(), under_way_, message);
      }
      if (endpoint_status_ != UCS_OK) throw PeerLost(log.explain(kConnectionBroke, endpoint_status_));
      if (!ended.empty() || Clock::now() >= until) break;
    }
  });
  return moved || !ended.empty();
}

void Worker::start(Message& message, const LogCapture& log) {
  const Segment& segment = message.segment;
  void* data = segment.pieces.empty() ? nullptr : segment.pieces[0].iov_base;
  if (segment.pieces.size() > 1) {
    message.staging = std::make_unique_for_overwrite<std::byte[]>(segment.size);
    data = message.staging.get();
  }
  ucp_request_param_t options{};
  options.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE;
  options.memory_type = segment.size == 0 || device_.is_cpu() ? UCS_MEMORY_TYPE_HOST : UCS_MEMORY_TYPE_CUDA;
  void* request = nullptr;
  if (message.outgoing) {
    if (void* end = message.staging.get()) {
      for (const iovec& piece : segment.pieces) end = mempcpy(end, piece.iov_base, piece.iov_len);
    }
    request = ucp_tag_send_nbx(endpoint_, data, segment.size, message.tag, &options);
  } else {
    // Only a request tells the length of what arrived.
    options.op_attr_mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
    request = ucp_tag_recv_nbx(worker_.get(), data, segment.size, message.tag, ~ucp_tag_t{0}, &options);
  }
  if (UCS_PTR_IS_ERR(request)) throw PeerLost(log.explain(kConnectionBroke, UCS_PTR_STATUS(request)));
  message.request = request;
}

bool Worker::finish(Message& message, const LogCapture& log) {
  const bool incoming = !message.outgoing;
  ucp_tag_recv_info_t received{};
  if (message.request != nullptr) {
    const ucs_status_t status = incoming ? ucp_tag_recv_request_test(message.request, &received)
                                         : ucp_request_check_status(message.request);
    if (status == UCS_INPROGRESS) return false;
    if (status != UCS_OK) throw PeerLost(log.explain(kConnectionBroke, status));
    ucp_request_free(std::exchange(message.request, nullptr));
  }
  message.whole = !incoming || received.length == message.segment.size;
  if (incoming && message.whole && message.staging)
    channels::scatter(message.staging.get(), message.segment.pieces);
  return true;
}

bool Worker::arm() {
  ucs_status_t status = UCS_OK;
  with_device([&] {
    const LogCapture log;
    status = ucp_worker_arm(worker_.get());
    if (status != UCS_OK && status != UCS_ERR_BUSY) throw PeerLost(log.explain(kConnectionBroke, status));
  });
  return status == UCS_OK;
}

Messages Worker::close() noexcept {
  if (worker_)
    attempt(ErrorKind::kInvalidArgument, [this] { with_device([this] { cancel_and_destroy(); }); });
  // If the device has failed, that could not make it current, and did nothing.
  if (worker_) cancel_and_destroy();
  return std::move(under_way_);
}

void Worker::cancel_and_destroy() {
  const LogCapture log;
  for (const Message& message : under_way_) {
    if (!message.outgoing && pending(message.request)) ucp_request_cancel(worker_.get(), message.request);
  }
  ucp_request_param_t options{};
  options.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
  options.flags = UCP_EP_CLOSE_FLAG_FORCE;
  void* closing = endpoint_ != nullptr ? ucp_ep_close_nbx(endpoint_, &options) : nullptr;

  // Of the requests that are left, only a device's copies would go on after the worker has ended.
  const auto on_device = [this](const Message& message) {
    return !device_.is_cpu() && pending(message.request);
  };
  const Clock::time_point until = Clock::now() + kLongestClosing;
  while (Clock::now() < until) {
    // Reads that CMA has queued outlast the endpoint, and UCX aborts the process if they outlast the worker.
    if (ucp_worker_progress(worker_.get()) > 0) continue;
    if (!pending(closing) && std::ranges::none_of(under_way_, on_device)) break;
    std::this_thread::sleep_for(50us);
  }
  // UCX does not tell whether a request waits for the peer or for a copy, so wait for the whole device.
  if (std::ranges::any_of(under_way_, on_device))
    attempt(ErrorKind::kInvalidArgument, [this] { driver_->drain(device_); });
  if (UCS_PTR_IS_PTR(closing)) ucp_request_free(closing);
  for (Message& message : under_way_) {
    if (message.request != nullptr) ucp_request_free(std::exchange(message.request, nullptr));
  }
  worker_.reset();
}

}  // namespace tensorway::ucx
