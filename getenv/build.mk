native: $(NATIVE)/libgitm-getenv.so

$(NATIVE)/libgitm-getenv.so: getenv/getenv.c getenv/build.mk
	$(LINK) -shared
