# Makes each case of sameloss a ctest entry. See docs/reports.md.
#
#   cmake -S examples/ctest -B build -DSAMELOSS_FRAMEWORK=paddle
#   ctest --test-dir build -L quick -j 8
#
# A project that has called enable_testing() can take this folder with add_subdirectory().
cmake_minimum_required(VERSION 3.18)
project(sameloss_cases NONE)
enable_testing()

set(SAMELOSS_FRAMEWORK "" CACHE STRING "Only the cases of this framework: torch or paddle")
find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)

# With a framework named, its cases fail if it is missing. Otherwise they skip.
set(environment "")
if(SAMELOSS_FRAMEWORK)
  set(environment "SAMELOSS_FRAMEWORK=${SAMELOSS_FRAMEWORK}")
endif()

execute_process(
  COMMAND "${CMAKE_COMMAND}" -E env ${environment} "${Python3_EXECUTABLE}" -m sameloss list --labels
  WORKING_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}"
  RESULT_VARIABLE status
  OUTPUT_VARIABLE listing
  OUTPUT_STRIP_TRAILING_WHITESPACE)
if(NOT status EQUAL 0)
  message(FATAL_ERROR "${Python3_EXECUTABLE} could not list the cases of sameloss")
endif()

string(REPLACE "\n" ";" lines "${listing}")
foreach(line IN LISTS lines)
  string(REPLACE " " ";" labels "${line}")
  list(POP_FRONT labels id ranks)
  # One phase at a time, so that a case uses no more processors than it declares.
  add_test(NAME "${id}" COMMAND "${Python3_EXECUTABLE}" -m unittest -v "sameloss.${id}")
  set_tests_properties(
    "${id}"
    PROPERTIES LABELS "${labels}"
               PROCESSORS "${ranks}"
               ENVIRONMENT "SAMELOSS_JOBS=1;${environment}"
               SKIP_REGULAR_EXPRESSION "\nOK \\(skipped=1\\)\n$")
endforeach()
