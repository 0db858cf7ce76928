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

# The bindings are built by the code that also serves `python -m fxq_binding`, where there is no
# CMake. It always runs, and knows which of its objects still hold.
find_package(Python REQUIRED COMPONENTS Interpreter)
add_custom_target(
  bindings ALL
  COMMAND Python::Interpreter ${PROJECT_SOURCE_DIR}/scripts/build_bindings.py
          $<TARGET_FILE:fxq_kernels> work bindings
          $<$<BOOL:${FXQ_WARNINGS_AS_ERRORS}>:--warnings-as-errors>
  USES_TERMINAL COMMAND_EXPAND_LISTS VERBATIM)

install(DIRECTORY ${CMAKE_BINARY_DIR}/bindings/ DESTINATION fxq_binding USE_SOURCE_PERMISSIONS)
# What a binding for another torch is built from.
install(TARGETS fxq_kernels DESTINATION fxq_binding)
install(DIRECTORY csrc DESTINATION fxq_binding FILES_MATCHING PATTERN *.h PATTERN *.cpp)
