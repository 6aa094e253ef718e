#include <gtest/gtest.h>

#include "tensorway/network.h"

namespace tensorway {
namespace {

TEST(Url, SplitsHostAndPort) {
  const Url url = Url::parse("tcp://node3:65535");
  EXPECT_EQ(std::tie(url.scheme, url.address, url.host, url.port),
            std::tuple("tcp", "node3:65535", "node3", 65535));
  EXPECT_EQ(Url::parse("tls://[fe80::1%eth0]:0").host, "fe80::1%eth0");
}

TEST(Url, KeepsAnyOtherAddressAsItIs) {
  using namespace std::string_literals;
  for (const std::string& address :
       {"name"s, ""s, "/tmp/a:01"s, "h:"s, ":1"s, "[]:1"s, "h:65536"s, "h:-1"s, "h:+1"s, "h:1x"s, "h: 1"s,
        "::1:80"s, "[::1:80"s, "[::1]"s, "a b:1"s, "a\0b:1"s, "b://c:1"s}) {
    const Url url = Url::parse("a://" + address);
    EXPECT_EQ(std::tie(url.scheme, url.address, url.host, url.port), std::tuple("a", address, "", 0))
        << address;
    EXPECT_EQ(url.text(), "a://" + address);
  }
}

TEST(Url, TextWithoutASchemeHasNoParts) {
  for (const char* text : {"", "node3:9000", "process 12", "tcp:/node3:9000"}) {
    const Url url = Url::parse(text);
    EXPECT_EQ(url.scheme + url.address + url.host, "") << text;
  }
}

TEST(Url, PutsBracketsAroundIPv6) {
  EXPECT_EQ(Url::of("tls", "::1", 80).text(), "tls://[::1]:80");
  EXPECT_EQ(Url::of("tcp", "10.0.0.1").text(), "tcp://10.0.0.1:0");
}

}  // namespace
}  // namespace tensorway
