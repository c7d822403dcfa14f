foreach(layer ${warmfuse_layers})
  list(APPEND archives $<TARGET_FILE:warmfuse_${layer}>)
endforeach()
add_test(NAME install.exports
         COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/exports ${PROJECT_SOURCE_DIR}/include $<TARGET_FILE:warmfuse> ${archives})

# A plain program cannot load a library that needs a sanitizer.
if(PROJECT_IS_TOP_LEVEL AND WARMFUSE_INSTALL AND NOT WARMFUSE_SANITIZE)
  foreach(how prefix package)
    add_test(NAME install.${how} COMMAND ${PROJECT_SOURCE_DIR}/scripts/check-install ${how} ${PROJECT_BINARY_DIR})
    set_tests_properties(install.${how} PROPERTIES ENVIRONMENT CXX=${CMAKE_CXX_COMPILER} RESOURCE_LOCK install_manifest)
  endforeach()
endif()
