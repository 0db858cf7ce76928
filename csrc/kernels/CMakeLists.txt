# The kernels need nothing but a compiler, so they can also be cross-compiled on their own.
add_library(fxq_kernels STATIC dispatch.cpp histogram.cpp)
target_link_libraries(fxq_kernels PUBLIC fxq_options)

function(fxq_add_instruction_set name)
  add_library(fxq_${name} OBJECT table.cpp)
  target_compile_definitions(fxq_${name} PRIVATE FXQ_ISA=${name} FXQ_ISA_${name})
  target_compile_options(fxq_${name} PRIVATE ${ARGN})
  target_link_libraries(fxq_${name} PRIVATE fxq_options)
  target_sources(fxq_kernels PRIVATE $<TARGET_OBJECTS:fxq_${name}>)
endfunction()

fxq_add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  fxq_add_instruction_set(avx2 -mavx2 -mf16c)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  fxq_add_instruction_set(neon)
  fxq_add_instruction_set(neon_dot -march=armv8.2-a+dotprod)
endif()
