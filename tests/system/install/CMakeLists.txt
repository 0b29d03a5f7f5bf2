# The tests build this outside the tree. Here it only gets the compile command that lint needs.
add_library(rkv_outside_hello OBJECT EXCLUDE_FROM_ALL outside/hello.c)
