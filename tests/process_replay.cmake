# scripts/process-replay, between this build and the same under a setting.

function(replay_test name setting expected)
  set(other ${CMAKE_CURRENT_BINARY_DIR}/replay/${name})
  file(GENERATE OUTPUT ${other}/bin/warmfuse-bench
       CONTENT "#!/bin/sh\n${setting} exec '$<TARGET_FILE:warmfuse-bench>' \"$@\"\n"
       FILE_PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE)
  add_test(NAME ProcessReplay.${name}
           COMMAND ${WARMFUSE_PYTHON3} ${PROJECT_SOURCE_DIR}/scripts/process-replay ${PROJECT_BINARY_DIR} ${other} mlp)
  set_tests_properties(ProcessReplay.${name} PROPERTIES PASS_REGULAR_EXPRESSION "${expected}")
endfunction()

if(WARMFUSE_PYTHON3)
  # This target has other keys, and the same code for float32.
  replay_test(SeesThroughNewKeys WARMFUSE_CPU=emulate-bf16 "^mlp: the same [^\n]* kernels, under new keys\n$")
  replay_test(ListsWhatAPassChanges WARMFUSE_DISABLE_PASSES=fuse_gemm_epilogues
              "^mlp: DIFFERS.*\n  kernels\n.*\n  train_step: instructions\n    -forward [^\n]*matmul add")
endif()
