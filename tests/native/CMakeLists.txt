# Tests the kernels without torch or Python, so that they can be cross-compiled and emulated.
cmake_minimum_required(VERSION 3.22)
project(fxq_native_tests LANGUAGES CXX)

option(FXQ_WARNINGS_AS_ERRORS "Fail on compiler warnings" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

# Keep these equal to the options in the top CMakeLists.txt, which cannot be read without torch.
set(csrc "${PROJECT_SOURCE_DIR}/../../csrc")
add_library(fxq_options INTERFACE)
target_include_directories(fxq_options INTERFACE "${csrc}")
target_compile_options(fxq_options INTERFACE -ffp-contract=off -Wall -Wextra
                       $<$<BOOL:${FXQ_WARNINGS_AS_ERRORS}>:-Werror>)
add_subdirectory("${csrc}/kernels" kernels)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(test_kernels ${sources})
target_link_libraries(test_kernels PRIVATE fxq_kernels)
