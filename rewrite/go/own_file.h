/* In a launched program, /proc/self/exe names the launcher. Calls that use it get the program's file instead. */
#pragma once

#include "rewrite/rewriter.h"

void own_file_set(int fd, const char *path);
/* False unless the call names that link, and has been made. */
bool own_file_serve(struct site_call *call);
