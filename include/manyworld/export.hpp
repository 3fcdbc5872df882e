// Marks the symbols that the shared library exports.
#pragma once

#define MANYWORLD_API __attribute__((visibility("default")))
