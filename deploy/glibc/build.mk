# What gitm puts into jobs also runs in their containers, whose C library may be far older than this machine's.
# On x86-64 those parts are linked to need only glibc 2.17. PORTABLE= turns that off.
PORTABLE ?= $(filter x86_64-%,$(shell $(CC) -dumpmachine 2>/dev/null))
ifneq ($(PORTABLE),)
IN_JOBS := $(addprefix $(NATIVE)/,gitm-launch gitm-pod gitm-python libgitm-preload.so libgitm-collector.so libgitm-pool.so)
$(IN_JOBS): deploy/glibc/newer.c build/glibc/libdl.so build/glibc/libpthread.so
$(IN_JOBS): private HARDEN += -Lbuild/glibc -ffunction-sections -Wl,--gc-sections,--wrap=__libc_start_main

# glibc 2.34 moved these two libraries into libc. Linking against empty ones with the old names and versions gives
# references that every release resolves. They are never installed or loaded.
build/glibc/libdl.so: SONAME = libdl.so.2
build/glibc/libpthread.so: SONAME = libpthread.so.0
build/glibc/lib%.so: deploy/glibc/%.map
	@mkdir -p $(@D)
	sed -n 's/^ *\([a-z_0-9]*\);$$/void \1(void) {}/p' $< | \
	    $(CC) -w -fno-builtin -nostdlib -shared -fPIC -xc - -Wl,-soname,$(SONAME),--version-script,$< -o $@
endif
