find_package(Python 3.12 REQUIRED COMPONENTS Interpreter Development.Module Development.SABIModule)
find_package(nanobind CONFIG REQUIRED)
# The stable ABI lets a bundle run on another machine's Python, from 3.12 on.
nanobind_add_module(attnd_bench STABLE_ABI NB_SUPPRESS_WARNINGS kernels/bindings.cc)
target_link_libraries(attnd_bench PRIVATE attnd_kernels_cpu attnd_kernels_reference)
# Keeps our CUDA runtime apart from the one that PyTorch brings into the same process.
target_link_options(attnd_bench PRIVATE LINKER:--exclude-libs,ALL)
if(ATTND_CUDA)
  target_link_libraries(attnd_bench PRIVATE attnd_kernels_cuda)
  target_compile_definitions(attnd_bench PRIVATE ATTND_CUDA)
endif()

add_executable(echo_server server/echo_server.cc)
target_link_libraries(echo_server PRIVATE attnd_proto attnd_tcmalloc)

foreach(program fork_steps step_latency)
  add_executable(${program} server/${program}.cc)
  add_dependencies(${program} attnd echo_server)
  target_link_libraries(${program} PRIVATE attnd_load absl::str_format CLI11::CLI11)
endforeach()
