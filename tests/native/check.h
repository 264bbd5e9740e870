#pragma once

#include <cstdio>
#include <cstdlib>

inline long checks_passed = 0;

#define CHECK(condition)                                                   \
  do {                                                                     \
    if (!(condition)) {                                                    \
      std::fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition); \
      std::exit(1);                                                        \
    }                                                                      \
    ++checks_passed;                                                       \
  } while (false)
