/*
 * Who may still hold the sockets that a process has lent to the programs that it started.
 *
 * The ledger is memory that the lender shares with those programs and their descendants. An entry is made before any
 * process can come to hold a lent socket, and only the library in that process, having seen all that it did, ends it.
 * So whatever goes wrong, such as a program without the library, a kill or an escape, leaves an entry for good.
 *
 * Loans are numbered. A socket is the lender's alone again when no entry has the number of its loan or a later one.
 * Everything here is called inside the guard, except ledger_default.
 */
#pragma once

#include "rstream/base/common.h"

/*
 * The lender's part. A key names the program that is about to start, so that a program without the library cannot
 * have its entry ended by a successor that has it. ledger_expect returns the loan's number, or 0.
 */
uint64_t ledger_expect(uint64_t key);
/* The program did not start. */
void ledger_withdraw(uint64_t key);
/* Shows the borrowers where the ledger is. */
bool ledger_stamp(int fd);
bool ledger_is_repaid(uint64_t loan);

/* The borrower's part. As it starts: takes over an entry with the key, in the ledger that the socket shows. */
bool ledger_take_over(int fd, uint64_t key);
/* It has closed every socket that it borrowed. */
void ledger_repay(void);
/* A borrowed socket may have gone where we cannot follow. Before ledger_take_over, that makes it fail. */
void ledger_default(void);
/* The entry is to end with this process, or to pass to its next program; and neither, after all. */
void ledger_end_with_process(void);
void ledger_pass_on(uint64_t key);
void ledger_stay(void);

/* Under the locks of a fork: the child of a borrower has an entry of its own. */
void ledger_before_fork(void);
void ledger_after_fork_in_child(void);
