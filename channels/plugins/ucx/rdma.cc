#include "rdma.h"

#include <uct/api/uct.h>

#include <filesystem>
#include <fstream>
#include <sstream>

#include "library.h"

namespace tensorway::ucx {
namespace {

/// The part of UCX that drives a card, or null. Its memory domains bear the names of the cards.
uct_component_h component_for(const std::string& card) {
  uct_component_h* components = nullptr;
  unsigned count = 0;
  if (uct_query_components(&components, &count) != UCS_OK) return nullptr;
  const std::unique_ptr<uct_component_h, void (*)(uct_component_h*)> owner(components,
                                                                           uct_release_component_list);
  for (uct_component_h component : std::span(components, count)) {
    uct_component_attr_t attributes{};
    attributes.field_mask = UCT_COMPONENT_ATTR_FIELD_MD_RESOURCE_COUNT;
    if (uct_component_query(component, &attributes) != UCS_OK || attributes.md_resource_count == 0) continue;
    std::vector<uct_md_resource_desc_t> domains(attributes.md_resource_count);
    attributes.field_mask = UCT_COMPONENT_ATTR_FIELD_MD_RESOURCES;
    attributes.md_resources = domains.data();
    if (uct_component_query(component, &attributes) != UCS_OK) continue;
    if (std::ranges::any_of(domains, [&](const auto& domain) { return card == domain.md_name; }))
      return component;
  }
  return nullptr;
}

/// The ports that the user has chosen, else the host's.
std::vector<std::string> wanted_ports() {
  const char* chosen = std::getenv("UCX_NET_DEVICES");
  if (chosen == nullptr || std::string_view(chosen) == "all" || *chosen == '^') return rdma_ports();
  std::vector<std::string> ports;
  std::istringstream list(chosen);
  for (std::string name; std::getline(list, name, ',');) {
    if (name.find(':') != std::string::npos) ports.push_back(name);
  }
  return ports;
}

}  // namespace

std::vector<std::string> rdma_ports() {
  using Folder = std::filesystem::directory_iterator;
  std::vector<std::string> names;
  std::error_code absent;
  for (const auto& device : Folder("/sys/class/infiniband", absent)) {
    for (const auto& port : Folder(device.path() / "ports", absent)) {
      std::string state;
      std::getline(std::ifstream(port.path() / "state"), state);
      if (state.ends_with("ACTIVE"))
        names.push_back(device.path().filename().string() + ":" + port.path().filename().string());
    }
  }
  return names;
}

std::string rdma_warning() {
  const LogCapture log;
  std::string lacking;
  for (const std::string& port : wanted_ports()) {
    if (component_for(card_of(port)) == nullptr) lacking += (lacking.empty() ? "" : ", ") + port;
  }
  if (lacking.empty()) return {};
  return "this UCX cannot use the RDMA ports " + lacking +
         ", so it takes TCP in their place. The libucx wheel has no RDMA: point ucx_ROOT or LD_LIBRARY_PATH "
         "to "
         "a UCX that was built with verbs, and let the process open /dev/infiniband";
}

bool reaches_gpu_memory(const std::string& card) {
  const LogCapture log;
  uct_component_h component = component_for(card);
  uct_md_config_t* settings = nullptr;
  if (component == nullptr || uct_md_config_read(component, nullptr, nullptr, &settings) != UCS_OK)
    return false;
  uct_md_h domain = nullptr;
  const ucs_status_t opened = uct_md_open(component, card.c_str(), settings, &domain);
  uct_config_release(settings);
  if (opened != UCS_OK) return false;
  uct_md_attr_t attributes{};
  const ucs_status_t asked = uct_md_query(domain, &attributes);
  uct_md_close(domain);
  return asked == UCS_OK && (attributes.cap.reg_mem_types & UCS_BIT(UCS_MEMORY_TYPE_CUDA)) != 0;
}

}  // namespace tensorway::ucx
