// Where a server would send its requests. Nothing here sends one.
#include <gmock/gmock.h>

#include <map>
#include <string>

#include "server/contexts/s3/settings.h"

namespace attnd::contexts::s3 {
namespace {

using Variables = std::map<std::string, std::string>;

absl::StatusOr<Settings> SettingsFor(std::string_view data, Variables variables) {
  variables.insert({{"AWS_ACCESS_KEY_ID", "id"}, {"AWS_SECRET_ACCESS_KEY", "secret"}});
  return ReadSettings(data, [&](const char* name) { return variables[name]; });
}

std::string UrlOf(const Endpoint& endpoint) {
  return (endpoint.tls ? "https://" : "http://") + endpoint.host + " " +
         std::to_string(endpoint.port) + endpoint.path;
}

TEST(S3Settings, AmazonsHostsFollowTheRegionAndTheBucket) {
  const Variables paris = {{"AWS_REGION", "eu-west-3"}, {"AWS_DEFAULT_REGION", "other"}};
  EXPECT_EQ(UrlOf(SettingsFor("s3://b/p", paris)->endpoint),
            "https://b.s3.eu-west-3.amazonaws.com 443");
  EXPECT_EQ(UrlOf(SettingsFor("s3://b.c", paris)->endpoint),
            "https://s3.eu-west-3.amazonaws.com 443/b.c");
  const Variables role = {{"AWS_DEFAULT_REGION", "cn-north-1"},
                          {"AWS_ACCESS_KEY_ID", ""},
                          {"AWS_SECRET_ACCESS_KEY", ""},
                          {"AWS_ROLE_ARN", "role"},
                          {"AWS_WEB_IDENTITY_TOKEN_FILE", "file"}};
  EXPECT_EQ(UrlOf(SettingsFor("s3://b", role)->web_identity.sts),
            "https://sts.cn-north-1.amazonaws.com.cn 443");
  EXPECT_THAT(SettingsFor("s3://b", {}).status().ToString(), ::testing::HasSubstr("AWS_REGION"));
}

TEST(S3Settings, ANamedEndpointHasTheBucketInItsPath) {
  const Settings settings =
      SettingsFor("s3://b/p/q/", {{"AWS_ENDPOINT_URL_S3", "http://[::1]:8333/s3/"},
                                  {"AWS_ENDPOINT_URL", "https://other"}})
          .value();
  EXPECT_EQ(UrlOf(settings.endpoint), "http://::1 8333/s3/b");
  EXPECT_EQ(settings.endpoint.authority, "[::1]:8333");
  EXPECT_EQ(settings.prefix, "p/q/");
  EXPECT_EQ(settings.region, "us-east-1");
  EXPECT_EQ(SettingsFor("s3://b", {{"AWS_ENDPOINT_URL", "https://other"}})->prefix, "");
}

TEST(S3Settings, WhatCouldMeanSomethingElseInARequestIsRefused) {
  for (const char* data :
       {"s3://", "s3:///p", "s3://b//p", "s3://b/../p", "s3://b/p?x", "s3://b/p q"}) {
    EXPECT_FALSE(SettingsFor(data, {{"AWS_REGION", "r"}}).ok()) << data;
  }
  for (const char* url : {"host", "ftp://h", "http://", "http://h:0", "http://h:65536",
                          "http://h:", "http://u@h", "http://h/?x", "http://h\n"}) {
    EXPECT_FALSE(SettingsFor("s3://b", {{"AWS_ENDPOINT_URL", url}}).ok()) << url;
  }
  EXPECT_FALSE(SettingsFor("s3://b", {{"AWS_REGION", "x.example/"}}).ok());
  EXPECT_FALSE(SettingsFor("s3://b", {{"AWS_REGION", "r"}, {"AWS_SESSION_TOKEN", "a\r\nb"}}).ok());
}

}  // namespace
}  // namespace attnd::contexts::s3
