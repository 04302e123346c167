# Shortens the sanitizers' build. Every file is still instrumented.

# These do little arithmetic, and optimising instrumented code takes longer than running it.
foreach(target attncheck attncheck_campaign attncheck_reports)
  target_compile_options(${target} PRIVATE -Og)
endforeach()
foreach(folder bench cases diagnosis score worker)
  file(GLOB cold fuzz/${folder}/*.cpp ${PROJECT_BINARY_DIR}/joined/attncheck_judge/${folder}.cpp)
  set_property(SOURCE ${cold} TARGET_DIRECTORY attncheck_judge APPEND PROPERTY COMPILE_OPTIONS -Og)
endforeach()

foreach(target attncheck attncheck_campaign attncheck_judge attncheck_reference attncheck_reports fuzz_test
               plugin_faults reference_test)
  if(TARGET ${target})
    target_precompile_headers(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${CMAKE_CURRENT_LIST_DIR}/prelude.hpp>")
    target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fpch-preprocess>)
  endif()
endforeach()
