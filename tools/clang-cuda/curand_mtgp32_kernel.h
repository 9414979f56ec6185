// Clang's CUDA prelude includes this cuRAND header whether or not a program uses cuRAND. Ours does
// not, so clang-tidy gets this empty one and the environment is spared the library.
