# Tests that run others again under a setting, or that compile for another processor.

function(guarded_test program filter)
  foreach(side start end)
    add_test(NAME guard_pages.${program}.${side} COMMAND ${program}_tests --gtest_brief=1 --gtest_filter=${filter})
    set_tests_properties(guard_pages.${program}.${side} PROPERTIES ENVIRONMENT
                         "WARMFUSE_GUARD_PAGES=${side};WARMFUSE_CACHE_DIR=${PROJECT_BINARY_DIR}/test-cache")
  endforeach()
endfunction()
guarded_test(ops *)
# The first measures the pool, which guarded blocks are no part of. The second counts pieces, and guarded programs are built whole.
# The third counts packed weights, and a guarded run reads a fresh copy of each input.
guarded_test(capture -CoreCache.*Workspace*:Pieces.Serve*:PackedWeights.AreKept*)
guarded_test(runtime *Primitive*)
guarded_test(pitfalls */Shapes.*-*OnCpu*)

# How the rows that are left are cut depends on the threads.
add_test(NAME ZeroRows.OnFiveThreads COMMAND capture_tests --gtest_brief=1 --gtest_filter=ZeroRows.*)
set_tests_properties(ZeroRows.OnFiveThreads PROPERTIES ENVIRONMENT
                     "WARMFUSE_NUM_THREADS=5;WARMFUSE_CACHE_DIR=${PROJECT_BINARY_DIR}/test-cache")

add_test(NAME Amx.InChainsAndEpilogues COMMAND capture_tests --gtest_brief=1 --gtest_filter=*Chain*:Epilogues.*:ZeroRows.*:BFloat16.*)
add_test(NAME Amx.IsTriedInTime COMMAND jit_tests --gtest_brief=1 --gtest_filter=Amx.IsTried*)
set_tests_properties(Amx.InChainsAndEpilogues Amx.IsTriedInTime PROPERTIES ENVIRONMENT
                     "WARMFUSE_CPU=emulate-amx;WARMFUSE_CACHE_DIR=${PROJECT_BINARY_DIR}/test-cache")

# Targets.* has LLVM compile kernels for Arm. This does the same for the library's own Arm instructions. Their header
# needs only <cstdint>, so a stand-in for that takes the place of a cross toolchain.
find_program(WARMFUSE_CLANG NAMES clang++-22 clang++-19 clang++)
if(WARMFUSE_CLANG)
  set(arm ${CMAKE_CURRENT_BINARY_DIR}/arm)
  file(CONFIGURE OUTPUT ${arm}/cstdint CONTENT "namespace std { using uint64_t = __UINT64_TYPE__; }\n")
  file(CONFIGURE OUTPUT ${arm}/flush.cpp CONTENT [[
#include "jit/cpu/float_mode.h"
using namespace warmfuse::exec::cpu;
void flush() { const FloatModeScope scope(FloatMode::current().flushing(true)); }
]])
  add_test(NAME Targets.TheFloatModeCompilesForArm
           COMMAND ${WARMFUSE_CLANG} --target=aarch64-linux-gnu -std=c++20 -O1 -Wall -Wextra -Werror -nostdinc -I${arm}
                   -I${PROJECT_SOURCE_DIR}/src -S -o - ${arm}/flush.cpp)
  set_tests_properties(Targets.TheFloatModeCompilesForArm PROPERTIES PASS_REGULAR_EXPRESSION "mrs.*FPCR.*#0x1000000.*msr.FPCR")
endif()
