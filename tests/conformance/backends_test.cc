// Every case on every transport and channel. --gtest_random_seed picks other contents and sizes.

#include <gtest/gtest.h>

#include "conformance/peer.h"
#include "conformance/server.h"

namespace tensorway::test {
namespace {

using Parameter = std::tuple<Backends, std::string>;

class Conformance : public testing::TestWithParam<Parameter> {
 protected:
  void SetUp() override {
    if (const std::string obstacle = backends_.obstacle(); !obstacle.empty()) GTEST_SKIP() << obstacle;
  }

  void drive(const std::string& url) {
    conformance::Options options{.seed = static_cast<std::uint64_t>(GTEST_FLAG_GET(random_seed)),
                                 .transport = backends_.transport,
                                 .channel = backends_.channel};
    if (kThreadSanitizer) options.max_bytes /= 4;
    const auto verdict =
        conformance::drive(context_, builtin_registry(), url, std::get<1>(GetParam()), options);
    EXPECT_TRUE(verdict.passed) << verdict.failure;
  }

  Backends backends_ = std::get<0>(GetParam());
  Context context_{builtin_registry(), make_config(backends_.settings())};
};

using TwoProcesses = Conformance;
using TwoContexts = Conformance;
using OneContext = Conformance;

TEST_P(TwoProcesses, Pass) {
  const Peer peer({"--conformance"}, backends_.settings());
  drive(peer.url());
}

TEST_P(TwoContexts, Pass) {
  Context other(builtin_registry(), context_.config());
  const Server server(other);
  drive(server.url());
}

TEST_P(OneContext, Passes) {
  const Server server(context_);
  drive(server.url());
}

auto cases_on(const std::vector<Backends>& backends) {
  return testing::Combine(testing::ValuesIn(backends), testing::ValuesIn(conformance::case_names()));
}

std::string name_of(const testing::TestParamInfo<Parameter>& info) {
  return testing::PrintToString(std::get<0>(info.param)) + "_" + std::get<1>(info.param);
}

INSTANTIATE_TEST_SUITE_P(Conformance, TwoProcesses, cases_on(backends_between_processes()), name_of);
INSTANTIATE_TEST_SUITE_P(Conformance, TwoContexts, cases_on({{"tcp", "local"}, {"shm", "local"}}), name_of);
INSTANTIATE_TEST_SUITE_P(Conformance, OneContext, cases_on({{"shm", "local"}}), name_of);

}  // namespace
}  // namespace tensorway::test
