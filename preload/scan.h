/*
 * Keeps a process on the kernel if some of its code can use a stream without libc. The loaded objects are scanned for
 * system call instructions when the first stream is busy, and later objects as they are loaded. A fork child inherits
 * what was found.
 */
#pragma once

#include <link.h>
#include <stdbool.h>

#include "rstream/base/reason.h"

/* Returns why some of the object's calls still pass libc by, if they do. */
typedef enum reason scan_rewriter(const struct dl_phdr_info *object, bool is_program);

/* For the constructor. The second scans at once, and gives each object to the rewriter before its code can run. */
void scan_note_start(void);
void scan_with_rewriter(scan_rewriter *rewriter, bool may_have_run);
/* A server that forks for each connection is never busy itself. This lets its first busy child scan for all. */
void scan_expect_fork(void);
