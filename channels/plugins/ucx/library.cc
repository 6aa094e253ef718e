#include "library.h"

#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <ucs/config/global_opts.h>
#include <ucs/debug/debug.h>
#include <ucs/debug/log_def.h>

#include <csignal>
#include <cstring>
#include <fstream>
#include <map>
#include <mutex>

#include "rdma.h"
#include "tensorway/backend/io.h"
#include "tensorway/network.h"

namespace tensorway::ucx {
namespace {

constexpr std::string_view kLoopback = "lo";

struct Setting {
  const char* name;
  const char* value;
};

constexpr std::array kSettings{
    // A peer that writes into our memory by itself could not be stopped before that memory is released.
    Setting{"PROTOS", "^rndv/put/*,rndv/rkey_ptr/mtype"},
    Setting{"RNDV_SCHEME", "get_zcopy"},
    // An endpoint that survives its peer's death gets shared memory and CMA only on request. A reader there
    // cannot be stopped, which is safe, since a receive also needs the sender's result.
    Setting{"MM_ERROR_HANDLING", "y"},
    Setting{"CMA_MEMORY_INVALIDATE", "y"},
    // Or a firewall that drops packets would hold a thread for minutes.
    Setting{"TCP_CONN_NB", "y"},
    // The interface is chosen already, whatever its kind.
    Setting{"TCP_BRIDGE_ENABLE", "y"},
};

/// An endpoint that handles errors never uses the first two, and they would cost descriptors. UCX's CUDA IPC
/// keeps a peer's memory mapped after its owner has freed it.
constexpr std::string_view kUnwantedTransports = "^sysv,self,cuda_ipc";

/// What a UCP context is made for.
struct Route {
  std::string interface;
  /// UCX takes a peer in another network namespace to be within reach of its shared memory, but then wakes it
  /// through a socket that the peer cannot see.
  bool same_namespace = true;

  auto operator<=>(const Route&) const = default;  // NOLINT(modernize-use-nullptr): it means the implicit 0
};

/// Where the innermost `LogCapture` of this thread keeps UCX's first error.
thread_local std::string* first_error = nullptr;

/// Contexts, and calls that are making one.
std::atomic<int> users = 0;
std::atomic<bool> forked_in_use = false;

bool user_sets(const std::string& name) { return std::getenv(("UCX_" + name).c_str()) != nullptr; }

ucs_log_func_rc_t on_log(const char* /*file*/, unsigned /*line*/, const char* /*function*/,
                         ucs_log_level_t level, const ucs_log_component_config_t* /*component*/,
                         const char* format, va_list arguments) {
  if (first_error == nullptr || level == UCS_LOG_LEVEL_FATAL || level > UCS_LOG_LEVEL_WARN)
    return UCS_LOG_FUNC_RC_CONTINUE;
  if (level == UCS_LOG_LEVEL_ERROR && first_error->empty()) {
    std::array<char, 512> text{};
    std::vsnprintf(text.data(), text.size(), format, arguments);
    *first_error = text.data();
  }
  static const bool wanted = user_sets("LOG_LEVEL") || user_sets("LOG_FILE");
  return wanted ? UCS_LOG_FUNC_RC_CONTINUE : UCS_LOG_FUNC_RC_STOP;
}

/// False if the program loaded UCX before this plugin, and so has set it up in its own way.
bool loaded_for_us() {
  const auto entry_of = [](const void* address) {
    Dl_info ignored{};
    void* entry = nullptr;
    dladdr1(address, &ignored, &entry, RTLD_DL_LINKMAP);
    return static_cast<const link_map*>(entry);
  };
  struct Search {
    ElfW(Addr) ucs, plugin;
    bool plugin_is_first = true;
  } search{entry_of(ucs_status_string(UCS_OK))->l_addr, entry_of(&users)->l_addr};
  // In the order of loading, and under the loader's lock: another thread may be loading another plugin.
  dl_iterate_phdr(
      [](dl_phdr_info* library, std::size_t /*size*/, void* state) {
        auto& found = *static_cast<Search*>(state);
        found.plugin_is_first = library->dlpi_addr != found.ucs;
        return library->dlpi_addr == found.ucs || library->dlpi_addr == found.plugin ? 1 : 0;
      },
      &search);
  return search.plugin_is_first;
}

/// Picks one interface, because UCX listens on every one that it is given and asks no caller for a secret.
Route route_towards(const std::string& peer_address, const Config& config) {
  const std::string host = Url::parse(peer_address).host;
  // An address without a host names a process of this one.
  if (host.empty()) return {std::string(kLoopback)};
  const SocketAddress peer = resolve_now(host, 0).front();
  if (peer.is_loopback()) return {std::string(kLoopback)};
  Route route{config.interface, !interface_with(peer.host()).empty()};
  if (route.interface.empty()) route.interface = interface_with(address_towards(host));
  if (route.interface.empty())
    throw InvalidArgument("no network interface leads to " + host + "; set TENSORWAY_INTERFACE");
  return route;
}

/// Under Yama scope 1, merely looking for CMA makes UCX open the process to every tracer.
void disable_cma_under_yama() {
  int scope = 0;
  std::ifstream("/proc/sys/kernel/yama/ptrace_scope") >> scope;
  if (scope == 1 && !user_sets("MODULES")) ucs_global_opts_set_value("MODULES", "^cma");
}

ucp_context_h start_context(const Route& route) {
  const std::string& interface = route.interface;
  const LogCapture log;
  ucp_config_t* settings = nullptr;
  log.check("UCX cannot read its settings", ucp_config_read(nullptr, nullptr, &settings));
  const std::unique_ptr<ucp_config_t, void (*)(ucp_config_t*)> owner(settings, ucp_config_release);
  // Errors are ignored: an older UCX lacks some of these settings, and the features that they govern.
  const auto prefer = [&](const char* name, const char* value) {
    if (!user_sets(name)) ucp_config_modify(settings, name, value);
  };
  for (const Setting& setting : kSettings) prefer(setting.name, setting.value);
  prefer("TLS", (std::string(kUnwantedTransports) + (route.same_namespace ? "" : ",posix")).c_str());
  std::string rdma;
  if (interface != kLoopback) {
    for (const std::string& port : rdma_ports()) rdma += "," + port;
  }
  prefer("NET_DEVICES", (interface + rdma).c_str());
  // The cache takes part in every unmapping of the process, and only RDMA gains by it.
  if (rdma.empty() && !user_sets("NET_DEVICES")) prefer("RCACHE_ENABLE", "n");

  ucp_params_t params{};
  params.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED;
  params.features = UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP;
  params.mt_workers_shared = 1;
  ucp_context_h context = nullptr;
  log.check("UCX cannot start on interface " + interface, ucp_init(&params, settings, &context));
  return context;
}

}  // namespace

void configure_library() {
  ucs_log_push_handler(on_log);
  pthread_atfork(nullptr, nullptr, [] { forked_in_use = users > 0; });
  if (!loaded_for_us()) return;
  const LogCapture log;
  if (!user_sets("DEBUG_SIGNO")) ucs_debug_disable_signal(SIGHUP);
  if (!user_sets("HANDLE_ERRORS")) {
    for (const int number : {SIGSEGV, SIGBUS, SIGILL, SIGFPE}) ucs_debug_disable_signal(number);
  }
  // It would patch CUDA's calls, and takes device memory that it has missed for the host's.
  if (!user_sets("MEMTYPE_CACHE")) ucs_global_opts_set_value("MEMTYPE_CACHE", "n");
}

LogCapture::LogCapture() : outer_(std::exchange(first_error, &first_error_)) {}

LogCapture::~LogCapture() { first_error = outer_; }

std::string LogCapture::explain(std::string_view what, ucs_status_t status) const {
  return std::string(what) + ": " + (first_error_.empty() ? ucs_status_string(status) : first_error_);
}

void LogCapture::check(std::string_view what, ucs_status_t status) const {
  if (status != UCS_OK) throw InvalidArgument(explain(what, status));
}

std::shared_ptr<ucp_context> context_towards(const std::string& peer_address, const Config& config) {
  // The child would hand its descriptors to a thread of UCX's that only the parent has.
  if (forked_in_use) throw InvalidArgument("UCX was in use when this process was forked; spawn it instead");
  ++users;
  const std::shared_ptr<void> until_return(nullptr, [](void* /*nothing*/) { --users; });
  const Route route = route_towards(peer_address, config);

  // Counted under the mutex, because UCX cannot start one context while another ends. Not a `weak_ptr`, whose
  // last release ThreadSanitizer can take for a race.
  struct Shared {
    ucp_context_h context = nullptr;
    std::size_t holders = 0;
  };
  // Never destroyed: threads may still open pipes while the process exits.
  static auto& mutex = *new std::mutex;
  static auto& contexts = *new std::map<Route, Shared>;
  std::unique_lock lock(mutex);
  Shared& shared = contexts[route];
  if (shared.holders == 0) {
    if (!config.cma_allow_ptrace) disable_cma_under_yama();
    shared.context = start_context(route);
    ++users;
  }
  ++shared.holders;
  lock.unlock();
  return {shared.context, [&shared](ucp_context_h context) {
            const std::lock_guard ending(mutex);
            if (--shared.holders > 0) return;
            const LogCapture log;
            ucp_cleanup(context);
            --users;
          }};
}

}  // namespace tensorway::ucx
