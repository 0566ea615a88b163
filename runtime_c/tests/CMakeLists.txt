enable_language(CXX)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_EXTENSIONS OFF)
add_compile_options(${DFLOW_WARNINGS} -Wpedantic)

# The twin has the same names and default visibility, as a user's own build might.
foreach(library udfs udfs_twin)
  add_library(${library} MODULE udfs.cpp)
  target_include_directories(${library} PRIVATE ../include)
endforeach()
target_compile_definitions(udfs PRIVATE LIBRARY_NUMBER=1)
target_compile_definitions(udfs_twin PRIVATE LIBRARY_NUMBER=2)
set_target_properties(udfs PROPERTIES CXX_VISIBILITY_PRESET hidden)
add_library(windows MODULE ../builtins/windows.cpp)
target_include_directories(windows PRIVATE ../include)
set_target_properties(windows PROPERTIES CXX_VISIBILITY_PRESET hidden)
add_library(kernels MODULE kernels.cpp)
target_include_directories(kernels PRIVATE ../include)
add_library(future_abi MODULE future_abi.c)
target_include_directories(future_abi PRIVATE ../include)

add_library(harness OBJECT harness.c)
target_link_libraries(harness PUBLIC dflow_runtime)
target_include_directories(harness PUBLIC .)
target_compile_definitions(harness PUBLIC UDFS="$<TARGET_FILE:udfs>" UDFS_TWIN="$<TARGET_FILE:udfs_twin>"
                                          KERNELS="$<TARGET_FILE:kernels>"
                                          FUTURE_ABI="$<TARGET_FILE:future_abi>" WINDOWS="$<TARGET_FILE:windows>")

file(GLOB_RECURSE tests CONFIGURE_DEPENDS test_*.c)
foreach(source IN LISTS tests)
  cmake_path(GET source STEM name)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE harness dflow_runtime)
  # The sanitizers can only watch a library's exceptions if the C++ library is there from the start.
  set_target_properties(${name} PROPERTIES LINKER_LANGUAGE CXX)
  target_link_options(${name} PRIVATE LINKER:--no-as-needed)
  add_dependencies(${name} udfs udfs_twin windows kernels future_abi)
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES TIMEOUT 120)
endforeach()

# The simulator has only the flow and the layers below it, and gives them a clock of its own.
file(GLOB simulator_sources CONFIGURE_DEPENDS flow/simulator/*.c)
add_executable(simulate ${simulator_sources})
target_link_libraries(simulate PRIVATE dflow_flow dflow_memory dflow_base Threads::Threads m)
target_link_options(simulate PRIVATE LINKER:--wrap=clock_gettime)
add_test(NAME simulate COMMAND simulate)
set_tests_properties(simulate PROPERTIES TIMEOUT 120)
# Wake-ups that too few schedules need for the sample above to have one: after a pusher stops waiting, for an
# activation that a session has made, and after an idle session's marker has loosened a tight edge.
foreach(seed 251662 600701 762178)
  add_test(NAME simulate_${seed} COMMAND simulate 1 ${seed})
  set_tests_properties(simulate_${seed} PROPERTIES TIMEOUT 120)
endforeach()
