# Neither links gRPC or protobuf, so both can run under ThreadSanitizer.
attnd_add_test(engine_parts_test
  SOURCES arena_test.cc batcher_test.cc digest_test.cc error_meter_test.cc machine_test.cc
          page_pool_test.cc strided_copy_test.cc
  LIBRARIES attnd_device attnd_fake_device attnd_ops)
attnd_add_test(engine_test
  SOURCES admission_test.cc cache_race_test.cc fairness_test.cc paging_test.cc plan_test.cc
          pinned_pool_test.cc scheduling_test.cc shared_prefix_test.cc verification_test.cc
  LIBRARIES attnd_ops attnd_fake_device)
