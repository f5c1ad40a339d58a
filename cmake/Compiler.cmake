set(CMAKE_C_STANDARD 17)
set(CMAKE_C_EXTENSIONS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

include_directories(${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
add_compile_definitions(_GNU_SOURCE)
# A fused multiply-add would round differently from one instruction set to the next.
add_compile_options(-ffp-contract=off -fno-semantic-interposition -Wall -Wextra -Wconversion
                    -Wshadow -Wformat=2 -Wstrict-prototypes -Wmissing-prototypes -Wvla
                    -Wno-missing-field-initializers)
if(GRADBUS_WERROR)
  add_compile_options(-Werror)
endif()

if(GRADBUS_SANITIZE)
  add_compile_options(-fsanitize=${GRADBUS_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${GRADBUS_SANITIZE})
  if(GRADBUS_SANITIZE MATCHES thread AND CMAKE_C_COMPILER_ID STREQUAL GNU)
    # It warns that it ignores fences. Ours order wake-ups only, and never publish data.
    add_compile_options(-Wno-tsan)
  endif()
else()
  # A small collective is a chain of short functions in several files.
  include(CheckIPOSupported)
  check_ipo_supported(RESULT GRADBUS_LTO)
endif()

# A part of gradbus that the daemon, the library and the command link in.
function(gradbus_part name)
  add_library(${name} STATIC ${ARGN})
  set_target_properties(${name} PROPERTIES C_VISIBILITY_PRESET hidden)
  gradbus_optimise_across_files(${name})
endfunction()

function(gradbus_optimise_across_files target)
  if(GRADBUS_LTO AND NOT CMAKE_BUILD_TYPE STREQUAL Debug)
    set_target_properties(${target} PROPERTIES INTERPROCEDURAL_OPTIMIZATION ON)
  endif()
endfunction()
