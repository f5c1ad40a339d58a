pkg_check_modules(JANSSON REQUIRED IMPORTED_TARGET jansson)

add_executable(gradbus_cli main.c outlet.c relay.c run.c site.c supervisor.c watchdog.c
               bench/command.c bench/measure.c bench/pattern.c bench/report.c)
target_link_libraries(gradbus_cli PRIVATE gradbus collective PkgConfig::JANSSON)
set_target_properties(gradbus_cli PROPERTIES OUTPUT_NAME gradbus
                      INSTALL_RPATH "$ORIGIN/${GRADBUS_LIB_FROM_BIN}")
gradbus_optimise_across_files(gradbus_cli)
