// Included before every source of a sanitizer build. Abseil, protobuf and gRPC change their layouts
// and poison their own memory when their headers detect a sanitizer, but the libraries that we link
// were built without one. Our code is instrumented all the same.
#ifndef ATTND_CMAKE_HIDE_SANITIZERS_H_
#define ATTND_CMAKE_HIDE_SANITIZERS_H_

// Or the compiler warns of what follows.
#pragma GCC system_header

#undef __SANITIZE_ADDRESS__
#undef __SANITIZE_THREAD__
#undef __has_feature
#define __has_feature(feature) 0

#endif  // ATTND_CMAKE_HIDE_SANITIZERS_H_
