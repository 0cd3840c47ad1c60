# rpmbuild -tb fabsock-VERSION.tar.gz

# The hooks are top-level assembly, which link-time optimization cannot follow.
%global _lto_cflags %{nil}
# Nothing links to the preload or to the modules.
%global __provides_exclude ^libfabsock[-_]

Name: fabsock
Version: 0.3.0
Release: 1%{?dist}
Summary: Faster TCP streams for unmodified programs
License: BSD-2-Clause
Source0: fabsock-%{version}.tar.gz
ExclusiveArch: x86_64 aarch64

BuildRequires: gcc
BuildRequires: make
BuildRequires: pkgconfig(libfabric) >= 1.17
BuildRequires: pkgconfig(libibverbs)
BuildRequires: pkgconfig(librdmacm)
BuildRequires: pkgconfig(libsodium)
Requires: (libsodium.so.23()(64bit) or libsodium.so.26()(64bit))

%description
When both ends of a TCP connection run under fabsock, a busy stream moves to
shared memory, or between hosts to an RDMA NIC or another libfabric provider.
This package holds the fabsock command, the preload library, the libfabric
providers and files for systemd. Installing it changes no service.

%package libs
Summary: Faster TCP streams for programs that opt in
Recommends: fabsock%{?_isa} = %{version}-%{release}

%description libs
The library with rsocket, rconnect, rsend and their kin. Between hosts it needs
the providers in the package fabsock.

%package devel
Summary: Development files for libfabsock
Requires: fabsock-libs%{?_isa} = %{version}-%{release}

%description devel
The header, the manual page and the pkg-config file of libfabsock.

%prep
%setup -q

%build
%configure --docdir=%{_docdir}/fabsock
%make_build

%install
%make_install
find %{buildroot} -name '*.la' -delete
install -D -m 644 debian/fabsock.conf %{buildroot}%{_sysconfdir}/fabsock/fabsock.conf
# These replace commands of Debian's units.
rm %{buildroot}%{_datadir}/fabsock/systemd/nginx.conf %{buildroot}%{_datadir}/fabsock/systemd/postgresql.conf \
	%{buildroot}%{_libexecdir}/fabsock/postgres

# Whatever the other two packages do not take is this one's.
(cd %{buildroot} && find .%{_prefix} ! -type d -o -type d -path '*/fabsock*') | cut -c 2- |
	grep -vE '^%{_includedir}/|^%{_mandir}/|/libfabsock\.so|/fabsock\.pc$' |
	while read -r path; do
		if [ -d "%{buildroot}$path" ]; then echo "%%dir $path"; else echo "$path"; fi
	done >main.files

%preun
if [ "$1" = 0 ]; then
	%{_libexecdir}/fabsock/unlist-preload || :
	systemctl --quiet disable --now fabsock-metrics.timer 2>/dev/null || :
fi

%files -f main.files
%dir %{_sysconfdir}/fabsock
%config(noreplace) %{_sysconfdir}/fabsock/fabsock.conf
%ghost %attr(644,root,root) %{_sysconfdir}/fabsock/off
%dir %{_libdir}/libfabric
%{_mandir}/man[17]/*

%files libs
%license LICENSE
%{_libdir}/libfabsock.so.*

%files devel
%{_includedir}/fabsock
%{_libdir}/libfabsock.so
%{_libdir}/pkgconfig/fabsock.pc
%{_mandir}/man3/*

%changelog
* Fri Jan 01 2027 Fabsock maintainers <maintainers@users.noreply.fabsock.example> - 0.3.0-1
- First RPM. NEWS.md lists the changes and the upgrade steps.
