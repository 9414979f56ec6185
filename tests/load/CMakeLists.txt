attnd_add_test(load_test
  SOURCES driver_test.cc source_test.cc tally_test.cc workload_test.cc
  LIBRARIES attnd_load attnd_test_support)
