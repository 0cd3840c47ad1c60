AC_PREREQ([2.69])
AC_INIT([fabsock], [0.3.0])
AC_CONFIG_SRCDIR([rstream/link/link.h])
AC_CONFIG_AUX_DIR([build-aux])
AC_CONFIG_MACRO_DIR([m4])
AC_CONFIG_HEADERS([config.h])
AC_REQUIRE_AUX_FILE([tap-driver.sh])
AM_INIT_AUTOMAKE([foreign subdir-objects tar-ustar -Wall -Wno-portability])
AM_SILENT_RULES([yes])

AC_PROG_CC
AC_PROG_AWK
AM_PROG_AR
LT_INIT([disable-static pic-only])

dnl Before glibc 2.34 these are in libraries of their own.
AC_SEARCH_LIBS([dlsym], [dl])
AC_SEARCH_LIBS([pthread_create], [pthread])
AC_SEARCH_LIBS([shm_open], [rt])

m4_ifndef([PKG_CHECK_MODULES], [m4_fatal([pkg.m4 is missing: install the package pkg-config])])
PKG_PROG_PKG_CONFIG
AS_IF([test -z "$PKG_CONFIG"], [AC_MSG_ERROR([pkg-config is missing: install the package pkg-config])])

dnl libfabric and libsodium are loaded at run time. Only the modules that lead to libfabric link it, and they need glibc.
AC_ARG_ENABLE([fabric],
	[AS_HELP_STRING([--disable-fabric], [build for shared memory only, with just the headers of libfabric and libsodium])],
	[], [AC_CHECK_DECL([__GLIBC__], [enable_fabric=yes], [enable_fabric=no], [#include <unistd.h>])])
AS_IF([test "$enable_fabric" = no], [
	AC_CHECK_HEADER([rdma/fabric.h], [], [AC_MSG_ERROR([rdma/fabric.h is missing: install the package libfabric-dev])])
	AC_CHECK_HEADER([sodium.h], [], [AC_MSG_ERROR([sodium.h is missing: install the package libsodium-dev])])
], [
	PKG_CHECK_MODULES([FABRIC], [libfabric >= 1.17], [],
		[AC_MSG_ERROR([libfabric 1.17 or later is missing: install the package libfabric-dev])])
	PKG_CHECK_MODULES([VERBS], [libibverbs librdmacm], [have_verbs=yes],
		[AC_MSG_WARN([RDMA will use a few low descriptors: install the packages libibverbs-dev and librdmacm-dev])])
	AS_IF([test "$have_verbs" = yes], [PKG_CHECK_MODULES([IBVERBS], [libibverbs])])
	PKG_CHECK_MODULES([SODIUM], [libsodium], [],
		[AC_MSG_ERROR([libsodium is missing: install the package libsodium-dev])])
])
AM_CONDITIONAL([WITH_FABRIC], [test "$enable_fabric" != no])
AM_CONDITIONAL([HAVE_VERBS], [test "$have_verbs" = yes])
dnl libfabric 2 dropped FI_EP_SOCK_STREAM.
AM_CONDITIONAL([HAVE_SOCK_STREAM], [$PKG_CONFIG --exists 'libfabric < 2'])
AC_CHECK_HEADER([sys/queue.h], [], [AC_MSG_ERROR([sys/queue.h is missing: on Alpine, install bsd-compat-headers])])
PKG_CHECK_MODULES([CMOCKA], [cmocka], [],
	[AC_MSG_WARN([make check needs cmocka: install the package libcmocka-dev])])
AC_PATH_PROG([BATS], [bats], [bats])
AS_IF([test "$BATS" = bats], [AC_MSG_WARN([make check needs bats: install the package bats])])

AC_ARG_ENABLE([werror], [AS_HELP_STRING([--enable-werror], [treat compiler warnings as errors])])
AS_IF([test "$enable_werror" = yes], [WERROR_CFLAGS=-Werror])
AC_SUBST([WERROR_CFLAGS])

AC_ARG_ENABLE([checks], [AS_HELP_STRING([--enable-checks], [add assertions and the test hooks; not for production])])
AS_IF([test "$enable_checks" = yes], [CHECKS=1 CHECKS_CPPFLAGS=-DFABSOCK_CHECKS])
AC_SUBST([CHECKS])
AC_SUBST([CHECKS_CPPFLAGS])

AC_ARG_ENABLE([sanitizers],
	[AS_HELP_STRING([--enable-sanitizers@<:@=LIST@:>@], [build with -fsanitize=LIST (address,undefined)])])
AS_CASE([$enable_sanitizers], [yes], [SANITIZERS=address,undefined], [no], [], [SANITIZERS=$enable_sanitizers])
AS_IF([test -n "$SANITIZERS"],
	[SANITIZER_CFLAGS="-fsanitize=$SANITIZERS -fno-sanitize-recover=all -fno-omit-frame-pointer"])
AC_SUBST([SANITIZERS])
AC_SUBST([SANITIZER_CFLAGS])

dnl See compat/. A sanitizer's runtime ties a build to this glibc anyway.
AC_CACHE_CHECK([for glibc 2.34 or later], [fabsock_cv_new_glibc], [AC_COMPILE_IFELSE([AC_LANG_SOURCE([[
	#include <features.h>
	_Static_assert(__GLIBC_PREREQ(2, 34), "");]])], [fabsock_cv_new_glibc=yes], [fabsock_cv_new_glibc=no])])
AM_CONDITIONAL([FOR_OLD_GLIBC], [test "$fabsock_cv_new_glibc" = yes && test -z "$SANITIZERS"])

dnl The launcher and Go's threads rely on glibc, and a sanitizer's runtime would not follow their stacks.
AC_CHECK_DECL([__GLIBC__], [AS_CASE([$host_cpu$SANITIZERS], [x86_64], [with_rewriter=yes])], [], [#include <unistd.h>])
AM_CONDITIONAL([ON_X86_64], [test "$host_cpu" = x86_64])
AM_CONDITIONAL([WITH_REWRITER], [test "$with_rewriter" = yes])

AC_CONFIG_FILES([Makefile fabsock.pc:rstream/socket/fabsock.pc.in])
AC_OUTPUT
