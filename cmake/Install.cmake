# Installs the library, its headers and its Gloo module as a relocatable CMake package.

include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/manyworld)

install(TARGETS manyworld EXPORT manyworldTargets
        LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR}
                COMPONENT manyworld_runtime
                NAMELINK_COMPONENT manyworld_development)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/manyworld
        DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}
        COMPONENT manyworld_development)

# The library looks for its modules in the folder manyworld/ beside itself. They are not exported,
# because nobody links them.
set(package_has_gloo FALSE)
if(TARGET manyworld_gloo)
  set(package_has_gloo TRUE)
  install(TARGETS manyworld_gloo
          LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR}/manyworld COMPONENT manyworld_runtime)
endif()

configure_package_config_file(${CMAKE_CURRENT_LIST_DIR}/manyworldConfig.cmake.in
                              ${PROJECT_BINARY_DIR}/package/manyworldConfig.cmake
                              INSTALL_DESTINATION ${package_dir}
                              NO_SET_AND_CHECK_MACRO)
# The promise is source compatibility, so a later version serves a request for an earlier one.
write_basic_package_version_file(${PROJECT_BINARY_DIR}/package/manyworldConfigVersion.cmake
                                 COMPATIBILITY SameMajorVersion)

install(EXPORT manyworldTargets NAMESPACE manyworld:: DESTINATION ${package_dir}
        COMPONENT manyworld_development)
install(FILES ${PROJECT_BINARY_DIR}/package/manyworldConfig.cmake
              ${PROJECT_BINARY_DIR}/package/manyworldConfigVersion.cmake
        DESTINATION ${package_dir}
        COMPONENT manyworld_development)
install(FILES ${PROJECT_SOURCE_DIR}/LICENSE DESTINATION ${CMAKE_INSTALL_DATAROOTDIR}/doc/manyworld
        COMPONENT manyworld_runtime)
