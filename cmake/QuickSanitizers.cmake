# Shortens the sanitizers' build. Every file is still instrumented.

foreach(target attncheck attncheck_campaign attncheck_pages attncheck_reference attncheck_reports attncheck_shared attncheck_tools
               attncheck_worker fuzz_test plugin_faults reference_test)
  if(TARGET ${target})
    target_precompile_headers(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${CMAKE_CURRENT_LIST_DIR}/prelude.hpp>")
    target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fpch-preprocess>)
  endif()
endforeach()
