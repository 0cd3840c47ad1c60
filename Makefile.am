ACLOCAL_AMFLAGS = -I m4

AM_CPPFLAGS = -D_GNU_SOURCE $(CHECKS_CPPFLAGS) -I$(top_srcdir) -I$(top_srcdir)/include $(FABRIC_CFLAGS) $(SODIUM_CFLAGS) $(CMOCKA_CFLAGS)
AM_CFLAGS = -std=gnu11 -Wall -Wextra -Wmissing-prototypes -Wstrict-prototypes -Wshadow -fvisibility=hidden \
	$(WERROR_CFLAGS) $(SANITIZER_CFLAGS)

providerdir = $(libdir)/libfabric

bin_PROGRAMS =
lib_LTLIBRARIES =
provider_LTLIBRARIES =
provider_PROGRAMS =
noinst_LTLIBRARIES =
check_PROGRAMS =
check_LTLIBRARIES =
dist_man_MANS =
TESTS =
CLEANFILES =
EXTRA_DIST = CONTRIBUTING.md LICENSE NEWS.md SECURITY.md docs \
	.ci/packages scripts/check scripts/demo scripts/install-packages scripts/lint scripts/setup.bash

# Every test speaks TAP: the C ones through cmocka, the rest through bats. None inherits an ignored signal, as from nohup.
FAILED_RUNS ?= $(abs_top_srcdir)/failed-runs
TAP_DRIVER = env --default-signal AM_TAP_AWK='$(AWK)' $(top_srcdir)/tests/lib/run-and-keep '$(FAILED_RUNS)' \
	$(SHELL) $(top_srcdir)/build-aux/tap-driver.sh
TEST_EXTENSIONS = .bats
LOG_DRIVER = $(TAP_DRIVER)
BATS_LOG_DRIVER = $(TAP_DRIVER)
BATS_LOG_COMPILER = $(BATS) --tap
AM_TESTS_ENVIRONMENT = export BUILD='$(abs_top_builddir)' SANITIZERS='$(SANITIZERS)' CHECKS='$(CHECKS)' \
	 CMOCKA_MESSAGE_OUTPUT=TAP FABSOCK_CONFIG=/dev/null;

include rstream/base/Makemodule.am
include rstream/protocol/Makemodule.am
include rstream/policy/Makemodule.am
include rstream/link/Makemodule.am
include rstream/peer/Makemodule.am
include rstream/wait/Makemodule.am
include rstream/session/Makemodule.am
include rstream/holders/Makemodule.am
include rstream/stream/Makemodule.am
include rstream/upgrade/Makemodule.am
include rstream/socket/Makemodule.am
include scan/Makemodule.am
include rewrite/Makemodule.am
include preload/Makemodule.am
if WITH_FABRIC
include rstream/provider/Makemodule.am
include util/Makemodule.am
include sockets_prov/Makemodule.am
include rxd/Makemodule.am
endif
include tools/Makemodule.am
include compat/Makemodule.am
include man/Makemodule.am
include systemd/Makemodule.am
include tests/Makemodule.am
include bench/Makemodule.am
