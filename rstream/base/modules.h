/* Finds the files that are installed with the library, from the place of the file that holds this code. */
#pragma once

#include <limits.h>
#include <stdbool.h>

enum { MODULE_PATH_SIZE = PATH_MAX + 128 };

/* For the command, which lies elsewhere: go by this library's place instead. */
void modules_look_beside(const char *library);
/* `built` is the file's folder in the build tree. */
bool modules_find(const char *file, const char *built, char path[MODULE_PATH_SIZE]);
/* Loads libfabsock_NAME.so, or traces why not. */
void *modules_open(const char *name, const char *built);
