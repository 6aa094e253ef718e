add_library(tensorway_conformance STATIC
  src/case_trial.cc
  src/cases_content.cc
  src/cases_flow.cc
  src/cases_lifetime.cc
  src/cases_one_sided.cc
  src/cases_order.cc
  src/cases_streams.cc
  src/mirror.cc
  src/payload.cc
  src/side.cc
  src/suite.cc)
target_include_directories(tensorway_conformance PUBLIC include)
target_link_libraries(tensorway_conformance PUBLIC tensorway::tensorway)
