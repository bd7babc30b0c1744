# Packs what `make rpm` has staged. The wheels must stay as they came, so rpm's own processing is off.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none
%global _binary_payload w1.xzdio
%global _build_name_fmt %%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm

Name: gitm
Version: %{gitm_version}
Release: %{revision}.slurm%{slurm}%{?dist}
Summary: %{gitm_summary}
License: Apache-2.0
AutoReqProv: no
Requires: /usr/bin/python%{python_release}
Requires: libc.so.6(GLIBC_%{glibc})(64bit), libgcc_s.so.1()(64bit), libstdc++.so.6()(64bit), libz.so.1()(64bit)
Requires: /usr/sbin/useradd, coreutils, grep, sed

%description
A plugin for Slurm %{slurm}, the node daemon gitmd and the gitm command, with
the Python packages that they need.

%install
cp -al %{work}/root/. %{buildroot}

# Not in the post script: during an upgrade, the old version's files are still there then.
%posttrans
%include %{work}/lifecycle.spec
activate

%preun
%include %{work}/lifecycle.spec
[ "$1" != 0 ] || deactivate

%postun
%include %{work}/lifecycle.spec
[ "$1" != 0 ] || clear_away

%files
%dir /etc/gitm
%config(noreplace) /etc/gitm/*
/usr/bin/*
/usr/lib/gitm
/usr/lib/systemd/system/gitmd.service
/usr/share/bash-completion/completions/*
/usr/share/fish/vendor_completions.d/*
/usr/share/zsh/site-functions/*
%doc /usr/share/doc/gitm
%doc /usr/share/man/man*/*
