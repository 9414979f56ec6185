attnd_add_test(contexts_test
  SOURCES crash_test.cc node.cc prefix_test.cc saving_test.cc sweep_test.cc
  LIBRARIES attnd_contexts attnd_fake_device)
# A sanitized process is slow to fork.
target_compile_definitions(contexts_test PRIVATE ATTND_KILLS=$<IF:$<BOOL:${ATTND_SANITIZE}>,50,1000>)
