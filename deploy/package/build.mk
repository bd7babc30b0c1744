# make deb, make rpm   dist/gitm*.deb or .rpm, for the Slurm release whose headers are installed or in SLURM_INCLUDE
# make image           dist/gitm-VERSION.oci.tar and its bill of materials
PACKAGE_PYTHON ?= $(shell deploy/packages.sh python)
EXTRAS ?= postgresql
REVISION ?= 1
PACKAGE = EXTRAS='$(EXTRAS)' WHEELS='$(WHEELS)' REVISION='$(REVISION)' CC='$(CC)' SLURM_INCLUDE='$(SLURM_INCLUDE)' \
          deploy/package/build.sh

.PHONY: deb rpm image package-check package-python package-root
package-check:
	@$(PACKAGE) check $(filter deb rpm image,$(MAKECMDGOALS))
package-python: package-check
	@$(PACKAGE) python '$(PACKAGE_PYTHON)'
package-root: package-python
	@$(MAKE) --no-print-directory -s build/package/gitm.so build/gitm-prolog build/gitm-epilog
	@$(PACKAGE) root
deb: packages
deb rpm: package-root
	@$(PACKAGE) $@
image: package-python
	@$(PACKAGE) $@
