# Defines the target fxq_torch from the torch that Python imports, and finds its engines.
#
# Torch's own CMake package is not used: beside a CUDA wheel it demands a CUDA toolkit, and fxq
# links only the CPU libraries.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import torch; print(torch.__path__[0], torch.__version__, int(torch.compiled_with_cxx11_abi()), sep=';', end='')"
  OUTPUT_VARIABLE torch_facts COMMAND_ERROR_IS_FATAL ANY)
list(POP_FRONT torch_facts torch_root FXQ_TORCH_VERSION torch_abi)

add_library(fxq_torch INTERFACE)
target_include_directories(fxq_torch SYSTEM INTERFACE "${torch_root}/include")
target_compile_definitions(fxq_torch INTERFACE _GLIBCXX_USE_CXX11_ABI=${torch_abi})
set(torch_libraries c10 torch_cpu)
list(TRANSFORM torch_libraries PREPEND "${torch_root}/lib/lib")
list(TRANSFORM torch_libraries APPEND "${CMAKE_SHARED_LIBRARY_SUFFIX}")
target_link_libraries(fxq_torch INTERFACE ${torch_libraries}
                      "${torch_root}/lib/libtorch_python${CMAKE_SHARED_LIBRARY_SUFFIX}")

# Without OpenMP, at::parallel_for is silently serial. The runtime is left unlinked, so that its
# symbols resolve to the copy that torch loaded and the process has one thread pool.
if(APPLE)
  target_compile_options(fxq_torch INTERFACE -Xpreprocessor -fopenmp)
else()
  target_compile_options(fxq_torch INTERFACE -fopenmp)
endif()

# An engine is built only if this torch has its header and exports its functions.
include(CheckCXXSourceCompiles)
set(missing_headers "${PROJECT_SOURCE_DIR}/csrc/engines/missing_headers")
target_include_directories(fxq_torch INTERFACE "${missing_headers}")
set(CMAKE_REQUIRED_INCLUDES "${torch_root}/include" "${missing_headers}")
set(CMAKE_REQUIRED_LIBRARIES ${torch_libraries})
if(NOT APPLE)
  set(CMAKE_REQUIRED_LINK_OPTIONS "LINKER:--allow-shlib-undefined")
endif()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  check_cxx_source_compiles(
    "#include <fbgemm/Fbgemm.h>
     int main() { return fbgemm::PackAMatrix<uint8_t>::packedBufferSize(); }" FXQ_HAS_FBGEMM)
endif()
check_cxx_source_compiles(
  "#include <qnnpack_func.h>
   auto* volatile linear = qnnpack::qnnpackLinearDynamic;
   int main() { return pytorch_qnnp_initialize(); }" FXQ_HAS_QNNPACK)
