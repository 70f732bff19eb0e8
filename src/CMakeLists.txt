add_subdirectory(base)
add_subdirectory(checkpoint)
add_subdirectory(text)
