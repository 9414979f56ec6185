attnd_add_cuda(delta_general ARCHITECTURES ${every_gpu} SOURCES recurrent.cu)
attnd_add_cuda(delta_ampere ARCHITECTURES ${every_gpu} OPTIONS ${quick_division} ${no_spills}
  SOURCES ampere.cu join.cu short.cu)
attnd_add_cuda(delta_hopper ARCHITECTURES ${hopper} OPTIONS ${quick_division} ${no_spills}
  SOURCES hopper.cu)
