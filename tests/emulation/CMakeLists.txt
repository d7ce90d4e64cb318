cmake_minimum_required(VERSION 3.20)
project(compare_tiers LANGUAGES CXX)

include(../../plugins/cpu_native/csrc/kernels.cmake)
add_executable(compare_tiers compare_tiers.cpp)
target_link_libraries(compare_tiers PRIVATE treadle_kernels)
