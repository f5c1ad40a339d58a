# A wheel has the installed tree inside the package. Otherwise the package is inside the tree.
set(preload_folder ${CMAKE_INSTALL_LIBDIR}/gradbus/preload)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/gradbus/python/gradbus)

configure_file(preload/sitecustomize.py ${PROJECT_BINARY_DIR}/${preload_folder} COPYONLY)
install(FILES preload/sitecustomize.py DESTINATION ${preload_folder})

find_package(Python3 3.11 COMPONENTS Interpreter Development.Module)
if(NOT Python3_Development.Module_FOUND)
  if(SKBUILD)
    message(FATAL_ERROR "gradbus cannot be built without the headers of Python 3.11 or later\n"
            " On Debian or Ubuntu: sudo apt install python3-dev\n"
            " On Fedora or RHEL: sudo dnf install python3-devel\n")
  endif()
  message(STATUS "The Python package is off, for lack of the headers of Python 3.11 or later")
  return()
endif()

add_library(python_native MODULE native/allocator.c native/allreduce.c native/array.c native/calls.c
            native/dlpack.c native/frames.c native/module.c native/service.c native/signals.c
            native/sites.c)
target_link_libraries(python_native PRIVATE Python3::Module services)
set_target_properties(python_native PROPERTIES OUTPUT_NAME _native PREFIX "" SUFFIX .abi3.so
                      C_VISIBILITY_PRESET hidden
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${package_folder})
# auditwheel copies only what is linked to. These are opened at run time.
if(GRADBUS_CARRY_LIBRARIES)
  file(TOUCH ${CMAKE_CURRENT_BINARY_DIR}/empty.c)
  foreach(name UCX MICROHTTPD SODIUM)
    string(TOLOWER gradbus-${name} target)
    add_library(${target} MODULE ${CMAKE_CURRENT_BINARY_DIR}/empty.c)
    target_link_options(${target} PRIVATE LINKER:--no-as-needed)
    target_link_libraries(${target} PRIVATE PkgConfig::${name})
    install(TARGETS ${target} DESTINATION ${CMAKE_INSTALL_LIBDIR})
  endforeach()
endif()
if(SKBUILD)
  install(TARGETS python_native DESTINATION .)
  return()
endif()
install(TARGETS python_native DESTINATION ${package_folder})

file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/gradbus
     gradbus/*.py gradbus/*.pyi gradbus/py.typed)
foreach(source IN LISTS sources)
  get_filename_component(folder ${package_folder}/${source} DIRECTORY)
  configure_file(gradbus/${source} ${PROJECT_BINARY_DIR}/${package_folder}/${source} COPYONLY)
  install(FILES gradbus/${source} DESTINATION ${folder})
endforeach()
