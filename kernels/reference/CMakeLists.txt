add_library(attnd_kernels_reference STATIC attention.cc error_meter.cc gated_delta.cc softmax.cc)
target_link_libraries(attnd_kernels_reference PUBLIC attnd_kernels)
