cmake_minimum_required(VERSION 3.20)
project(treadle_cpu_native LANGUAGES CXX)

include(kernels.cmake)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_native NB_STATIC NB_SUPPRESS_WARNINGS python/module.cpp python/bind_step.cpp)
target_link_libraries(_native PRIVATE treadle_kernels)
install(TARGETS _native LIBRARY DESTINATION treadle_cpu_native)
