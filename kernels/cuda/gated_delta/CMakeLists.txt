attnd_add_cuda(delta_general ARCHITECTURES ${every_gpu} SOURCES recurrent.cu)
attnd_add_cuda(delta_hopper ARCHITECTURES ${hopper} OPTIONS ${quick_division} ${no_spills}
  SOURCES chunked.cu join.cu)
