# What `cmake --install` and CPack deliver: the shared library, its headers, the command and a CMake package.

include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

install(TARGETS warmfuse EXPORT warmfuse INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/warmfuse TYPE INCLUDE)
install(FILES LICENSE README.md CHANGELOG.md TYPE DOC)
install(DIRECTORY docs TYPE DOC)
# LLVM and {fmt} may lie where the loader does not look.
set_target_properties(warmfuse PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
if(TARGET warmfuse_command)
  install(TARGETS warmfuse_command)
  set_target_properties(warmfuse_command PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
endif()

# Users need no other package, so the exported target is the whole configuration.
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/warmfuse)
install(EXPORT warmfuse NAMESPACE warmfuse:: FILE warmfuse-targets.cmake DESTINATION ${package_folder})
file(CONFIGURE OUTPUT warmfuse-config.cmake @ONLY CONTENT "include(\"\${CMAKE_CURRENT_LIST_DIR}/warmfuse-targets.cmake\")\n")
# Source that was written for one version compiles with a later one, but for the steps in CHANGELOG.md.
write_basic_package_version_file(warmfuse-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/warmfuse-config.cmake ${PROJECT_BINARY_DIR}/warmfuse-config-version.cmake
        DESTINATION ${package_folder})

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_PACKAGE_FILE_NAME warmfuse-${PROJECT_VERSION}-${CMAKE_SYSTEM_PROCESSOR})
  set(CPACK_PACKAGE_CONTACT "The warmfuse project" CACHE STRING "The maintainer that a package names")
  set(CPACK_PACKAGE_DESCRIPTION "It records define-by-run tensor code in C++, fuses it and compiles it at run time.")
  set(CPACK_RESOURCE_FILE_LICENSE ${PROJECT_SOURCE_DIR}/LICENSE)
  set(CPACK_STRIP_FILES ON)
  set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
  set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
  include(CPack)
endif()
