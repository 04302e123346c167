# Most of the harness does little arithmetic, and optimising it fully would take a third of the build.

set(warm -O1)
if(ATTNCHECK_SANITIZE)
  set(warm -Og)
endif()
foreach(target attncheck attncheck_reports)
  target_compile_options(${target} PRIVATE -Og)
endforeach()
target_compile_options(attncheck_campaign PRIVATE ${warm})
foreach(folder bench cases diagnosis score worker)
  file(GLOB cold fuzz/${folder}/*.cpp ${PROJECT_BINARY_DIR}/joined/attncheck_judge/${folder}.cpp)
  set_property(SOURCE ${cold} TARGET_DIRECTORY attncheck_judge APPEND PROPERTY COMPILE_OPTIONS ${warm})
endforeach()
