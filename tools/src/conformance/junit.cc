// The report for a CI system: a suite for each path.

#include <fmt/core.h>

#include <pugixml.hpp>

#include "conformance/report.h"

namespace tensorway::tools {
namespace {

pugi::xml_node add_counted(pugi::xml_node parent, const char* tag, const std::string& name) {
  pugi::xml_node node = parent.append_child(tag);
  node.append_attribute("name") = name.c_str();
  for (const char* counter : {"tests", "failures", "errors", "skipped", "time"})
    node.append_attribute(counter) = 0;
  return node;
}

pugi::xml_node suite_named(pugi::xml_node root, const std::string& name, std::uint32_t seed) {
  if (const pugi::xml_node found = root.find_child_by_attribute("name", name.c_str())) return found;
  pugi::xml_node suite = add_counted(root, "testsuite", name);
  pugi::xml_node property = suite.append_child("properties").append_child("property");
  property.append_attribute("name") = "seed";
  property.append_attribute("value") = seed;
  return suite;
}

/// In the suite, and in the totals.
void count_one(pugi::xml_node suite, const char* counter) {
  for (const pugi::xml_node node : {suite, suite.parent()})
    node.attribute(counter) = node.attribute(counter).as_uint() + 1;
}

void set_time(pugi::xml_attribute time, double seconds) { time = fmt::format("{:.3f}", seconds).c_str(); }

pugi::xml_node add_test(pugi::xml_node suite, const std::string& name, double seconds) {
  pugi::xml_node test = suite.append_child("testcase");
  test.append_attribute("classname") = suite.attribute("name").value();
  test.append_attribute("name") = name.c_str();
  set_time(test.append_attribute("time"), seconds);
  set_time(suite.attribute("time"), suite.attribute("time").as_double() + seconds);
  count_one(suite, "tests");
  return test;
}

pugi::xml_node add_outcome(pugi::xml_node test, const char* tag, const char* counter,
                           const std::string& message) {
  count_one(test.parent(), counter);
  pugi::xml_node outcome = test.append_child(tag);
  outcome.append_attribute("message") = message.c_str();
  return outcome;
}

}  // namespace

void write_junit(const Report& report, std::ostream& out) {
  pugi::xml_document document;
  const pugi::xml_node root = add_counted(document.root(), "testsuites", "tensorway conformance");
  set_time(root.attribute("time"), report.seconds());
  for (const Result& result : report.results()) {
    const pugi::xml_node test =
        add_test(suite_named(root, result.path(), report.seed()), result.name, result.seconds);
    if (result.status == Status::kSkipped) add_outcome(test, "skipped", "skipped", result.reason);
    if (result.status == Status::kFailed) {
      add_outcome(test, "failure", "failures", result.reason).text() =
          (result.reason + "\nrepeat: " + result.repeat).c_str();
    }
  }
  if (!report.error().empty())
    add_outcome(add_test(suite_named(root, "run", report.seed()), "run", 0), "error", "errors",
                report.error());
  document.save(out, "  ");
}

}  // namespace tensorway::tools
