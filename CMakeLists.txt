cmake_minimum_required(VERSION 3.22)
project(fxq LANGUAGES CXX)

option(FXQ_WARNINGS_AS_ERRORS "Fail on compiler warnings" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

add_library(fxq_options INTERFACE)
target_include_directories(fxq_options INTERFACE csrc)
# A fused multiply-add rounds once where the definitions round twice.
target_compile_options(fxq_options INTERFACE -ffp-contract=off -Wall -Wextra
                       $<$<BOOL:${FXQ_WARNINGS_AS_ERRORS}>:-Werror>)

add_subdirectory(csrc/kernels)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG QUIET)
include(cmake/Torch.cmake)

file(GLOB sources CONFIGURE_DEPENDS csrc/engines/*.cpp csrc/ops/*.cpp csrc/python/*.cpp)
foreach(engine fbgemm qnnpack)
  string(TOUPPER "FXQ_HAS_${engine}" flag)
  list(APPEND engine_flags "${flag}=$<BOOL:${${flag}}>")
  if(NOT ${flag})
    list(FILTER sources EXCLUDE REGEX "/${engine}_gemm.cpp$")
  endif()
endforeach()
if(pybind11_FOUND)
  pybind11_add_module(_C NO_EXTRAS ${sources})
else()  # the copy among torch's headers will do, on a machine that cannot fetch one
  Python_add_library(_C MODULE WITH_SOABI ${sources})
endif()
target_compile_definitions(_C PRIVATE ${engine_flags})
target_link_libraries(_C PRIVATE fxq_kernels fxq_torch)
# Parsing torch's headers again for each op would be most of the build.
target_precompile_headers(_C PRIVATE <ATen/core/Tensor.h> <ATen/Parallel.h> <torch/library.h>)

# Python reads this before it loads _C, which could fail obscurely beside another torch.
file(CONFIGURE OUTPUT _C.torch CONTENT "${FXQ_TORCH_VERSION}\n")
install(TARGETS _C DESTINATION fxq)
install(FILES ${CMAKE_BINARY_DIR}/_C.torch DESTINATION fxq)
