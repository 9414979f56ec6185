include(manual.cmake)

attnd_add_test(client_test
  SOURCES cache_export_test.cc cache_retry_test.cc cache_test.cc channels_test.cc client_test.cc
          context_test.cc exit_test.cc hand_over_test.cc mailbox_test.cc manual_test.cc
          merge_test.cc options_test.cc region_test.cc retry_test.cc split_test.cc tensor_test.cc
  LIBRARIES attnd_test_support)
add_dependencies(client_test attention_example cache_example)

# Compiled in, so that the tests also run where there is no source.
set(export ../python/cache-version-1.binpb)
file(READ ${export} bytes HEX)
file(READ change_outcomes.txt outcomes)
file(CONFIGURE OUTPUT tables/cache_version_1.inc CONTENT "\"@bytes@\"" @ONLY)
file(CONFIGURE OUTPUT tables/change_outcomes.inc CONTENT "R\"table(@outcomes@)table\"" @ONLY)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS change_outcomes.txt ${export})
target_include_directories(client_test SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/tables)
