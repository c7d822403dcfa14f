find_package(CLI11 REQUIRED)

# The page's parts are compiled in, so that the command is one file and so is each page.
file(GLOB page_parts CONFIGURE_DEPENDS page/*)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${page_parts})
file(READ page/page.css style)
set(script "")
foreach(part common timeline charts page)
  file(READ page/${part}.js text)
  string(APPEND script "${text}")
endforeach()
file(READ page/page.html page)
string(CONFIGURE "${page}" page @ONLY)
file(CONFIGURE OUTPUT page.inc CONTENT "R\"page(@page@)page\"\n" @ONLY)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/main\\.cpp$")
add_library(warmfuse_tools STATIC ${sources})
target_include_directories(warmfuse_tools PUBLIC ${PROJECT_SOURCE_DIR} PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(warmfuse_tools PUBLIC warmfuse_runtime PRIVATE nlohmann_json::nlohmann_json CLI11::CLI11)
set_target_properties(warmfuse_tools PROPERTIES POSITION_INDEPENDENT_CODE ON) # The Python package has the command too.
# These would be slow to optimise.
set_source_files_properties(command_line.cpp selftest/checks.cpp PROPERTIES COMPILE_OPTIONS -O0)
# The tests compile this one for themselves, and must be able to link the others without it.
set_source_files_properties(selftest/oracle_scope.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

add_executable(warmfuse_command main.cpp)
set_target_properties(warmfuse_command PROPERTIES OUTPUT_NAME warmfuse)
target_link_libraries(warmfuse_command PRIVATE warmfuse_tools)
