# A project that uses snugmem as anyone would: from its source, or from an install.
cmake_minimum_required(VERSION 3.21)
project(consumer LANGUAGES C CXX)

if(FROM_SOURCE)
  include(FetchContent)
  FetchContent_Declare(snugmem
    SOURCE_DIR "${CMAKE_CURRENT_SOURCE_DIR}/../../../.."
    SOURCE_SUBDIR crates/snugmem-c)
  FetchContent_MakeAvailable(snugmem)
else()
  find_package(snugmem 0.1 REQUIRED)
endif()
find_package(Vulkan REQUIRED)

set(CMAKE_C_STANDARD 99)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_CXX_EXTENSIONS OFF)
# Warnings in snugmem's headers count too.
set(CMAKE_NO_SYSTEM_FROM_IMPORTED ON)
set(sanitize -fsanitize=address,undefined -fno-sanitize-recover=all)
add_compile_options(-g -Wall -Wextra -Wpedantic -Werror ${sanitize})
add_link_options(${sanitize})

enable_testing()
function(program name source)
  add_executable(${name} ${source} keep_loaded.c)
  target_link_libraries(${name} PRIVATE ${ARGN})
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77)
endfunction()

program(host host.c snugmem::static)
program(vulkan vulkan.c snugmem::shared Vulkan::Vulkan)
program(cuda cuda.c snugmem::shared ${CMAKE_DL_LIBS})
program(pmr pmr.cpp snugmem::shared)
