include(CMakePackageConfigHelpers)
set(package_directory ${CMAKE_INSTALL_LIBDIR}/cmake/gradbus)

install(TARGETS gradbus EXPORT gradbus)
install(TARGETS gradbusd gradbus_cli)
install(FILES include/gradbus.h TYPE INCLUDE)
install(EXPORT gradbus NAMESPACE gradbus:: FILE gradbusConfig.cmake DESTINATION ${package_directory})
write_basic_package_version_file(gradbusConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/gradbusConfigVersion.cmake DESTINATION ${package_directory})

# Paths start from the file's own place, so that the tree works from any prefix.
file(RELATIVE_PATH include_from_lib ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/gradbus.pc.in gradbus.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/gradbus.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

if(SKBUILD)
  return()
endif()
# systemd looks under lib, whatever the folder for libraries is.
install(FILES systemd/gradbus.service systemd/gradbus.socket DESTINATION lib/systemd/system)
install(DIRECTORY systemd/user DESTINATION lib/systemd)
install(FILES systemd/gradbus.sysusers DESTINATION lib/sysusers.d RENAME gradbus.conf)
install(FILES systemd/alerts.yml systemd/dashboard.json systemd/gradbus.conf
        DESTINATION ${CMAKE_INSTALL_DATADIR}/gradbus)
install(FILES man/gradbus.1 man/gradbus-bench.1 man/gradbus-run.1
        DESTINATION ${CMAKE_INSTALL_MANDIR}/man1)
install(FILES man/gradbus.conf.5 DESTINATION ${CMAKE_INSTALL_MANDIR}/man5)
install(FILES man/gradbusd.8 DESTINATION ${CMAKE_INSTALL_MANDIR}/man8)
foreach(command gradbus gradbusd)
  install(FILES cli/completion.bash DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions
          RENAME ${command})
endforeach()
