attnd_add_test(service_test
  SOURCES bad_input_test.cc cache_change_test.cc cache_input_test.cc cache_server_test.cc
          chunked_test.cc device_fault_test.cc large_test.cc operation_input_test.cc queue_test.cc
          server_test.cc steps_test.cc
  LIBRARIES attnd_test_support)
attnd_add_test(connection_test SOURCES connection_test.cc LIBRARIES attnd_rpc)
