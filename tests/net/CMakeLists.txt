attnd_add_test(net_test SOURCES connector_test.cc poller_test.cc LIBRARIES attnd_net)
