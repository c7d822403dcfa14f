foreach(layer ${warmfuse_layers})
  list(APPEND archives $<TARGET_FILE:warmfuse_${layer}>)
endforeach()
add_test(NAME install.exports
         COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/exports ${PROJECT_SOURCE_DIR}/include $<TARGET_FILE:warmfuse> ${archives})

# A plain program cannot load a library that needs a sanitizer.
if(WARMFUSE_SANITIZE)
  return()
endif()

add_library(warmfuse_test_plugin MODULE plugin.cpp)
set_target_properties(warmfuse_test_plugin PROPERTIES CXX_VISIBILITY_PRESET hidden)
target_link_libraries(warmfuse_test_plugin PRIVATE warmfuse::warmfuse)
add_executable(plugin_host host.c)
target_link_libraries(plugin_host PRIVATE ${CMAKE_DL_LIBS})
add_test(NAME install.plugin COMMAND plugin_host $<TARGET_FILE:warmfuse_test_plugin>)
set_tests_properties(install.plugin PROPERTIES ENVIRONMENT WARMFUSE_CACHE_DIR=${PROJECT_BINARY_DIR}/test-cache)

if(PROJECT_IS_TOP_LEVEL AND WARMFUSE_INSTALL)
  foreach(how prefix package)
    add_test(NAME install.${how} COMMAND ${PROJECT_SOURCE_DIR}/scripts/check-install ${how} ${PROJECT_BINARY_DIR})
    set_tests_properties(install.${how} PROPERTIES ENVIRONMENT CXX=${CMAKE_CXX_COMPILER} RESOURCE_LOCK install_manifest)
  endforeach()
endif()
