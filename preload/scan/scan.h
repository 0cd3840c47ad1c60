/*
 * Keeps a process on the kernel if some of its code can use a stream without libc. The loaded objects are scanned for
 * system call instructions when the first stream is busy, and later objects as they are loaded. A fork child inherits
 * what was found.
 */
#pragma once

/* For the constructor. */
void scan_note_start(void);
/* A server that forks for each connection is never busy itself. This lets its first busy child scan for all. */
void scan_expect_fork(void);
