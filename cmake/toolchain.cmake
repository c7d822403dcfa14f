# Warnings, and the tools that shorten a build.

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
endif()

# The hot loops are generated at run time, so -O3 would only lengthen the build.
string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")

add_compile_options(-Wall -Wextra -Wpedantic -Wshadow -ffp-contract=off)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  # GCC 12 reports overlaps in std::string's own concatenation (GCC bug 105651).
  add_compile_options(-Wno-restrict)
endif()
if(WARMFUSE_SANITIZE)
  add_compile_options(-fsanitize=${WARMFUSE_SANITIZE} -fno-sanitize-recover=all -g1)
  add_compile_definitions(_GLIBCXX_ASSERTIONS WARMFUSE_SANITIZED)
  add_link_options(-fsanitize=${WARMFUSE_SANITIZE})
endif()
if(WARMFUSE_WERROR)
  add_compile_options(-Werror)
endif()
