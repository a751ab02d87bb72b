# Defines snugmem::shared and snugmem::static over the files that cargo makes.
# Further arguments go to add_library.
function(snugmem_import include_dir lib_dir bin_dir)
  foreach(linkage SHARED STATIC)
    string(TOLOWER "snugmem::${linkage}" target)
    add_library(${target} ${linkage} IMPORTED ${ARGN})
    set(name "${CMAKE_${linkage}_LIBRARY_PREFIX}snugmem_c${CMAKE_${linkage}_LIBRARY_SUFFIX}")
    set_target_properties(${target} PROPERTIES
      IMPORTED_LOCATION "${lib_dir}/${name}"
      INTERFACE_INCLUDE_DIRECTORIES "${include_dir}")
  endforeach()

  # The static library brings Rust's standard library, which needs the system's.
  if(WIN32)
    set_target_properties(snugmem::shared PROPERTIES
      IMPORTED_LOCATION "${bin_dir}/snugmem_c.dll"
      IMPORTED_IMPLIB "${lib_dir}/snugmem_c.dll.lib")
    target_link_libraries(snugmem::static INTERFACE advapi32 dbghelp ntdll userenv ws2_32)
  elseif(APPLE)
    target_link_libraries(snugmem::static INTERFACE
      "-framework CoreGraphics" "-framework Foundation" "-framework Metal" objc)
  else()
    set_target_properties(snugmem::shared PROPERTIES IMPORTED_NO_SONAME TRUE)
    target_link_libraries(snugmem::static INTERFACE ${CMAKE_DL_LIBS} m pthread)
  endif()
endfunction()
