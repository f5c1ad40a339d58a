add_library(nccl_shim OBJECT admission.c bootstrap.c collectives.c communicator.c grouping.c
            interface.c life_cycle.c memory.c result.c sealed_box.c unsupported.c)
set_target_properties(nccl_shim PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_include_directories(nccl_shim SYSTEM PRIVATE ${SODIUM_INCLUDE_DIRS})
if(GRADBUS_HAS_CUDA)
  target_sources(nccl_shim PRIVATE device.c)
else()
  target_sources(nccl_shim PRIVATE device_off.c)
endif()
target_link_libraries(nccl_shim PUBLIC gradbus services)

set(exports ${CMAKE_CURRENT_SOURCE_DIR}/libgradbus-nccl.map)
foreach(library gradbus_nccl gradbus_nccl_preload)
  add_library(${library} SHARED)
  target_link_libraries(${library} PRIVATE nccl_shim)
  target_link_options(${library} PRIVATE LINKER:--version-script=${exports} LINKER:-z,nodelete)
  set_target_properties(${library} PROPERTIES LINK_DEPENDS ${exports})
endforeach()
set_target_properties(gradbus_nccl PROPERTIES OUTPUT_NAME gradbus-nccl INSTALL_RPATH "$ORIGIN")
install(TARGETS gradbus_nccl)

# With NCCL's SONAME, the preloaded shim keeps the loader from bringing in the real one. It is a
# second file, in a folder of its own, since ldconfig would make it the whole system's NCCL.
set(folder gradbus/preload)
file(MAKE_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/${folder})
set_target_properties(gradbus_nccl_preload PROPERTIES OUTPUT_NAME nccl SUFFIX .so.2
                      LIBRARY_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/${folder}
                      INSTALL_RPATH "$ORIGIN/../..")
# Older build folders have a link to the other file here, which would pass for being up to date.
if(IS_SYMLINK ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/${folder}/libnccl.so.2)
  file(REMOVE ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/${folder}/libnccl.so.2)
endif()
add_dependencies(gradbus_nccl gradbus_nccl_preload)
install(TARGETS gradbus_nccl_preload LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR}/${folder})
