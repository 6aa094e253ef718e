#pragma once

#include <string_view>
#include <vector>

#include "side.h"

namespace tensorway::conformance {

enum class Needs { kNothing, kOnlyCpus, kADevice };

/// Each end gets a turn as `sender`, on a fresh pipe, because backends treat the end that dialled
/// differently.
struct Case {
  std::string_view name;
  void (*sender)(Side&) = nullptr;
  void (*receiver)(Side&) = nullptr;
  Needs needs = Needs::kNothing;
  /// Changes the driver's settings, in which case only the driver is the sender.
  void (*adjust)(Config&) = nullptr;
};

/// A case that only has the messages of `Plans` cross, one at a time.
template <std::vector<Plan> (*Plans)(const Side&)>
Case one_by_one(std::string_view name) {
  return {name,
          [](Side& side) {
            for (const Plan& plan : Plans(side)) side.send(plan);
          },
          [](Side& side) {
            for (const Plan& plan : Plans(side)) side.receive(plan);
          }};
}

Case trial_case();
std::vector<Case> content_cases();
std::vector<Case> order_cases();
std::vector<Case> lifetime_cases();
std::vector<Case> flow_cases();
std::vector<Case> one_sided_cases();
std::vector<Case> stream_cases();

}  // namespace tensorway::conformance
