attnd_add_test(contexts_test
  SOURCES crash_test.cc hand_over_test.cc node.cc prefix_test.cc s3_settings_test.cc
          s3_window_test.cc saving_test.cc sweep_test.cc
  LIBRARIES attnd_contexts attnd_fake_device)
# A sanitized process is slow to fork.
set(kills 1000)
if(ATTND_SANITIZE)
  set(kills 50)
endif()
target_compile_definitions(contexts_test PRIVATE ATTND_KILLS=${kills})
