attnd_add_test(contract_test
  SOURCES cache_attention_test.cc cache_contract.cc cache_formats_test.cc cache_model_test.cc
          cache_pages_test.cc cache_select_test.cc
          cache_state_test.cc cache_tiers_test.cc contract.cc formula_test.cc gated_delta_test.cc
          isolation_test.cc random_request.cc shapes_test.cc shared_memory_test.cc softmax_test.cc
          traffic_test.cc
  LIBRARIES attnd_test_support)
# The longest by far, so it starts first. The others cost the seconds that they last took.
set_tests_properties(contract_test PROPERTIES COST 10000)
