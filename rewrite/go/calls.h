/* What Go's system calls need beyond what syscall() does. */
#pragma once

#include "rewrite/go/entry.h"

/* False if the site should make the call itself. */
bool go_calls_serve(struct go_frame *frame);

/* This thread has asked for a vfork, and has not been seen as the parent since. */
extern THREAD_LOCAL bool go_calls_may_vfork;
bool go_calls_in_vfork_child(void);
