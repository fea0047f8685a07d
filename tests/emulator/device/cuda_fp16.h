// For source that includes the toolkit's header.

#pragma once

typedef _Float16 __half;

struct __half2 {
    __half x, y;
};
