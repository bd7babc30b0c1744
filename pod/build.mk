native: $(NATIVE)/gitm-pod $(NATIVE)/gitm-pod.so $(NATIVE)/gitm-python

$(NATIVE)/gitm-pod: pod/enter.c spank/launcher.c spank/ports.c spank/signals.c $(CLIENT) $(HEADERS) pod/build.mk
	mkdir -p $(@D) && $(CC) $(CFLAGS) $(HARDEN) -pie -o $@ $(filter-out spank/launcher.c,$(filter %.c,$^)) -ldl
# With no C library, it loads under every release of glibc.
$(NATIVE)/gitm-pod.so: pod/hook.c pod/build.mk
	mkdir -p $(@D) && $(CC) -O2 -std=gnu11 -Wall -Wextra -Werror -ffreestanding -fno-stack-protector -fPIC -shared \
	    -nostdlib -Wl,-z,defs,-z,relro,-z,now,-z,noexecstack -o $@ $<
$(NATIVE)/gitm-python: pod/python.c
	$(LINK) -pie
