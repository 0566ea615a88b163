find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module NumPy)

# cffi reads the runtime's own header, so no declaration is written twice.
set(header ${PROJECT_SOURCE_DIR}/src/host/runtime.h)
add_custom_command(
  OUTPUT _ffi.c
  COMMAND ${CMAKE_C_COMPILER} -E -P -DDFLOW_DECLARATIONS_ONLY -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}/src
          -MD -MF runtime.d -MT _ffi.c -include ${header} -x c /dev/null -o runtime.i
  COMMAND Python::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/generate_ffi.py runtime.i _ffi.c
  DEPENDS generate_ffi.py
  DEPFILE runtime.d
  VERBATIM)

file(GLOB bridge_sources CONFIGURE_DEPENDS *.c)
set_source_files_properties(${bridge_sources} PROPERTIES COMPILE_OPTIONS "${DFLOW_WARNINGS}")
Python_add_library(_ffi MODULE WITH_SOABI ${CMAKE_CURRENT_BINARY_DIR}/_ffi.c ${bridge_sources})
target_link_libraries(_ffi PRIVATE dflow_runtime Python::NumPy)
install(TARGETS _ffi DESTINATION dflowc/_binding)
