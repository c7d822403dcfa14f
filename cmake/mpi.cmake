# Finds MPI. Its library is opened when a job of several ranks starts, so nothing links to it.
#
#   WARMFUSE_HAVE_MPI      Whether jobs of several ranks can run
#   WARMFUSE_MPI_LIBRARY   The library's path, ending in its major version

option(WARMFUSE_MPI "Support jobs of several processes if MPI is found" ON)
set(WARMFUSE_HAVE_MPI OFF)
if(WARMFUSE_MPI)
  find_package(MPI 3 QUIET COMPONENTS C)
endif()
if(NOT WARMFUSE_MPI OR NOT MPI_C_FOUND OR NOT MPI_C_LIBRARIES)
  message(STATUS "MPI: off, so programs run as one process")
  return()
endif()

list(GET MPI_C_LIBRARIES 0 mpi_library)
file(REAL_PATH ${mpi_library} mpi_library)
string(REGEX REPLACE "(\\.so\\.[0-9]+)[.0-9]*$" "\\1" WARMFUSE_MPI_LIBRARY ${mpi_library})
set(WARMFUSE_HAVE_MPI ON)
message(STATUS "MPI: on, with ${WARMFUSE_MPI_LIBRARY}")
