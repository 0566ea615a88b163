# DFEX_LAYOUT tells whether a dflow-exec fits a bundle's graphs.
file(SHA256 "${CMAKE_CURRENT_LIST_DIR}/graphs.h" graphs_hash)
file(SHA256 "${CMAKE_CURRENT_LIST_DIR}/../src/flow/description.h" runtime_hash)
set(DFEX_LAYOUT "DFEX_LAYOUT=\"${graphs_hash}${runtime_hash}\"")
