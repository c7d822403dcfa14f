# scripts/check-includes, on trees of one file with one include.

function(include_test name source header expected)
  set(root ${CMAKE_CURRENT_BINARY_DIR}/includes/${name})
  file(CONFIGURE OUTPUT ${root}/${source} CONTENT "#include \"${header}\"\n")
  add_test(NAME Includes.${name} COMMAND ${WARMFUSE_PYTHON3} ${PROJECT_SOURCE_DIR}/scripts/check-includes ${root})
  if(expected)
    set_tests_properties(Includes.${name} PROPERTIES PASS_REGULAR_EXPRESSION "${source}:1: ${header}: ${expected}")
  endif()
endfunction()

if(WARMFUSE_PYTHON3)
  include_test(MayGoDown src/runtime/capture/a.cpp runtime/record/recorder.h "")
  include_test(MayNotGoUp src/runtime/record/a.cpp runtime/capture/watcher.h "runtime/record lies below runtime/capture")
  include_test(NorThroughAPublicHeader src/runtime/run/a.cpp warmfuse/jit.h "runtime/run lies below runtime/capture")
  include_test(NorBetweenPublicHeaders include/warmfuse/ops/a.h warmfuse/nn.h "runtime/ops lies below runtime/nn")
  include_test(NorToAHigherLayer src/ir/a.cpp runtime/tensor/array.h "ir lies below runtime/tensor")
  include_test(ComeFromAKnownFolder src/runtime/a.cpp ir/op.h "src/runtime is not a known folder")
endif()
