# For scripts/build-wheels.sh. The wheel must need no newer library than the oldest system that it is for.

# The binaries hold their own libstdc++. They export none of it, or the one that PyTorch loads would replace parts.
file(CONFIGURE OUTPUT exports.map CONTENT "{ global: PyInit_*; attncheck_*; local: *; };\n")
add_link_options(-static-libstdc++ -Wl,--version-script=${PROJECT_BINARY_DIR}/exports.map)

# An installed libfmt would bring the builder's libstdc++ back.
find_path(fmt_headers fmt/format.h REQUIRED)
add_library(fmt::fmt INTERFACE IMPORTED)
target_include_directories(fmt::fmt INTERFACE ${fmt_headers})
target_compile_definitions(fmt::fmt INTERFACE FMT_HEADER_ONLY)
