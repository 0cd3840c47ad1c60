/*
 * An epoll set that is not close-on-exec reaches a program that will most likely just close it. If the library in that
 * program sees it do so, the set is its maker's alone again. The marks are the owner and the signal of F_SETOWN and
 * F_SETSIG, which all holders share and a set never uses. A set is lent only once. Inside the guard.
 */
#pragma once

#include "rstream/base/common.h"

struct set;

/* In a fork child that is about to exec the program with this key. False if the set is lost for good. */
bool loan_begin(struct set *set, int fd, uint64_t key);
/* In the new program: whether an inherited descriptor is a set that was lent to it. */
bool loan_has_come(int fd, uint64_t (*own_key)(void));
/* Before its last descriptor closes. */
void loan_repay(struct set *set, int fd);
/* In the maker: ends a loan that has been repaid. */
void loan_review(struct set *set);
