# The extension module warmfuse._core. The package can be imported from this folder of the build tree.

set(WARMFUSE_PREBUILT "" CACHE PATH "A build tree of these sources, whose libraries the extension is to take")

# The last component is there in a wheel's build by Python 3.12 or later. nanobind then keeps to the stable ABI.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind 3 CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS src/*.cpp)
# Without NOMINSIZE, the whole engine would be linked to copies of its templates that were compiled for size.
nanobind_add_module(warmfuse_python STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN warmfuse ${sources})
get_target_property(nanobind_library warmfuse_python LINK_LIBRARIES)
target_compile_options(${nanobind_library} PRIVATE -w)
set(package ${CMAKE_CURRENT_BINARY_DIR}/warmfuse)
set_target_properties(warmfuse_python PROPERTIES OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${package})
target_include_directories(warmfuse_python PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include
                                                   ${PROJECT_SOURCE_DIR}/src)
target_include_directories(warmfuse_python SYSTEM PRIVATE $<TARGET_PROPERTY:fmt::fmt,INTERFACE_INCLUDE_DIRECTORIES>)
set_source_files_properties(src/fmt.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

# It carries whatever a bare system lacks. So it takes the layers as files, without the shared libraries of their
# targets, and LLVM's archives instead.
foreach(layer tools ${warmfuse_layers})
  set(archive $<TARGET_FILE:warmfuse_${layer}>)
  if(WARMFUSE_PREBUILT)
    get_target_property(folder warmfuse_${layer} BINARY_DIR)
    file(RELATIVE_PATH folder ${PROJECT_BINARY_DIR} ${folder})
    set(archive ${WARMFUSE_PREBUILT}/${folder}/libwarmfuse_${layer}.a)
  endif()
  target_link_libraries(warmfuse_python PRIVATE ${archive})
endforeach()
if(TARGET zstd::libzstd_static)
  get_target_property(support_needs LLVMSupport INTERFACE_LINK_LIBRARIES)
  list(TRANSFORM support_needs REPLACE libzstd_shared libzstd_static)
  set_target_properties(LLVMSupport PROPERTIES INTERFACE_LINK_LIBRARIES "${support_needs}")
endif()
llvm_map_components_to_libnames(llvm_archives orcjit nativecodegen)
target_link_libraries(warmfuse_python PRIVATE ${llvm_archives} Threads::Threads ${CMAKE_DL_LIBS})
# Debian has no archives of these that a module could take, so they go into the package as they are.
foreach(library ${WARMFUSE_ONNX_LIBRARIES})
  target_link_libraries(warmfuse_python PRIVATE ${library})
  file(REAL_PATH ${library} file)
  if(file MATCHES "([^/]+\\.so\\.[0-9]+)[.0-9]*$")
    file(MAKE_DIRECTORY ${package}/_libs)
    file(CREATE_LINK ${file} ${package}/_libs/${CMAKE_MATCH_1} SYMBOLIC)
    install(PROGRAMS ${file} RENAME ${CMAKE_MATCH_1} DESTINATION warmfuse/_libs COMPONENT python EXCLUDE_FROM_ALL)
    set_target_properties(warmfuse_python PROPERTIES INSTALL_RPATH $ORIGIN/_libs BUILD_WITH_INSTALL_RPATH ON)
    # A RUNPATH would hide the interpreter's own path, where conda has the newer libstdc++ that its PyTorch needs.
    target_link_options(warmfuse_python PRIVATE LINKER:--disable-new-dtags)
  endif()
endforeach()
# The notices of what the package carries. Debian keeps each library's beside its manual.
set(carried llvm-${LLVM_VERSION_MAJOR}-dev libfmt-dev libxxhash-dev libzstd-dev nlohmann-json3-dev)
if(WARMFUSE_HAVE_ONNX)
  list(APPEND carried libonnx-dev libprotobuf-dev)
endif()
set(notices DESTINATION warmfuse/_licenses COMPONENT python EXCLUDE_FROM_ALL)
foreach(name ${carried})
  if(EXISTS /usr/share/doc/${name}/copyright)
    file(REAL_PATH /usr/share/doc/${name}/copyright notice)
    string(REGEX REPLACE "-dev$" ".txt" name ${name})
    install(FILES ${notice} RENAME ${name} ${notices})
  else()
    message(WARNING "The package will lack the licence notice of ${name}. Add it before you pass the wheel on.")
  endif()
endforeach()
file(GLOB notice ${nanobind_DIR}/../../nanobind-*.dist-info/licenses/LICENSE)
install(FILES ${notice} RENAME nanobind.txt ${notices})
# PyTorch and JAX bring other versions of LLVM into the process, so no symbol but the module's entry shows.
file(CONFIGURE OUTPUT exports.map CONTENT "{ global: PyInit__core; local: *; };\n")
target_link_options(warmfuse_python PRIVATE LINKER:--as-needed
                    LINKER:--version-script=${CMAKE_CURRENT_BINARY_DIR}/exports.map)

file(MAKE_DIRECTORY ${package})
file(GLOB members CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/warmfuse warmfuse/[!_]* warmfuse/_*.py)
foreach(member ${members})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/warmfuse/${member} ${package}/${member} SYMBOLIC)
endforeach()

# The stubs are made from the module itself.
nanobind_add_stub(warmfuse_python_stubs MODULE warmfuse._core RECURSIVE INCLUDE_PRIVATE
                  PATTERN_FILE ${CMAKE_CURRENT_SOURCE_DIR}/stubs.txt
                  OUTPUT_PATH ${package} OUTPUT ${package}/_core/__init__.pyi PYTHON_PATH ${CMAKE_CURRENT_BINARY_DIR}
                  DEPENDS warmfuse_python ${CMAKE_CURRENT_SOURCE_DIR}/warmfuse/_methods.py)

install(TARGETS warmfuse_python LIBRARY DESTINATION warmfuse COMPONENT python EXCLUDE_FROM_ALL)
install(DIRECTORY ${package}/_core DESTINATION warmfuse COMPONENT python EXCLUDE_FROM_ALL)
