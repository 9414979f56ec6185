add_library(attnd_test_support STATIC
  checks.cc host_layer.cc oracle.cc raw_client.cc requests.cc stored_format.cc test_server.cc)
target_link_libraries(attnd_test_support
  PUBLIC attnd_client attnd_device attnd_fake_device attnd_rpc GTest::gmock
  PRIVATE attnd_kernels_reference)
